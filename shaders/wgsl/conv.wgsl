// The causal convolution, a thread for one channel of a tile of rows. A tile is longer than the taps, so only
// a sequence's first tile reads the state, and that tile's threads can also write the new one.

const CHANNELS = {{ channels }}u;
const HISTORY = {{ taps - 1 }}u;
const TILE_ROWS = {{ tile_rows }}u;

{% include "shared" %}
{% include "parts/activation" %}
{% include "parts/tiles" %}
{{ bound.rows }}: array<Row>;
{% for name in ["x", "constants", "state", "out"] %}
{{ bound[name] }}: array<f32>;
{% endfor %}

// The input at `index`, counted from the oldest row of the state.
fn history(span: Span, channel: u32, index: u32) -> f32 {
    if index >= HISTORY {
        return x[(span.first + index - HISTORY) * CHANNELS + channel];
    }
    let row = rows[span.first];
    return select(state[(row.state_slot * HISTORY + index) * CHANNELS + channel], 0.0, row.position == 0);
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    let tile = find_tile(id.y);
    let row = rows[tile.span.first];
    if channel >= CHANNELS || tile.count == 0 || row.end == 0 {
        return;
    }
    {% for j in range(taps) %}
    let weight{{ j }} = constants[channel * {{ taps }} + {{ j }}];
    var x{{ j }} = history(tile.span, channel, tile.offset + {{ j }});
    {% endfor %}
    for (var r = 0u; r < tile.count; r++) {
        let next = history(tile.span, channel, tile.offset + min(r + 1, tile.count - 1) + HISTORY);
        let sum = 0.0{% for j in range(taps) %} + weight{{ j }} * x{{ j }}{% endfor %};
        out[(tile.span.first + tile.offset + r) * CHANNELS + channel] = {{ activation }}(sum);
        {% for j in range(taps) %}
        x{{ j }} = {{ "next" if loop.last else "x" ~ (j + 1) }};
        {% endfor %}
    }
    if tile.offset == 0 {
        {% for j in range(taps - 1) %}
        // A sequence of one tile has just left its latest rows in the registers.
        if tile.count < tile.span.count { x{{ j }} = history(tile.span, channel, tile.span.count + {{ j }}); }
        state[(row.state_slot * HISTORY + {{ j }}) * CHANNELS + channel] = x{{ j }};
        {% endfor %}
    }
}
