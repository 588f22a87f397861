// GEMV: multiplies a few tokens with one or more weight matrices, dequantizing on the fly. Decoding spends most of
// its time here, bound by memory bandwidth, so each weight is read once for every TOKENS tokens.
//
// A team of LANES threads shares TEAM_OUTPUTS weight rows. Each thread takes one chunk of 32 columns at a time, and
// the team's partial sums meet in workgroup memory (split-K within a workgroup). The loads are software-pipelined:
// a thread starts its first weight loads before anything else, so that they are in flight while the workgroup
// prepares the input, and it prefetches the next chunks while it multiplies the current ones. A workgroup may make
// several batches of outputs from the same input.
//
// Fused before the GEMV: MoE routing, the ops of the prologue, and the quantization of the activations. Fused after it,
// in the epilogue: a gate (SwiGLU, GeGLU), a bias and the residual add. LoRA adapters are applied within it.
{% from "parts/unroll" import unroll %}
{% from "parts/dequantize" import declare_weights %}
{% from "parts/dot" import declare_dots %}
{% from "parts/segments" import declare_segments %}
{% from "parts/experts" import declare_experts %}
{% from "parts/router" import declare_router %}
{% from "parts/matvec_input" import declare_fused_input, declare_prepared_input %}
{% from "parts/matvec_sums" import declare_team_sums %}

{% if subgroups and in_browser %}
// Browsers need this line, and naga refuses it.
enable subgroups;
{% endif %}

const THREADS = {{ threads }}u;
const LANES = {{ lanes }}u;
const TEAM_OUTPUTS = {{ team_outputs }}u;
const TOKENS = {{ tokens }}u;
const BATCHES = {{ batches }}u;
// The chunks of each weight row that a thread has in flight.
const PREFETCH = {{ prefetch }}u;
// Whether a thread keeps its one chunk of each token in registers through all batches.
const HOLDS_INPUTS = {{ holds_inputs | lower }};
// With a fused gate, an output comes from a row of the gate matrix and a row of the up matrix.
const MATRICES = {{ 2 if gate else 1 }}u;
// The outputs of one token in one batch.
const OUTPUTS = THREADS / LANES * TEAM_OUTPUTS;
// The weight rows that a team reads side by side. Stream s is output s % TEAM_OUTPUTS of matrix s / TEAM_OUTPUTS.
const STREAMS = MATRICES * TEAM_OUTPUTS;

{% include "parts/activation" %}

{{ declare_weights(operands.formats, operands.chunks) }}
{{ declare_dots(operands.formats, operands.activations.encoding) }}
{{ declare_segments(operands) }}
{{ declare_team_sums(lanes, subgroups) }}
{% if fused_input %}
{{ declare_fused_input(fused_input, operands.activations.encoding) }}
{% else %}
{{ declare_prepared_input(operands.activations) }}
{% endif %}

// The first quad of the weight row of `stream`, for the team whose outputs begin at `output`.
fn stream_start(segment: Segment, stream: u32, expert_row: u32, output: u32) -> u32 {
    return weight_row(segment, stream / TEAM_OUTPUTS, expert_row, output + stream % TEAM_OUTPUTS);
}

// The row factors of `output`, in the first matrix and in the last.
fn row_factors(segment: Segment, expert_row: u32, output: u32) -> vec2<f32> {
    return vec2(row_factor(segment, 0, expert_row, output), row_factor(segment, MATRICES - 1, expert_row, output));
}

{% if gate_biases %}
// An expert's biases of `output`, for the gate matrix and for the up matrix.
fn gate_biases(expert_row: u32, output: u32) -> vec2<f32> {
    let at = vec2({{ gate_biases[0] }}u, {{ gate_biases[1] }}u) + expert_row + min(output, SEGMENT_0.outputs - 1);
    return vec2(constants[at.x / 4][at.x % 4], constants[at.y / 4][at.y % 4]);
}

{% endif %}
{% set has_glu = gate and (gate_biases or gate.kind != "plain") %}
{% if has_glu %}
{% from "parts/glu" import declare_glu %}
{{ declare_glu(gate) }}
{% endif %}
// Output t % OUTPUTS of token t / OUTPUTS, before its bias and residual.
fn finish_output(t: u32, factors: vec2<f32>{{ ", biases: vec2<f32>" if gate_biases else "" }}) -> f32 {
    let norm = norm_factor(t / OUTPUTS);
    let result = total(t) * factors.x * norm;
    {% if has_glu %}
    let pair = vec2(result, total(TOKENS * OUTPUTS + t) * factors.y * norm){{ " + biases" if gate_biases else "" }};
    return glu(pair.x, pair.y);
    {% elif gate %}
    return {{ gate.activation }}(result) * (total(TOKENS * OUTPUTS + t) * factors.y * norm);
    {% else %}
    return result;
    {% endif %}
}

{% set streams = team_outputs * (2 if gate else 1) %}
{% set is_int8 = operands.activations.encoding == "int8" %}
{% if lora %}
{% from "lora/fused" import declare_lora %}
{{ declare_lora(lora, operands.activations.encoding, threads, tokens, streams) }}
{% endif %}
{% for segment in operands.segments %}
{% set N = loop.index0 %}
{% set F = segment.format %}
// Makes tile `tile` of the segment's outputs, for the tokens from input row `x_row` and output row `y_row`.
fn multiply_{{ N }}(t: u32, tile: u32, expert_row: u32, x_row: u32, y_row: u32) {
    const segment = SEGMENT_{{ N }};
    let lane = t % LANES;
    let team_output = t / LANES * TEAM_OUTPUTS;
    var first = tile * BATCHES * OUTPUTS;

    var starts: array<u32, STREAMS>;
    var packed: array<array<{{ F }}, PREFETCH>, STREAMS>;
    {% call unroll("s", streams) %}
    starts[s] = stream_start(segment, s, expert_row, first + team_output);
    {% call unroll("u", prefetch) %}
    packed[s][u] = load_{{ F }}(starts[s], min(lane + u * LANES, CHUNKS - 1));
    {% endcall %}
    {% endcall %}

    // Thread t finishes output t % OUTPUTS of token t / OUTPUTS, and starts the loads of its epilogue early too.
    let finishes = t < TOKENS * OUTPUTS;
    var next_factors = vec2<f32>();
    var addend = 0.0;
    if finishes {
        next_factors = row_factors(segment, expert_row, first + t % OUTPUTS);
        addend = addend_{{ N }}(y_row + t / OUTPUTS, first + t % OUTPUTS);
    }

    {% if lora %}
    var adapters: array<u32, TOKENS>;
    {% call unroll("token", tokens) %}
    adapters[token] = lora_adapters[x_row + token];
    {% endcall %}
    var expansion = load_expansion(segment, {{ N }}, lane, first + team_output, adapters);

    {% endif %}
    prepare_inputs(t, x_row, segment.first_workgroup + tile == 0);
    {% if lora %}
    {% set last = operands.segments | length - 1 %}
    const WORKGROUPS = SEGMENT_{{ last }}.first_workgroup + SEGMENT_{{ last }}.workgroups;
    for (var index = segment.first_workgroup + tile; index < LORA_RANKS; index += WORKGROUPS) {
        shrink(t, x_row, index);
    }
    {% endif %}
    var inputs: array<Inputs, TOKENS>;
    if HOLDS_INPUTS {
        {% call unroll("token", tokens) %}
        inputs[token] = tile_inputs(x_row, token, min(lane, CHUNKS - 1));
        {% endcall %}
    }

    for (var batch = 0u; batch < BATCHES; batch++) {
        let factors = next_factors;
        if finishes && batch + 1 < BATCHES {
            next_factors = row_factors(segment, expert_row, first + OUTPUTS + t % OUTPUTS);
        }

        {% if gate_biases %}
        var biases = vec2<f32>();
        if finishes { biases = gate_biases(expert_row, first + t % OUTPUTS); }

        {% endif %}
        var sums = array<array<f32, TOKENS>, STREAMS>();
        for (var base = 0u; base < CHUNKS; base += PREFETCH * LANES) {
            {% call unroll("u", prefetch) %}
            let chunk = base + lane + u * LANES;
            if CHUNKS % (PREFETCH * LANES) == 0 || chunk < CHUNKS {
                var w: array<{{ "Int8Weights" if is_int8 else "array<vec4<f32>, 8>" }}, STREAMS>;
                {% call unroll("s", streams) %}
                w[s] = {{ "unpack" if is_int8 else "dequantize" }}_{{ F }}(packed[s][u], chunk);
                {% endcall %}

                // There are several batches only if one pass of this loop covers whole rows.
                if BATCHES > 1 {
                    if batch + 1 < BATCHES {
                        {% call unroll("s", streams) %}
                        packed[s][u] = load_{{ F }}(stream_start(segment, s, expert_row, first + OUTPUTS + team_output), chunk);
                        {% endcall %}
                    }
                } else if CHUNKS > PREFETCH * LANES {
                    if chunk + PREFETCH * LANES < CHUNKS {
                        {% call unroll("s", streams) %}
                        packed[s][u] = load_{{ F }}(starts[s], chunk + PREFETCH * LANES);
                        {% endcall %}
                    }
                }

                {% call unroll("token", tokens) %}
                let x = {{ "inputs[token]" if holds_inputs else "tile_inputs(x_row, token, chunk)" }};
                {% call unroll("s", streams) %}
                sums[s][token] += dot_{{ F }}(w[s], x);
                {% endcall %}
                {% endcall %}
            }
            {% endcall %}
        }

        {% if lora %}
        if batch == 0 { receive_low_rank(t, x_row); }
        // After this barrier, the partial sums of any batch before have been read too.
        workgroupBarrier();
        {% call unroll("s", streams) %}
        {% call unroll("token", tokens) %}
        let row = b_row({{ N }}, s / TEAM_OUTPUTS, first + team_output + s % TEAM_OUTPUTS, adapters[token]);
        sums[s][token] += expand(row, lane, token, expansion.first_b[s][token], expansion.row_factors[s]);
        {% endcall %}
        {% endcall %}
        if batch + 1 < BATCHES {
            expansion = load_expansion(segment, {{ N }}, lane, first + OUTPUTS + team_output, adapters);
        }
        {% else %}
        if BATCHES > 1 {
            // The partial sums of the batch before must have been read.
            workgroupBarrier();
        }
        {% endif %}
        let pools = join_team(t);
        {% call unroll("s", streams) %}
        {% call unroll("token", tokens) %}
        contribute((s / TEAM_OUTPUTS * TOKENS + token) * OUTPUTS + team_output + s % TEAM_OUTPUTS, lane, pools, sums[s][token]);
        {% endcall %}
        {% endcall %}
        workgroupBarrier();

        if finishes {
            let result = finish_output(t, factors{{ ", biases" if gate_biases else "" }}) + addend;
            store_{{ N }}(y_row + t / OUTPUTS, first + t % OUTPUTS, result);
        }
        if BATCHES > 1 {
            first += OUTPUTS;
            if finishes { addend = addend_{{ N }}(y_row + t / OUTPUTS, first + t % OUTPUTS); }
        }
    }
}

{% endfor %}
{% if operands.experts %}
{{ declare_experts(operands.experts) }}
{% if router %}
{{ declare_router(router) }}
{% else %}
// For each token, its TOP_K_EXPERTS experts and then their weights.
{{ bound.route }}: array<f32>;
{% endif %}

// In an MoE layer, the first axis of the grid has a workgroup for each choice of an expert.
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let choice = group.x;
    let token = choice / TOP_K_EXPERTS;
    let rank = choice % TOP_K_EXPERTS;
    {% if router %}
    // Every workgroup routes its token, which saves a dispatch. The token's first workgroup stores the route.
    choose_experts(t, token);
    let expert = workgroupUniformLoad(&chosen_experts[rank]) - FIRST_EXPERT;
    if rank == 0 && group.y == 0 { store_route(t, token); }
    {% else %}
    let expert = u32(route[2 * token * TOP_K_EXPERTS + rank]) - FIRST_EXPERT;
    {% endif %}
    if expert < EXPERTS {
        multiply_0(t, group.y, expert * SEGMENT_0.outputs, choice / CHOICES_PER_INPUT, choice);
    }
}
{% else %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    {% for N in range(operands.segments | length) %}
    if group.y - SEGMENT_{{ N }}.first_workgroup < SEGMENT_{{ N }}.workgroups {
        multiply_{{ N }}(t, group.y - SEGMENT_{{ N }}.first_workgroup, 0, group.x * TOKENS, group.x * TOKENS);
    }
    {% endfor %}
}
{% endif %}
