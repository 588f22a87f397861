//! Sampling: two dispatches, one before them for new penalties, and one after them to accept drafts.
//!
//! A kernel has room to bind only one shard of the table of adjustments, so these dispatches run once for each
//! shard in use. Each run has its own table of draws, in which the draws of other shards are blank.

use weftline_kernels::{Capacity, MAX_DRAFTS, Value};
use weftline_shaders::params;
use weftline_shaders::shared::TOP_K;

use super::{Dispatch, Lowering};
use crate::resource::Resource;

/// The most results that one step can give a sequence.
pub fn ring_length(capacity: Capacity) -> u32 {
    capacity.decode_steps.max(MAX_DRAFTS + 1)
}

impl Lowering<'_> {
    pub(super) fn sample(&mut self, logits: Value) {
        for shard in 0..self.bucket.shards {
            self.sample_shard(logits, shard);
        }
    }

    fn sample_shard(&mut self, logits: Value, shard: u32) {
        let vocabulary = self.bucket.vocabulary;
        let draws = self.bucket.draws();
        let verifies = self.bucket.verifies;
        let keys = self.temporary(vocabulary.next_multiple_of(8 * TOP_K), draws);
        let peaks = self.temporary(2 * TOP_K, draws);
        let adjustments = self.sized(Resource::Adjustments(shard), 0, 0);
        if self.bucket.adjusts {
            let grid = [vocabulary.div_ceil(256), self.bucket.sequences, 1];
            let start = Dispatch::new("sample_start", params! { vocabulary }, grid)
                .reads("starts", Resource::Starts(shard))
                .reads("listed", Resource::Listed(shard));
            self.dispatches.push(start.writes("adjustments", adjustments));
        }
        let find_peaks = Dispatch::new("sample_peaks", params! { vocabulary }, [TOP_K, draws, 1])
            .reads("logits", self.home(logits))
            .reads("draws", Resource::Draws(shard))
            .reads("samplers", Resource::Samplers)
            .reads("adjustments", adjustments)
            .reads("masks", Resource::Masks)
            .reads("rows", verifies.then_some(Resource::Rows))
            .writes("keys", keys)
            .writes("peaks", peaks);
        self.dispatches.push(find_peaks);

        let each_draw = |file| {
            Dispatch::new(file, params! { vocabulary }, [draws, 1, 1]).reads("draws", Resource::Draws(shard))
        };
        let mut last = each_draw("sample").reads("keys", keys).reads("peaks", peaks);
        if verifies {
            let results = self.temporary(1, draws);
            self.dispatches.push(last.reads("samplers", Resource::Samplers).writes("results", results));
            last = each_draw("sample_accept").reads("results", results).reads("rows", Resource::Rows);
        }
        let observe = last
            .with(params! { ring: ring_length(self.target.capacity) })
            .writes("samplers", Resource::Samplers)
            .writes("adjustments", adjustments)
            .writes("slots", Resource::Slots)
            .writes("drawn", Resource::SampledTokens);
        self.dispatches.push(observe);
    }
}
