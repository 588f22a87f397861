// Generated from wgsl/attention_merge.wgsl for the dispatch `attention_merge`.

// The reduction of flash decoding (split-K): merges the partial results of an attention's splits under one softmax.
//
// A workgroup takes COLUMNS values of one head of one token. Its threads form TEAMS teams, which share out the splits
// and have a thread for each column. The first team then merges the teams' results.

const HEAD_SIZE = 512u;
const QUERY_HEADS = 32u;
const TEAMS = 8u;
const COLUMNS = 32u;
// A split's result for a head has the weighted sums, and then the softmax's maximum and total.
const RESULT_SIZE = HEAD_SIZE + 2;
const LOWEST = -1e30;

@group(0) @binding(1) var<storage, read_write> out: array<f32>;

// One column of a partial result: `x` is the weighted sum, `y` the maximum score, and `z` the total of the weights.
alias Partial = vec3<f32>;

var<workgroup> team_results: array<Partial, TEAMS * COLUMNS>;

fn merge(a: Partial, b: Partial) -> Partial {
    let maximum = max(a.y, b.y);
    let sums = a.xz * exp(a.y - maximum) + b.xz * exp(b.y - maximum);
    return Partial(sums.x, maximum, sums.y);
}

@group(0) @binding(0) var<storage, read> recent: array<f32>;

// Merges a team's share of the splits into `start`. All the loads come first, so that they overlap.
fn merge_recent(start: Partial, team: u32, head: u32, column: u32) -> Partial {
    const SPLITS = 8u;
    var loaded: array<Partial, 1>;
    {
        const n = 0u;
        let at = (head * SPLITS + min(n * TEAMS + team, SPLITS - 1)) * RESULT_SIZE;
        loaded[n] = Partial(recent[at + column], recent[at + HEAD_SIZE], recent[at + HEAD_SIZE + 1]);
    }
    var result = start;
    { const n = 0u; if n * TEAMS + team < SPLITS { result = merge(result, loaded[n]); } }
    return result;
}

@compute @workgroup_size(TEAMS * COLUMNS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let head = group.z * QUERY_HEADS + group.y;
    let column = min(group.x * COLUMNS + t % COLUMNS, HEAD_SIZE - 1);
    var result = merge_recent(Partial(0.0, LOWEST, 0.0), t / COLUMNS, head, column);
    team_results[t] = result;
    workgroupBarrier();
    if t < COLUMNS {
        // A team that had no split is skipped.
        { const team = 1u; result = merge(result, team_results[t + team * COLUMNS]); }
        { const team = 2u; result = merge(result, team_results[t + team * COLUMNS]); }
        { const team = 3u; result = merge(result, team_results[t + team * COLUMNS]); }
        { const team = 4u; result = merge(result, team_results[t + team * COLUMNS]); }
        { const team = 5u; result = merge(result, team_results[t + team * COLUMNS]); }
        { const team = 6u; result = merge(result, team_results[t + team * COLUMNS]); }
        { const team = 7u; result = merge(result, team_results[t + team * COLUMNS]); }
        out[head * HEAD_SIZE + column] = result.x / result.z;
    }
}
