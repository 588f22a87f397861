// The reduction of flash decoding (split-K): merges the partial results of an attention's splits under one softmax.
//
// A workgroup takes COLUMNS values of one head of one token. Its threads form TEAMS teams, which share out the splits
// and have a thread for each column. The first team then merges the teams' results.

{% from "parts/unroll" import unroll %}
const HEAD_SIZE = {{ head_size }}u;
const QUERY_HEADS = {{ query_heads }}u;
const TEAMS = {{ teams }}u;
const COLUMNS = {{ columns }}u;
// A split's result for a head has the weighted sums, and then the softmax's maximum and total.
const RESULT_SIZE = HEAD_SIZE + 2;
const LOWEST = -1e30;

{{ bound.out }}: array<f32>;
{% if sink_logits %}
{{ bound.sink_logits }}: array<f32>;
{% endif %}

// One column of a partial result: `x` is the weighted sum, `y` the maximum score, and `z` the total of the weights.
alias Partial = vec3<f32>;

var<workgroup> team_results: array<Partial, TEAMS * COLUMNS>;

fn merge(a: Partial, b: Partial) -> Partial {
    let maximum = max(a.y, b.y);
    let sums = a.xz * exp(a.y - maximum) + b.xz * exp(b.y - maximum);
    return Partial(sums.x, maximum, sums.y);
}

{# Declares the buffer `name`, which has `splits` results for each head of each token, and `merge_NAME`. #}
{% macro declare_tier(name, splits) %}
{% set rounds = (splits + teams - 1) // teams %}
{{ bound[name] }}: array<f32>;

// Merges a team's share of the splits into `start`. All the loads come first, so that they overlap.
fn merge_{{ name }}(start: Partial, team: u32, head: u32, column: u32) -> Partial {
    const SPLITS = {{ splits }}u;
    var loaded: array<Partial, {{ rounds }}>;
    {% call unroll("n", rounds) %}
        let at = (head * SPLITS + min(n * TEAMS + team, SPLITS - 1)) * RESULT_SIZE;
        loaded[n] = Partial({{ name }}[at + column], {{ name }}[at + HEAD_SIZE], {{ name }}[at + HEAD_SIZE + 1]);
    {% endcall %}
    var result = start;
    {% call unroll("n", rounds) %}
        if n * TEAMS + team < SPLITS { result = merge(result, loaded[n]); }
    {% endcall %}
    return result;
}
{% endmacro %}
{{ declare_tier("recent", splits) }}
{% if older_splits %}
{{ declare_tier("older", older_splits) }}
{% endif %}
@compute @workgroup_size(TEAMS * COLUMNS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let head = group.z * QUERY_HEADS + group.y;
    let column = min(group.x * COLUMNS + t % COLUMNS, HEAD_SIZE - 1);
    var result = merge_recent(Partial(0.0, LOWEST, 0.0), t / COLUMNS, head, column);
    {% if older_splits %}
    result = merge_older(result, t / COLUMNS, head, column);
    {% endif %}
    team_results[t] = result;
    workgroupBarrier();
    if t < COLUMNS {
        // A team that had no split is skipped.
        {% set busy_teams = [[splits, older_splits or 0] | max, teams] | min %}
        {% call unroll("team", busy_teams, first=1) %}
            result = merge(result, team_results[t + team * COLUMNS]);
        {% endcall %}
        {% if sink_logits %}
        // A learned sink is one more score, which has no value.
        result = merge(result, Partial(0.0, sink_logits[{{ "head" if sink_logits == "per_token" else "group.y" }}], 1.0));
        {% endif %}
        out[head * HEAD_SIZE + column] = result.x / result.z;
    }
}
