// Starts a pass: takes the tokens and positions that only the device knows from the lanes, and advances every
// lane. The host pads the rows to whole workgroups.

{% include "shared" %}
{{ bound.requests }}: array<Row>;
{{ bound.samplers }}: array<Sampler>;
{{ bound.rows }}: array<Row>;
{{ bound.lanes }}: array<Lane>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var row = requests[id.x];
    if row.proposer != 0 {
        row.token = samplers[row.proposer - 1].drafts[row.token];
    }
    var repeat = 0u;
    if row.position == NONE {
        let lane = lanes[row.lane];
        row.position = 0;
        if lane.finished == 0 {
            row.token = lane.token;
            row.position = lane.length;
            row.end = lane.length + 1;
            row.source += lane.repeat;
            repeat = (lane.repeat + 1) % row.repeats;
        }
    }
    if row.position + 1 == row.end {
        lanes[row.lane] = Lane(row.end, row.token, 0, repeat);
    }
    rows[id.x] = row;
}
