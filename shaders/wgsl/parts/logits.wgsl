// Ranks tokens as the host sampler does. The vocabulary is dealt out in runs of RUN tokens to TOP_K groups, so
// that the likely tokens, whose ids tend to be close, land in different groups.

const VOCABULARY = {{ vocabulary }}u;
const RUN = 8u;
const GROUP_SIZE = (VOCABULARY + RUN * TOP_K - 1) / (RUN * TOP_K) * RUN;

// A key that sorts as the adjusted logit does, and the token. Key 0 is an excluded token.
alias Candidate = vec2<u32>;

fn member(group: u32, index: u32) -> u32 {
    return (index / RUN * TOP_K + group) * RUN + index % RUN;
}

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
