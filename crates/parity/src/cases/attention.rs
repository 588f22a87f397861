//! The paged cache and attention over it, on keys and values that the test chooses.

use weftline_kernels::{
    Attention, CacheEncoding, KvCache, KvCacheId, MAX_SIZE, Op, PAGE_TOKENS, Precision, Result, Sinks, Value,
};

use crate::model::Model;
use crate::pair::Pair;
use crate::storable;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial};

pub const ENCODINGS: [CacheEncoding; 4] =
    [CacheEncoding::F32, CacheEncoding::F16, CacheEncoding::Q8_0, CacheEncoding::Q4_0];

/// Which positions the rows of a case see.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Causal,
    /// Deep enough to be split among workgroups or threads.
    Deep,
    Windowed,
    NonCausal,
    /// A window, and the first positions.
    Sinks,
    /// A window in f16, perhaps the first positions, and the rest in the case's encoding.
    Tiered,
    DeepTiered,
}

/// Head sizes, each with its query heads for each cached head. Their blocks are of 8, 16 and 32.
pub const HEADS: &[(u32, u32)] = &[
    (64, 3),
    (128, 8),
    (8, 1),
    (256, 2),
    (72, 7),
    (512, 1),
    (48, 2),
    (128, 4),
    (24, 5),
    (96, 6),
    (512, 4),
    (80, 1),
];
/// Those that the reference can afford at depth.
const DEEP_HEADS: &[(u32, u32)] = &[(64, 3), (128, 2), (8, 7), (256, 1), (32, 8), (48, 1)];

/// One layer's caches, and what its attention sees of them.
#[derive(Clone, Copy)]
pub struct Layer {
    pub heads: u32,
    pub head_size: u32,
    pub sharing: u32,
    pub window: Option<u32>,
    pub sinks: Option<u32>,
    reach: Reach,
    encoding: CacheEncoding,
    frees_pages: bool,
}

/// The caches of a [`Layer`] in one model.
pub struct Caches {
    recent: KvCacheId,
    older: Option<KvCacheId>,
    /// The one that rounds most.
    pub coarsest: KvCache,
}

impl Layer {
    pub fn any(t: &mut Trial, reach: Reach, encoding: CacheEncoding) -> Self {
        let is_deep = matches!(reach, Reach::Deep | Reach::DeepTiered);
        let (head_size, sharing) = t.cycle(if is_deep { DEEP_HEADS } else { HEADS });
        let sharing = if t.is_light() { sharing.min(512 / head_size) } else { sharing };
        let most_heads = if head_size * sharing > 200 { t.by_effort(1, 2) } else { t.by_effort(2, 3) };
        let window = match reach {
            Reach::Causal | Reach::Deep => None,
            Reach::NonCausal => t.cycle(&[None, None, Some(40)]),
            Reach::Windowed => Some(t.cycle(&[33, 1, 32, 300, 7])),
            Reach::Sinks | Reach::Tiered | Reach::DeepTiered => Some(t.cycle(&[33, 1, 64, 7, 32, 90, 31])),
        };
        let sinks = match reach {
            Reach::Sinks => Some(t.cycle(&[4, 1, PAGE_TOKENS, 4, 19])),
            Reach::Tiered | Reach::DeepTiered => {
                t.cycle(&[Some(4), Some(1), None, Some(PAGE_TOKENS), Some(19)])
            }
            _ => None,
        };
        let heads = t.within(1..most_heads + 1);
        let frees_pages = t.within(0..4) > 0;
        Self { heads, head_size, sharing, window, sinks, reach, encoding, frees_pages }
    }

    pub fn caches(&self, model: &mut Model) -> Result<Caches> {
        let mut add = |window, encoding| {
            let group = model.program.add_kv_cache_group(window)?;
            model.program.add_kv_cache(group, self.heads, self.head_size, encoding)
        };
        let kept = self.window.filter(|_| self.frees_pages);
        let (recent, older) = if matches!(self.reach, Reach::Tiered | Reach::DeepTiered) {
            (add(kept.map(|window| window + 1), CacheEncoding::F16)?, Some(add(None, self.encoding)?))
        } else {
            (add(kept, self.encoding)?, None)
        };
        Ok(Caches { recent, older, coarsest: model.program[older.unwrap_or(recent)] })
    }

    /// Writes the keys and values, and attends with the queries and those for the sinks.
    pub fn attend(
        &self,
        model: &mut Model,
        &Caches { recent: cache, older, .. }: &Caches,
        [queries, for_sinks, keys, values]: [Value; 4],
    ) -> Result<Value> {
        model.push(Op::CacheWrite { keys, values, cache })?;
        if let (Some(to), Some(lag)) = (older, self.window) {
            model.push(Op::CacheAge { from: cache, to, lag })?;
        }
        let scale = model.noise.between(0.7, 1.3) / (self.head_size as f32).sqrt();
        let window = self.window;
        let causal = self.reach != Reach::NonCausal;
        let sinks = self.sinks.map(|count| Sinks { count, queries: for_sinks });
        model.push(Op::Attention(
            Attention { causal, ..Attention::new(queries, cache, scale) }
                .with_window(window)
                .with_sinks(sinks)
                .with_older(older),
        ))
    }

    fn start(&self, t: &mut Trial) -> Outcome<Pair> {
        let mut model = t.model();
        let width = self.heads * self.head_size;
        let caches = self.caches(&mut model)?;
        let mut entries = || model.input_rows(width, |noise, _| storable::row(noise, &caches.coarsest));
        let keys = entries()?;
        let values = entries()?;
        // Small queries spread their attention, so that one position too many or too few shows.
        let mut queries = || model.input_sized(width * self.sharing, &[1.0, 0.1, 2.0]);
        let first = queries()?;
        // A tiered cache has queries of its own for the sinks only in endless mode.
        let apart = self.sinks.is_some() && (self.reach == Reach::Sinks || t.flip());
        let for_sinks = if apart { queries()? } else { first };
        let mixed = self.attend(&mut model, &caches, [first, for_sinks, keys, values])?;
        model.read(mixed)?;
        t.start(&model, Precision::Fast, Tolerance::ATTENTION)
    }
}

pub fn run(t: &mut Trial, reach: Reach, encoding: CacheEncoding) -> Outcome {
    let depth = match reach {
        Reach::Deep | Reach::DeepTiered => t.cycle(t.by_effort(&[1023, 600], &[2047, 1024, 4100, 511])),
        Reach::Windowed | Reach::Sinks | Reach::Tiered => t.cycle(&[95, t.by_effort(310, 700), 0]),
        Reach::Causal | Reach::NonCausal => t.cycle(&[31, 0, 64, 127, 200]),
    };
    Layer::any(t, reach, encoding).start(t)?.converse(depth, t.row_counts())
}

pub fn chunked(t: &mut Trial, reach: Reach, encoding: CacheEncoding) -> Outcome {
    Layer::any(t, reach, encoding).start(t)?.cut_anywhere()
}

/// A sequence far beyond its window, whose page table names poison nearly everywhere, beside a new one.
pub fn far(t: &mut Trial, reach: Reach, encoding: CacheEncoding) -> Outcome {
    let mut layer = Layer { frees_pages: true, ..Layer::any(t, reach, encoding) };
    // The widest windows are split among workgroups or threads.
    layer.window =
        t.cycle(&[layer.window, layer.window, Some(if layer.head_size > 128 { 200 } else { 700 })]);
    let mut pair = layer.start(t)?;
    let [_, few, _, many] = t.row_counts();
    let depth = PAGE_TOKENS + layer.window.unwrap_or(0) + t.within(0..PAGE_TOKENS);
    let mut strands = pair.strands([depth + few + many + 3, 4])?;
    pair.fill(&mut strands[0], depth)?;
    strands[0].leap(t.cycle(&[70_000, 1 << 20, 5000, MAX_SIZE - 2048]) / PAGE_TOKENS);
    [[1, 0], [few, 0], [1, 1], [many, 2], [1, 1]].iter().try_for_each(|rows| pair.advance(&mut strands, rows))
}

/// A window of one gives back each row's own value, as the cache has rounded it. Two caches share the pages.
pub fn cache_write(t: &mut Trial, encoding: CacheEncoding) -> Outcome {
    let mut model = t.model();
    let group = model.program.add_kv_cache_group(None)?;
    let mut results = Vec::new();
    for (heads, head_size) in [(t.within(1..5), t.cycle(HEADS).0), (1, 8)] {
        let cache = model.program.add_kv_cache(group, heads, head_size, encoding)?;
        let shape = model.program[cache];
        let keys = model.input(heads * head_size)?;
        let values = if encoding.is_quantized() {
            model.input_rows(shape.width(), |noise, token| {
                let size = [1.0, 1.0 / 16.0, 4096.0][token as usize % 3];
                storable::row(noise, &shape).iter().map(|value| size * value).collect()
            })?
        } else {
            model.input_sized(shape.width(), &[1.0, 1e-6, 1e4])?
        };
        model.push(Op::CacheWrite { keys, values, cache })?;
        results.push(Attention::new(keys, cache, 1.0).with_window(Some(1)));
    }
    let first = model.push(Op::Attention(results.remove(0)))?;
    let second = model.push(Op::Attention(results.remove(0)))?;
    model.read(first)?;
    model.read_too(second)?;
    let tolerance = if encoding == CacheEncoding::F16 { Tolerance::HALF_STEP } else { Tolerance::ATTENTION };
    t.start(&model, Precision::Fast, tolerance)?.converse(30, t.row_counts())
}
