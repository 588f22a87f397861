{# Declares how the sampling kernels rank the tokens of a vocabulary of `vocabulary` tokens. #}
{% macro declare_candidates(vocabulary) %}
// Tokens are ranked as the host's sampler ranks them. The vocabulary is dealt out to MAX_TOP_K groups in runs of RUN
// tokens, so that the likely tokens, whose ids tend to be close, land in different groups.

const VOCABULARY = {{ vocabulary }}u;
const RUN = 8u;
const GROUP_SIZE = (VOCABULARY + RUN * MAX_TOP_K - 1) / (RUN * MAX_TOP_K) * RUN;

// `x` is a key that sorts as the adjusted logit does, and `y` is the token. An excluded token has the key 0.
alias Candidate = vec2<u32>;

// Returns token `index` of `group`.
fn group_member(group: u32, index: u32) -> u32 {
    return (index / RUN * MAX_TOP_K + group) * RUN + index % RUN;
}

// Tells whether `a` ranks above `b`. A tie goes to the lower token.
fn beats(a: Candidate, b: Candidate) -> bool {
    return (a.x > b.x) | ((a.x == b.x) & (a.y < b.y));
}

fn to_key(logit: f32) -> u32 {
    let magnitude = bitcast<u32>(logit) & 0x7fffffffu;
    return select(0x80000000u + magnitude, 0x80000000u - magnitude, logit < 0.0);
}

fn from_key(key: u32) -> f32 {
    return select(-bitcast<f32>(0x80000000u - key), bitcast<f32>(key - 0x80000000u), key >= 0x80000000u);
}
{% endmacro %}
