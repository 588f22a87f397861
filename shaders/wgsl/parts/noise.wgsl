// The sampling crate's `gumbel`.

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

fn to_unit(hash: u32) -> f32 {
    return (f32(hash) + 0.5) / 4294967296.0;
}

fn gumbel(seed_low: u32, seed_high: u32, position: u32, token: u32) -> f32 {
    var hash = 0u;
    {% for word in ["seed_low", "seed_high", "position", "token"] %}
    hash = mix_bits((hash + 0x9e3779b9u) ^ {{ word }});
    {% endfor %}
    hash = mix_bits(hash);
    if hash < 0x80000000u {
        return -log(-log(to_unit(hash)));
    }
    // Near 1, where the winners are, f32 and `log` are too coarse. There -log(1 - v) is 2 atanh(v / (2 - v)).
    let v = to_unit(~hash);
    let s = v / (2.0 - v);
    var series = 0.0;
    {% for power in [13, 11, 9, 7, 5, 3, 1] %}
    series = series * (s * s) + 2.0 / {{ power }}.0;
    {% endfor %}
    return -log(s * series);
}
