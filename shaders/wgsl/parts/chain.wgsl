// One product stages the input of the next, which saves a dispatch. The layout is that of `stage` for int8. If there
// is a norm between them, each row ends with every chunk's sum of squares, and the factor waits for the next
// product's results.

{% if bound.restaged %}
{{ bound.restaged }}: array<u32>;

// The workgroup has one chunk of each row, and a thread for each value. Rows are padded to spread over the banks.
var<workgroup> weighted: array<f32, ROWS * 33>;
var<workgroup> squared: array<f32, ROWS * 33>;

fn next_norm_weight(column: u32) -> f32 {
    {% if next.weight is not none %}
    return constants[{{ next.weight }} / 4 + column / 4][column % 4];
    {% else %}
    return 1.0;
    {% endif %}
}

fn weighted_quad(row: u32, quad: u32) -> vec4<f32> {
    return vec4({% for i in range(4) %}weighted[row * 33 + 4 * quad + {{ i }}], {% endfor %});
}

fn restage(t: u32, first_row: u32, chunk: u32, value: f32, weight: f32) {
    weighted[t + t / 32] = value * weight;
    {% if next.normed %}
    squared[t + t / 32] = value * value;
    {% endif %}
    workgroupBarrier();
    if t < 8 * ROWS {
        let start = 4 * (first_row + t / 8) * {{ next.staged_quads }};
        var bits = 0u;
        {% for quad in range(8) %}
        bits = max(bits, peak_bits(weighted_quad(t / 8, {{ quad }})));
        {% endfor %}
        let peak = bitcast<f32>(bits);
        restaged[start + 4 * (t % 8 / 4 * {{ next.chunks }} + chunk) + t % 4] = round_to_bytes(weighted_quad(t / 8, t % 8), peak);
        if t % 8 == 0 { restaged[start + {{ 8 * next.chunks }} + chunk] = bitcast<u32>(peak / 127.0); }
    }
    {% if next.normed %}
    if t >= 8 * ROWS && t < 9 * ROWS {
        let row = t - 8 * ROWS;
        let squares = 0.0{% for i in range(32) %} + squared[row * 33 + {{ i }}]{% endfor %};
        restaged[4 * ((first_row + row) * {{ next.staged_quads }} + {{ 2 * next.chunks + (next.chunks + 3) // 4 }}) + chunk] = bitcast<u32>(squares);
    }
    {% endif %}
}
{% endif %}
{% if deferred %}

fn deferred_factor(row: u32) -> f32 {
    let start = row * {{ staged_quads }} + 2 * CHUNKS + (CHUNKS + 3) / 4;
    var squares = vec4<f32>();
    {% for quad in range(chunks // 4) %}
    squares += bitcast<vec4<f32>>(staged[start + {{ quad }}]);
    {% endfor %}
    {% for i in range(chunks % 4) %}
    squares.x += bitcast<f32>(staged[start + CHUNKS / 4][{{ i }}]);
    {% endfor %}
    return inverseSqrt((squares.x + squares.y + squares.z + squares.w) / f32(32 * CHUNKS) + {{ deferred.eps }});
}
{% endif %}
