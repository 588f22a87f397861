//! The paged cache and attention over it.

use half::f16;
use weftline_kernels::{Attention, CacheEncoding, Op, Precision};

use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial};

/// Which positions the rows of a case see.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Causal,
    /// Deep enough to be split among workgroups or threads.
    Deep,
    Windowed,
    NonCausal,
}

pub const REACHES: [(&str, Reach); 4] = [
    ("causal", Reach::Causal),
    ("deep", Reach::Deep),
    ("windowed", Reach::Windowed),
    ("non_causal", Reach::NonCausal),
];

/// Head sizes, each with its query heads for each cached head.
const HEADS: &[(u32, u32)] =
    &[(64, 3), (128, 8), (8, 1), (256, 2), (72, 7), (512, 1), (128, 4), (24, 5), (96, 6), (64, 1), (512, 4)];
/// Those that the reference can afford at depth.
const DEEP_HEADS: &[(u32, u32)] = &[(64, 3), (128, 2), (8, 7), (256, 1), (32, 8)];

pub fn run(t: &mut Trial, reach: Reach, encoding: CacheEncoding) -> Outcome {
    let (head_size, sharing) = t.cycle(if reach == Reach::Deep { DEEP_HEADS } else { HEADS });
    let heads = if head_size * sharing > 200 { t.within(1..3) } else { t.within(1..4) };
    let depth = match reach {
        Reach::Deep => t.cycle(&[2047, 1024, 4100, 511]),
        Reach::Windowed => t.cycle(&[95, 700, 0]),
        Reach::Causal | Reach::NonCausal => t.cycle(&[31, 0, 64, 127, 200]),
    };
    let window = match reach {
        Reach::Windowed => Some(t.cycle(&[33, 1, 32, 300, 7])),
        Reach::NonCausal => t.cycle(&[None, None, Some(40)]),
        Reach::Causal | Reach::Deep => None,
    };
    let (mut model, width) = (t.model(), heads * head_size);
    let group = model.program.add_group(window.filter(|_| t.within(0..4) > 0))?;
    let cache = model.program.add_cache(group, heads, head_size, encoding)?;
    // Every encoding holds these exactly, so the cache adds no error.
    let mut halves = || {
        model.input_rows(width, |noise, _| {
            (0..width).map(|_| f16::from_f32(noise.normal()).to_f32()).collect()
        })
    };
    let (keys, values) = (halves()?, halves()?);
    // Small queries spread their attention, so that one position too many or too few shows.
    let queries = model.input_sized(width * sharing, &[1.0, 0.1, 2.0])?;
    model.push(Op::CacheWrite { keys, values, cache })?;
    let (scale, causal) = (t.any(0.7_f32..1.3) / (head_size as f32).sqrt(), reach != Reach::NonCausal);
    let mixed = model.push(Op::Attention(Attention { queries, cache, scale, window, causal }))?;
    model.read(mixed)?;
    t.start(&model, Precision::Fast, Tolerance::ATTENTION)?.converse(depth, t.row_counts())
}

/// A window of one gives back each row's own value, as the cache has rounded it. Two caches share the pages.
pub fn cache_write(t: &mut Trial, encoding: CacheEncoding) -> Outcome {
    let mut model = t.model();
    let group = model.program.add_group(None)?;
    let mut results = Vec::new();
    for (heads, head_size) in [(t.within(1..5), t.cycle(HEADS).0), (1, 8)] {
        let cache = model.program.add_cache(group, heads, head_size, encoding)?;
        let keys = model.input(heads * head_size)?;
        let values = model.input_sized(heads * head_size, &[1.0, 1e-6, 1e4])?;
        model.push(Op::CacheWrite { keys, values, cache })?;
        results.push(Attention { queries: keys, cache, scale: 1.0, window: Some(1), causal: true });
    }
    let first = model.push(Op::Attention(results.remove(0)))?;
    let second = model.push(Op::Attention(results.remove(0)))?;
    model.read(first)?;
    model.read_too(second)?;
    let tolerance = match encoding {
        CacheEncoding::F32 => Tolerance::ATTENTION,
        CacheEncoding::F16 => Tolerance::HALF_STEP,
    };
    t.start(&model, Precision::Fast, tolerance)?.converse(30, t.row_counts())
}
