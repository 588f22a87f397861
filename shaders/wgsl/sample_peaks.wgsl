// The first half of a draw: adjusts the logits of one group of tokens, and finds the best of them.

const THREADS = 128u;

{% include "shared" %}
{% include "parts/activation" %}
{% include "parts/logits" %}
{{ bound.logits }}: array<f32>;
{{ bound.draws }}: array<Draw>;
{{ bound.samplers }}: array<Sampler>;
{{ bound.adjustments }}: array<Adjustment>;
{{ bound.masks }}: array<u32>;
{% if bound.rows %}
{{ bound.rows }}: array<Row>;
{% endif %}
// For each draw, the keys of each group in turn. A logit that is not finite has the key NONE, above all others.
{{ bound.keys }}: array<u32>;
{{ bound.peaks }}: array<Candidate>;

var<workgroup> best: array<Candidate, THREADS>;

fn adjusted_key(draw: Draw, token: u32, raw: f32) -> u32 {
    if token >= VOCABULARY {
        return 0;
    }
    if (bitcast<u32>(raw) & 0x7f800000u) == 0x7f800000u {
        return NONE;
    }
    if draw.mask != NONE && ((masks[draw.mask + token / 32] >> (token % 32)) & 1) == 0 {
        return 0;
    }
    let settings = &samplers[draw.slot];
    var logit = raw;
    if (*settings).soft_cap != 0.0 {
        logit = soft_cap(logit, (*settings).soft_cap);
    }
    if (*settings).adjustments != NONE {
        var own = adjustments[(*settings).adjustments + token];
        if own.bias == NONE {
            return 0;
        }
        var position = (*settings).position;
        {% if bound.rows %}
        // This draw counts only if the drafts before it are accepted, so it can observe them now.
        for (var i = 0u; i < draw.ahead; i++) {
            position++;
            if rows[draw.drafts + i].token == token { own = Adjustment(own.bias, own.count + 1, position); }
        }
        {% endif %}
        logit += bitcast<f32>(own.bias);
        if own.seen_until > 0 && position - own.seen_until < (*settings).repeat_last_n {
            logit = select(logit * (*settings).repeat_penalty, logit / (*settings).repeat_penalty, logit > 0.0);
        }
        if own.count > 0 {
            logit -= (*settings).presence_penalty + (*settings).frequency_penalty * f32(own.count);
        }
    }
    return to_key(logit);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let draw = draws[group.y];
    if draw.slot == NONE {
        return;
    }
    let slot = group.y * TOP_K + group.x;
    var own = Candidate(0, NONE);
    for (var first = t; first < GROUP_SIZE; first += 4 * THREADS) {
        {% for u in range(4) %}
        let token{{ u }} = member(group.x, first + {{ u }} * THREADS);
        let raw{{ u }} = logits[draw.row * VOCABULARY + min(token{{ u }}, VOCABULARY - 1)];
        {% endfor %}
        {% for u in range(4) %}
        if first + {{ u }} * THREADS < GROUP_SIZE {
            let candidate = Candidate(adjusted_key(draw, token{{ u }}, raw{{ u }}), token{{ u }});
            keys[slot * GROUP_SIZE + first + {{ u }} * THREADS] = candidate.x;
            own = select(own, candidate, beats(candidate, own));
        }
        {% endfor %}
    }
    {% for threads, count in [(16, 8), (1, 16)] %}
    best[t] = own;
    workgroupBarrier();
    if t < {{ threads }} {
        {% for i in range(1, count) %}
        own = select(own, best[t + {{ i * threads }}], beats(best[t + {{ i * threads }}], own));
        {% endfor %}
    }
    workgroupBarrier();
    {% endfor %}
    if t == 0 {
        peaks[slot] = own;
    }
}
