//! Lets a product of a few rows stage the input of the next one. `parts/chain.wgsl` is the kernels' side.

use std::collections::HashMap;

use weftline_kernels::Value;
use weftline_shaders::params;

use super::emit::staged_quads;
use super::{Ending, Fusion, Input, segments};
use crate::buffers::Resource;
use crate::lower::{Dispatch, Lowering};
use crate::rules::{Encoding, Kernel};
use crate::tune::tuned;
use crate::weights::{CHUNK, Constant, Constants};

/// A fusion's place in a chain.
#[derive(Default)]
pub struct Links {
    /// Where an earlier product has staged its input.
    pub staged: Option<Resource>,
    /// Where it stages its results, as the input of a later product.
    pub restaged: Option<(Resource, Input)>,
}

/// The length of a row that is staged as `input`, in quads of words.
fn row_quads(input: Input, chunks: u32) -> u32 {
    let squares = if matches!(input, Input::Normed { .. }) { chunks.div_ceil(4) } else { 0 };
    staged_quads(Encoding::Int8, chunks) + squares
}

impl Fusion {
    /// The length of its staged rows, if an earlier product stages them.
    pub(super) fn chained_quads(&self, chunks: u32) -> Option<u32> {
        self.links.staged.map(|_| row_quads(self.input, chunks))
    }
}

impl Lowering<'_> {
    pub(super) fn chain(&mut self, fusions: &mut HashMap<Value, Fusion>) {
        let mut order: Vec<_> = fusions.iter_mut().filter(|(_, fusion)| self.can_link(fusion)).collect();
        order.sort_by_key(|(value, _)| **value);
        let mut makers = HashMap::<Value, &mut Fusion>::new();
        for (_, fusion) in order {
            if let Input::Plain(x) | Input::Normed { x, .. } = fusion.input
                && let Some(maker) = makers.remove(&x)
            {
                let staged =
                    self.temporary(4 * row_quads(fusion.input, self.plan.width(x) / CHUNK), self.rows(x));
                (maker.links.restaged, fusion.links.staged) = (Some((staged, fusion.input)), Some(staged));
            }
            if self.can_restage(fusion) {
                makers.insert(fusion.members[0].out, fusion);
            }
        }
    }

    fn can_link(&self, fusion: &Fusion) -> bool {
        let takes_tiles = fusion.route.is_none() && self.rows(fusion.members[0].out) >= 8;
        fusion.rule.kernel == Kernel::MatVec(Encoding::Int8) && takes_tiles
    }

    /// Whether one dispatch makes the fusion's one value, in whole chunks.
    fn can_restage(&self, fusion: &Fusion) -> bool {
        let is_wanted = tuned("chain_all") || (tuned("chain") && matches!(fusion.ending, Ending::Gate(_)));
        let is_whole = match &segments::of(fusion, self.placement)[..] {
            [(_, segments)] => matches!(&segments[..], [segment] if segment.parts.len() == 1),
            _ => false,
        };
        let fits = self.target.device.workgroup_memory >= 32 << 10;
        is_wanted && is_whole && fits && self.plan.width(fusion.members[0].out).is_multiple_of(CHUNK)
    }

    /// Gives `dispatch` what `parts/chain.wgsl` needs.
    pub(super) fn with_links(
        &self,
        mut dispatch: Dispatch,
        fusion: &Fusion,
        constants: &mut Constants,
    ) -> Dispatch {
        if let (Some(_), Input::Normed { eps, .. }) = (fusion.links.staged, fusion.input) {
            dispatch = dispatch.with(params! { deferred: params! { eps } });
        }
        let Some((staged, input)) = fusion.links.restaged else { return dispatch };
        let chunks = self.plan.width(fusion.members[0].out) / CHUNK;
        let (normed, weight) = match input {
            Input::Normed { weight, .. } => (true, weight),
            _ => (false, None),
        };
        let weight = weight.map(|weight| constants.add(self.program, Constant::Floats(weight)));
        let next = params! { chunks, normed, weight, staged_quads: row_quads(input, chunks) };
        dispatch.with(params! { next }).writes("restaged", staged)
    }
}
