//! The draw: two dispatches, one before them for new penalties, and one after them to accept drafts.

use weftline_kernels::Value;
use weftline_shaders::params;
use weftline_shaders::shared::TOP_K;

use super::{Dispatch, Lowering};
use crate::readback::ring_length;
use crate::resource::Resource;

impl Lowering<'_> {
    pub(super) fn sample(&mut self, logits: Value) {
        let (vocabulary, draws, verifies) =
            (self.bucket.vocabulary, self.bucket.draws(), self.bucket.verifies);
        let (keys, peaks) =
            (self.temporary(vocabulary.next_multiple_of(8 * TOP_K), draws), self.temporary(2 * TOP_K, draws));
        let adjustments = self.sized(Resource::Adjustments, 0, 0);
        if self.bucket.adjusts {
            let grid = [vocabulary.div_ceil(256), self.bucket.sequences, 1];
            let start = Dispatch::new("sample_start", params! { vocabulary }, grid)
                .reads("starts", Resource::Starts)
                .reads("listed", Resource::Listed);
            self.dispatches.push(start.writes("adjustments", adjustments));
        }
        let find_peaks = Dispatch::new("sample_peaks", params! { vocabulary }, [TOP_K, draws, 1])
            .reads("logits", self.home(logits))
            .reads("draws", Resource::Draws)
            .reads("samplers", Resource::Samplers)
            .reads("adjustments", adjustments)
            .reads("masks", Resource::Masks)
            .reads("rows", verifies.then_some(Resource::Rows))
            .writes("keys", keys)
            .writes("peaks", peaks);
        self.dispatches.push(find_peaks);

        let each_draw =
            |file| Dispatch::new(file, params! { vocabulary }, [draws, 1, 1]).reads("draws", Resource::Draws);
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
            .writes("lanes", Resource::Lanes)
            .writes("drawn", Resource::Drawn);
        self.dispatches.push(observe);
    }
}
