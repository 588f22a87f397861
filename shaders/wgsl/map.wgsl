// The elementwise ops and the copies (gather, slice, load and store), with a thread for each value. Each op has its own
// version of `apply`, which gets the value's row, its column, and its index `at` in rows of WIDTH values.

{% include "shared" %}

{% include "parts/activation" %}

const WIDTH = {{ width }}u;

{{ bound.x }}: array<f32>;
{{ bound.out }}: array<f32>;
{% if op.kind == "add" %}
{{ bound.addend }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    out[at] = x[at] + addend[at];
}
{% elif op.kind == "scale" and op.weight_length %}
{{ bound.weight }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    out[at] = x[at] * {{ op.factor }} * weight[column % {{ op.weight_length }}];
}
{% elif op.kind == "scale" %}

fn apply(row: u32, column: u32, at: u32) {
    out[at] = x[at] * {{ op.factor }};
}
{% elif op.kind == "soft_cap" %}

fn apply(row: u32, column: u32, at: u32) {
    out[at] = soft_cap(x[at], {{ op.cap }});
}
{% elif op.kind == "activate" %}
fn apply(row: u32, column: u32, at: u32) {
    out[at] = {{ op.activation }}(x[at]);
}
{% elif op.kind == "gate" %}
{{ bound.gate }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    out[at] = {{ op.activation }}(gate[{{ "row" if op.whole_row else "at" }}]) * x[at];
}
{% elif op.kind == "glu" %}
{% from "parts/glu" import declare_glu %}
{{ bound.gate }}: array<f32>;

{{ declare_glu(op.unit) }}
fn apply(row: u32, column: u32, at: u32) {
    out[at] = glu(gate[at], x[at]);
}
{% elif op.kind == "blend" %}
{{ bound.update }}: array<f32>;
{{ bound.gain }}: array<f32>;
{{ bound.forget }}: array<f32>;

// A soft cap of 1 is `tanh`.
fn apply(row: u32, column: u32, at: u32) {
    out[at] = x[at] + soft_cap(gain[at], 1.0) * update[at] - soft_cap(forget[at], 1.0) * x[at];
}
{% elif op.kind == "concat" %}
{{ bound.tail }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    const X_WIDTH = {{ op.x_width }}u;
    if column < X_WIDTH {
        out[at] = x[row * X_WIDTH + column];
    } else {
        out[at] = tail[row * (WIDTH - X_WIDTH) + column - X_WIDTH];
    }
}
{% elif op.kind == "concat_heads" %}
{{ bound.tail }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    const X_SIZE = {{ op.x_size }}u;
    const TAIL_SIZE = {{ op.tail_size }}u;
    let head = at / (X_SIZE + TAIL_SIZE);
    let i = at % (X_SIZE + TAIL_SIZE);
    if i < X_SIZE {
        out[at] = x[head * X_SIZE + i];
    } else {
        out[at] = tail[head * TAIL_SIZE + i - X_SIZE];
    }
}
{% elif op.kind == "slice_heads" %}

fn apply(row: u32, column: u32, at: u32) {
    const SIZE = {{ op.size }}u;
    out[at] = x[at / SIZE * {{ op.x_size }} + {{ op.start }} + at % SIZE];
}
{% elif op.kind == "slice" %}

fn apply(row: u32, column: u32, at: u32) {
    out[at] = x[row * {{ op.x_width }} + {{ op.start }} + column];
}
{% elif op.kind == "rotate" %}
{{ bound.cos_sin }}: array<f32>;

// A head begins with runs of 2 * PAIRS values. In a run, each value of the first half pairs with one of the second.
fn apply(row: u32, column: u32, at: u32) {
    const PAIRS = {{ op.pairs }}u;
    const ANGLES = {{ op.angles }}u;
    let i = column % {{ op.head_size }};
    if i >= 2 * ANGLES {
        out[at] = x[at];
        return;
    }
    let angle = 2 * row * ANGLES + i / (2 * PAIRS) * PAIRS + i % PAIRS;
    let is_first = i % (2 * PAIRS) < PAIRS;
    let partner = x[select(at - PAIRS, at + PAIRS, is_first)];
    out[at] = x[at] * cos_sin[angle] + select(partner, -partner, is_first) * cos_sin[angle + ANGLES];
}
{% elif op.kind == "clamp" %}
{{ bound.lowest }}: array<f32>;
{{ bound.highest }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    out[at] = min(max(x[at], lowest[0]), highest[0]);
}
{% elif op.kind == "transpose_heads" %}

fn apply(row: u32, column: u32, at: u32) {
    const HEAD_SIZE = {{ op.head_size }}u;
    const ROWS = {{ op.rows }}u;
    const COLUMNS = WIDTH / HEAD_SIZE / ROWS;
    let head = column / HEAD_SIZE;
    out[at] = x[row * WIDTH + (head % ROWS * COLUMNS + head / ROWS) * HEAD_SIZE + column % HEAD_SIZE];
}
{% elif op.kind == "expert_scale" %}
{{ bound.route }}: array<f32>;
{{ bound.scales }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    const CHOSEN = {{ op.chosen }}u;
    out[at] = x[at] * scales[u32(route[2 * row * CHOSEN + column / (WIDTH / CHOSEN)])];
}
{% elif op.kind == "select" %}
{{ bound.selected }}: array<u32>;

fn apply(row: u32, column: u32, at: u32) {
    out[at] = x[selected[row] * WIDTH + column];
}
{% elif op.kind == "mean_pool" %}
{{ bound.selected }}: array<u32>;
{{ bound.rows }}: array<TokenRow>;

fn apply(row: u32, column: u32, at: u32) {
    let first = selected[row];
    let count = rows[first].sequence_tokens - rows[first].position;
    var sum = 0.0;
    for (var i = 0u; i < count; i++) {
        sum += x[(first + i) * WIDTH + column];
    }
    out[at] = sum / f32(count);
}
{% elif op.kind == "load" %}
{{ bound.rows }}: array<TokenRow>;

// A row that no step could have stored has no memory, and reads as zeros.
fn apply(row: u32, column: u32, at: u32) {
    const KEPT_ROWS = {{ op.kept_rows }}u;
    let source = rows[row].buffer_row;
    out[at] = select(0.0, x[min(source, KEPT_ROWS - 1) * WIDTH + column], source < KEPT_ROWS);
}
{% elif op.kind == "store" %}
{{ bound.rows }}: array<TokenRow>;

// The rows that pad the step are not stored.
fn apply(row: u32, column: u32, at: u32) {
    if rows[row].sequence_tokens > 0 {
        out[row * {{ op.out_width }} + {{ op.start }} + column] = x[at];
    }
}
{% elif op.kind == "push_history" %}
{{ bound.rows }}: array<TokenRow>;

// The thread of a sequence's last token appends all of its tokens, and as many of the oldest rows leave the history. A
// sequence starts with a history of zeros.
fn apply(row: u32, column: u32, at: u32) {
    const LENGTH = {{ op.length }}u;
    let token = rows[row];
    if token.position + 1 != token.sequence_length {
        return;
    }
    let count = token.sequence_tokens;
    let start = token.state_slot * LENGTH * WIDTH + column;
    for (var i = 0u; i < LENGTH; i++) {
        if i + count < LENGTH {
            out[start + i * WIDTH] = select(out[start + (i + count) * WIDTH], 0.0, count == token.sequence_length);
        } else {
            out[start + i * WIDTH] = x[at - (LENGTH - 1 - i) * WIDTH];
        }
    }
}
{% elif op.kind == "expert_bias" %}
{{ bound.route }}: array<f32>;
{{ bound.bias }}: array<f32>;

fn apply(row: u32, column: u32, at: u32) {
    const CHOSEN = {{ op.chosen }}u;
    const OUTPUTS = WIDTH / CHOSEN;
    let expert = u32(route[2 * row * CHOSEN + column / OUTPUTS]);
    out[at] = x[at] + bias[expert * OUTPUTS + column % OUTPUTS];
}
{% elif op.kind == "expert_sum" %}
{{ bound.route }}: array<f32>;
{% if op.has_scales %}
{{ bound.scales }}: array<f32>;
{% endif %}

// Combines the results of a token's MoE experts. A row of `route` has the experts' indices and then their weights.
fn apply(row: u32, column: u32, at: u32) {
    const CHOSEN = {{ op.chosen }}u;
    var sum = 0.0;
    for (var choice = 0u; choice < CHOSEN; choice++) {
        let entry = 2 * row * CHOSEN + choice;
        let weight = route[entry + CHOSEN]{{ " * scales[u32(route[entry])]" if op.has_scales else "" }};
        sum += weight * x[(row * CHOSEN + choice) * WIDTH + column];
    }
    out[at] = sum;
}
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let row = id.y;
    if column < WIDTH {
        apply(row, column, row * WIDTH + column);
    }
}
