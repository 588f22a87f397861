// The product of a few rows with one or more matrices, reading each weight once for every ROWS rows.
//
// A team of LANES threads shares PER weight rows, a chunk of 32 columns for each thread at a time. A thread
// starts its weight loads before anything else, so they are in flight while the workgroup prepares the input.
// A workgroup may make several batches of results from that input, and then loads each during the one before.

{% if subgroups and browser %}
// Browsers need this line, and naga refuses it.
enable subgroups;
{% endif %}
const THREADS = {{ threads }}u;
const LANES = {{ lanes }}u;
const PER = {{ per }}u;
const ROWS = {{ rows }}u;
// The results of a row in one batch.
const OUTPUTS = THREADS / LANES * PER;
const BATCHES = {{ batches }}u;
// A gated product has two matrices, and one result for a row of each.
const MATRICES = {{ matrices }}u;

{% if bound.constants %}
{{ bound.constants }}: array<vec4<f32>>;
{% endif %}
{% if experts %}
{{ bound.route }}: array<f32>;
{% endif %}
{% include "parts/activation" %}
{% include "parts/weights" %}
{% include "parts/staged" %}
{% include "parts/output" %}
{% include "parts/rounding" %}
{% include "parts/team" %}
{% if not bound.staged %}
{% include "parts/own_input" %}
{% endif %}

{% set streams = range(matrices * per) %}
{% set first_row = "x_row + " if bound.staged else "" %}
{% for segment in segments %}
{% set format = segment.format %}
{# Where stream `s` of the batch at `first` begins. #}
{% macro row_start(s, first) %}
{{ segment.offsets[s // per] }} + (skip + min({{ first }} + own + {{ s % per }}, {{ segment.count - 1 }}u)) * {{ segment.stride }}
{%- endmacro %}
// The row factors of result `index`, in the first matrix and in the last.
fn row_factors{{ loop.index0 }}(skip: u32, index: u32) -> vec2<f32> {
    return vec2(row_factor{{ loop.index0 }}(0, skip, index), row_factor{{ loop.index0 }}(MATRICES - 1, skip, index));
}

// Tile `tile` of the results of the matrix `skip` weight rows in, for the rows from `x_row` and `y_row`.
fn segment{{ loop.index0 }}(t: u32, tile: u32, skip: u32, x_row: u32, y_row: u32) {
    let lane = t % LANES;
    let own = t / LANES * PER;
    var first = tile * BATCHES * OUTPUTS;
    {% for s in streams %}
    let start{{ s }} = {{ row_start(s, "first") }};
    {% for u in range(unroll) %}
    var raw{{ s }}_{{ u }} = load_{{ format }}(start{{ s }}, min(lane + {{ u }} * LANES, CHUNKS - 1));
    {% endfor %}
    {% endfor %}
    // Thread t finishes result t % OUTPUTS of row t / OUTPUTS.
    let finishes = t < ROWS * OUTPUTS;
    var next_factors = vec2<f32>();
    var addend = 0.0;
    if finishes {
        next_factors = row_factors{{ loop.index0 }}(skip, first + t % OUTPUTS);
        addend = addend{{ loop.index0 }}(y_row + t / OUTPUTS, first + t % OUTPUTS);
    }
    {% if not bound.staged %}
    prepare(t, x_row);
    {% endif %}
    {% if holds %}
    // A thread has only one chunk of each row.
    {% for r in range(rows) %}
    let x{{ r }} = inputs({{ first_row }}{{ r }}, min(lane, CHUNKS - 1));
    {% endfor %}
    {% endif %}

    for (var batch = 0u; batch < BATCHES; batch++) {
        let row_factors = next_factors;
        if finishes && batch + 1 < BATCHES {
            next_factors = row_factors{{ loop.index0 }}(skip, first + OUTPUTS + t % OUTPUTS);
        }
        {% for s in streams %}
        {% for r in range(rows) %}
        var sum{{ s }}_{{ r }} = 0.0;
        {% endfor %}
        {% endfor %}
        for (var base = 0u; base < CHUNKS; base += {{ unroll }} * LANES) {
            {% for u in range(unroll) %}
            if {{ "true" if chunks % (unroll * lanes) == 0 else "base + lane + " ~ u ~ " * LANES < CHUNKS" }} {
                let chunk = base + lane + {{ u }} * LANES;
                {% for s in streams %}
                let w{{ s }} = {{ "levels" if encoding == "int8" else "values" }}_{{ format }}(raw{{ s }}_{{ u }}, chunk);
                {% endfor %}
                {% if batches > 1 %}
                // There are batches only where one pass of this loop takes in whole rows.
                if batch + 1 < BATCHES {
                    {% for s in streams %}
                    raw{{ s }}_{{ u }} = load_{{ format }}({{ row_start(s, "first + OUTPUTS") }}, chunk);
                    {% endfor %}
                }
                {% elif chunks > unroll * lanes %}
                if chunk + {{ unroll }} * LANES < CHUNKS {
                    {% for s in streams %}
                    raw{{ s }}_{{ u }} = load_{{ format }}(start{{ s }}, chunk + {{ unroll }} * LANES);
                    {% endfor %}
                }
                {% endif %}
                {% for r in range(rows) %}
                {% if not holds %}
                let x{{ r }} = inputs({{ first_row }}{{ r }}, chunk);
                {% endif %}
                {% for s in streams %}
                sum{{ s }}_{{ r }} += dot_{{ format }}(w{{ s }}, x{{ r }});
                {% endfor %}
                {% endfor %}
            }
            {% endfor %}
        }

        {% if batches > 1 %}
        // The sums of the batch before must have been read.
        workgroupBarrier();
        {% endif %}
        let pools = join_team(t);
        {% for s in streams %}
        {% for r in range(rows) %}
        contribute(({{ s // per }} * ROWS + {{ r }}) * OUTPUTS + own + {{ s % per }}, lane, pools, sum{{ s }}_{{ r }});
        {% endfor %}
        {% endfor %}
        workgroupBarrier();
        if finishes {
            let factor = {{ "norm_factor(t / OUTPUTS)" if norm else "1.0" }};
            var result = total(t) * row_factors.x * factor;
            {% if matrices == 2 %}
            result = {{ activation }}(result) * (total(ROWS * OUTPUTS + t) * row_factors.y * factor);
            {% endif %}
            result += addend;
            store{{ loop.index0 }}(y_row + t / OUTPUTS, first + t % OUTPUTS, result);
        }
        {% if batches > 1 %}
        first += OUTPUTS;
        if finishes { addend = addend{{ loop.index0 }}(y_row + t / OUTPUTS, first + t % OUTPUTS); }
        {% endif %}
    }
}

{% endfor %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    {% if experts %}
    // A workgroup for each choice of each row. Other dispatches have the experts of other shards.
    let row = group.x / {{ experts.chosen }};
    let expert = u32(route[2 * row * {{ experts.chosen }} + group.x % {{ experts.chosen }}]) - {{ experts.first }};
    if expert < {{ experts.count }} {
        segment0(t, group.y, expert * {{ segments[0].count }}, {{ "row" if experts.shared_input else "group.x" }}, group.x);
    }
    {% else %}
    {% for segment in segments %}
    if group.y - {{ segment.first_group }} < {{ segment.groups }} {
        segment{{ loop.index0 }}(t, group.y - {{ segment.first_group }}, 0, group.x * ROWS, group.x * ROWS);
    }
    {% endfor %}
    {% endif %}
}
