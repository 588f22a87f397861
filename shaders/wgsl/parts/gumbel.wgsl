// The noise for Gumbel-max sampling, as `gumbel` in the sampling crate defines it. The noise is a hash of the seed, the
// position and the token, so it depends on neither batching nor speculation.

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

fn absorb(hash: u32, word: u32) -> u32 {
    return mix_bits((hash + 0x9e3779b9u) ^ word);
}

// Maps a hash to a uniform number between 0 and 1.
fn to_unit(hash: u32) -> f32 {
    return (f32(hash) + 0.5) / 4294967296.0;
}

fn gumbel(seed_low: u32, seed_high: u32, position: u32, token: u32) -> f32 {
    var hash = absorb(0, seed_low);
    hash = absorb(hash, seed_high);
    hash = absorb(hash, position);
    hash = absorb(hash, token);
    hash = mix_bits(hash);
    if hash < 0x80000000u {
        return -log(-log(to_unit(hash)));
    }
    // The winners' uniform numbers are near 1, where f32 and `log` are too coarse. For such a number 1 - v,
    // -log(1 - v) is 2 atanh(s) with s = v / (2 - v), and atanh has a fast series.
    let v = to_unit(~hash);
    let s = v / (2.0 - v);
    var series = 2.0 / 13.0;
    series = series * (s * s) + 2.0 / 11.0;
    series = series * (s * s) + 2.0 / 9.0;
    series = series * (s * s) + 2.0 / 7.0;
    series = series * (s * s) + 2.0 / 5.0;
    series = series * (s * s) + 2.0 / 3.0;
    series = series * (s * s) + 2.0;
    return -log(s * series);
}
