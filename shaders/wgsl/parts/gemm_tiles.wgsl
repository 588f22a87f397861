{# The tiles of `matmul.wgsl` in workgroup memory, which use that kernel's constants. Both kinds declare:
     put_weights_F   stores a chunk of weights of format F in its slot
     put_inputs      stores a chunk of activations in its slot
     accumulate_F    adds one chunk to a thread's sums, given the slots of its first output and its first token
   A tile is cut into planes, each with 16 bytes of every slot, so that neighbouring threads read neighbouring words. #}

{% macro declare_int8_tiles(formats, tile) %}
{% from "parts/unroll" import unroll %}
var<workgroup> w_bytes: array<vec4<u32>, 2 * W_SLOTS>;
var<workgroup> w_scales: array<vec2<f32>, W_SLOTS>;
var<workgroup> w_mins: array<vec2<f32>, W_SLOTS>;
var<workgroup> x_bytes: array<vec4<u32>, 2 * X_SLOTS>;
var<workgroup> x_scales_and_sums: array<vec2<f32>, X_SLOTS>;

fn put_inputs(slot: u32, x: Inputs) {
    x_bytes[slot] = x.low;
    x_bytes[X_SLOTS + slot] = x.high;
    x_scales_and_sums[slot] = vec2(x.scale, x.sum);
}

{% for format in formats %}
{% set F = format.name %}
{% set has_min = format.quantization.has_min %}
fn put_weights_{{ F }}(slot: u32, packed: {{ F }}, chunk: u32) {
    let w = unpack_{{ F }}(packed, chunk);
    w_bytes[slot] = w.low;
    w_bytes[W_SLOTS + slot] = w.high;
    w_scales[slot] = w.scales;
    {% if has_min %}
    w_mins[slot] = w.mins;
    {% endif %}
}

fn accumulate_{{ F }}(w_slot: u32, x_slot: u32, sums: ptr<function, Sums>) {
    var w: array<Int8Weights, THREAD_OUTPUTS>;
    {% call unroll("i", tile.thread_outputs) %}
    let slot = w_slot + i * OUTPUT_THREADS;
    w[i] = Int8Weights(w_bytes[slot], w_bytes[W_SLOTS + slot], w_scales[slot], {{ "w_mins[slot]" if has_min else "vec2(0.0)" }});
    {% endcall %}
    {% call unroll("j", tile.thread_tokens) %}
    let slot = x_slot + j * TOKEN_THREADS;
    let scale_and_sum = x_scales_and_sums[slot];
    let x = Inputs(x_bytes[slot], x_bytes[X_SLOTS + slot], scale_and_sum.x, scale_and_sum.y);
    {% call unroll("i", tile.thread_outputs) %}
    (*sums)[j][i] += dot_{{ F }}(w[i], x);
    {% endcall %}
    {% endcall %}
}

{% endfor %}
{% endmacro %}

{# `encoding` is f16 or f32. With f16, a plane has only 8 bytes of every slot. #}
{% macro declare_float_tiles(formats, tile, encoding) %}
{% from "parts/unroll" import unroll %}
var<workgroup> w_quads: array<vec4<{{ encoding }}>, 8 * W_SLOTS>;
var<workgroup> x_quads: array<vec4<{{ encoding }}>, 8 * X_SLOTS>;

fn put_inputs(slot: u32, x: Inputs) {
    {% call unroll("quad", 8) %}
    {% if encoding == "f16" %}
    x_quads[quad * X_SLOTS + slot] = bitcast<vec4<f16>>(vec2(x[quad / 2][quad % 2 * 2], x[quad / 2][quad % 2 * 2 + 1]));
    {% else %}
    x_quads[quad * X_SLOTS + slot] = x[quad];
    {% endif %}
    {% endcall %}
}

fn accumulate_floats(w_slot: u32, x_slot: u32, sums: ptr<function, Sums>) {
    for (var quad = 0u; quad < 8; quad++) {
        var w: array<vec4<f32>, THREAD_OUTPUTS>;
        {% call unroll("i", tile.thread_outputs) %}
        w[i] = vec4<f32>(w_quads[quad * W_SLOTS + w_slot + i * OUTPUT_THREADS]);
        {% endcall %}
        {% call unroll("j", tile.thread_tokens) %}
        let x = vec4<f32>(x_quads[quad * X_SLOTS + x_slot + j * TOKEN_THREADS]);
        {% call unroll("i", tile.thread_outputs) %}
        (*sums)[j][i] = fma(x.w, w[i].w, fma(x.z, w[i].z, fma(x.y, w[i].y, fma(x.x, w[i].x, (*sums)[j][i]))));
        {% endcall %}
        {% endcall %}
    }
}

{% for format in formats %}
{% set F = format.name %}
fn put_weights_{{ F }}(slot: u32, packed: {{ F }}, chunk: u32) {
    let w = dequantize_{{ F }}(packed, chunk);
    {% call unroll("quad", 8) %}
    w_quads[quad * W_SLOTS + slot] = vec4<{{ encoding }}>(w[quad]);
    {% endcall %}
}

fn accumulate_{{ F }}(w_slot: u32, x_slot: u32, sums: ptr<function, Sums>) {
    accumulate_floats(w_slot, x_slot, sums);
}

{% endfor %}
{% endmacro %}
