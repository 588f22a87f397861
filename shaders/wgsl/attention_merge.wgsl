// Merges the splits of attention. A workgroup takes 32 values of one head, and its eight teams share the splits.

const HEAD_SIZE = {{ head_size }}u;
const TEAMS = 8u;

// For each head of each row, and each split: the sums, then their maximum and total. `older` has those over the
// attention's older cache.
{% for name in ["partials", "older", "out"] if bound[name] %}
{{ bound[name] }}: array<f32>;
{% endfor %}

// A sum, its maximum and its total.
var<workgroup> merged: array<vec3<f32>, TEAMS * 32>;

fn merge(a: vec3<f32>, b: vec3<f32>) -> vec3<f32> {
    let maximum = max(a.y, b.y);
    let sums = a.xz * exp(a.y - maximum) + b.xz * exp(b.y - maximum);
    return vec3(sums.x, maximum, sums.y);
}

@compute @workgroup_size(TEAMS * 32)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let head = group.z * {{ query_heads }} + group.y;
    let column = min(group.x * 32 + t % 32, HEAD_SIZE - 1);
    var result = vec3(0.0, -1e30, 0.0);
    {% for name, count in [("partials", splits), ("older", older_splits)] if count %}
    {
        {% for n in range((count + 7) // 8) %}
        let at{{ n }} = (head * {{ count }} + min({{ n }} * TEAMS + t / 32, {{ count - 1 }})) * (HEAD_SIZE + 2);
        let split{{ n }} = vec3({{ name }}[at{{ n }} + column], {{ name }}[at{{ n }} + HEAD_SIZE], {{ name }}[at{{ n }} + HEAD_SIZE + 1]);
        {% endfor %}
        {% for n in range((count + 7) // 8) %}
        if {{ n }} * TEAMS + t / 32 < {{ count }} { result = merge(result, split{{ n }}); }
        {% endfor %}
    }
    {% endfor %}
    merged[t] = result;
    workgroupBarrier();
    if t < 32 {
        {% for team in range(1, [[splits, older_splits] | max, 8] | min) %}
        result = merge(result, merged[t + {{ team }} * 32]);
        {% endfor %}
        out[head * HEAD_SIZE + column] = result.x / result.z;
    }
}
