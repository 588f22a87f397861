//! Attention layers with every kind of KV cache, and the dispatches that they cost.

use std::sync::Arc;

use weftline_kernels::{
    Attention, Basis, BasisAttention, BasisOp, CacheEncoding, Format, KvCacheId, Op, Pairing, PositionScale,
    Rope, Sinks, Value,
};

use super::{Model, NVIDIA};
use crate::capabilities::Capabilities;
use crate::lower::Lowered;

const QUERY_HEADS: u32 = 32;
const KV_HEADS: u32 = 4;
const WINDOW: u32 = 1024;

/// How a layer keeps its keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheMode {
    All(CacheEncoding),
    Window(CacheEncoding),
    /// A sliding window with attention sinks.
    Endless(CacheEncoding),
    Tiered,
    Basis,
}

impl Model {
    fn cache(&mut self, window: Option<u32>, head_size: u32, encoding: CacheEncoding) -> KvCacheId {
        let group = self.program.add_kv_cache_group(window).unwrap();
        self.program.add_kv_cache(group, KV_HEADS, head_size, encoding).unwrap()
    }

    pub fn attend(&mut self, x: Value, head_size: u32, mode: CacheMode) -> Value {
        let normed = self.norm(x, self.width(x));
        let [queries, keys, values] =
            [QUERY_HEADS, KV_HEADS, KV_HEADS].map(|heads| self.project(normed, heads * head_size));
        let [queries, keys] = [queries, keys].map(|x| self.norm(x, head_size));
        let mut rope = Rope::new(queries, head_size, self.vector(head_size / 2), Pairing::Adjacent);
        if let CacheMode::Window(_) = mode {
            rope.pairing = Pairing::Halves;
            rope.position_scale = Some(PositionScale { strength: 0.1, period: WINDOW });
        }
        let attended = match mode {
            CacheMode::Basis => self.attend_to_basis(&rope, keys, values),
            CacheMode::Tiered => self.attend_to_cache(&rope, [keys, values], CacheEncoding::F16, mode),
            CacheMode::All(encoding) | CacheMode::Window(encoding) | CacheMode::Endless(encoding) => {
                self.attend_to_cache(&rope, [keys, values], encoding, mode)
            }
        };
        self.add_projection(x, attended)
    }

    /// `rope` is the RoPE of the queries, and `entry` has the keys and the values.
    fn attend_to_cache(
        &mut self,
        rope: &Rope,
        entry: [Value; 2],
        encoding: CacheEncoding,
        mode: CacheMode,
    ) -> Value {
        let uses_hadamard = encoding.is_quantized() || mode == CacheMode::Tiered;
        let size = 1 << rope.head_size.trailing_zeros();
        let hadamard =
            |model: &mut Self, x| if uses_hadamard { model.push(Op::Hadamard { x, size }) } else { x };
        let rotate = |model: &mut Self, rope| {
            let rotated = model.push(Op::Rope(rope));
            hadamard(model, rotated)
        };
        let window = (!matches!(mode, CacheMode::All(_))).then_some(WINDOW);
        let cache = self.cache(window.map(|window| window + 1), rope.head_size, encoding);
        let keys = rotate(self, Rope { x: entry[0], ..rope.clone() });
        let values = hadamard(self, entry[1]);
        self.push(Op::CacheWrite { keys, values, cache });

        let mut attention = Attention::new(rotate(self, rope.clone()), cache, 0.1).with_window(window);
        if let CacheMode::Endless(_) = mode {
            let queries = rotate(self, Rope { last_position: Some(WINDOW + 3), ..rope.clone() });
            attention.policy.sinks = Some(Sinks { count: 4, queries });
        } else if mode == CacheMode::Tiered {
            let to = self.cache(None, rope.head_size, CacheEncoding::Q4_0);
            self.push(Op::CacheAge { from: cache, to, lag: WINDOW });
            attention.policy.sinks = Some(Sinks { count: 4, queries: attention.queries });
            attention.policy.older = Some(to);
        }
        let attended = self.push(Op::Attention(attention));
        hadamard(self, attended)
    }

    fn attend_to_basis(&mut self, rope: &Rope, keys: Value, values: Value) -> Value {
        let rows = 64;
        let [state, table] =
            [rows + 1, rows * KV_HEADS * rope.head_size].map(|size| self.program.add_state(size).unwrap());
        let basis = Basis { cache: self.cache(None, rope.head_size, CacheEncoding::Basis), table };
        let index = self.push(Op::Basis(BasisOp::Index { state, rows }));
        self.push(Op::Basis(BasisOp::Write { keys, values, index, basis }));
        let queries = self.push(Op::Rope(rope.clone()));
        let rotation = Some(rope.rotation());
        self.push(Op::Basis(BasisOp::Attention(BasisAttention {
            queries,
            basis,
            scale: 0.1,
            window: None,
            rotation,
        })))
    }
}

/// Lowers a step through one layer for each of `layers`, a head size and a cache mode.
fn lowering(
    device: &Capabilities,
    layers: &[(u32, CacheMode)],
) -> impl FnMut([u32; 3]) -> Arc<Lowered> + use<> {
    let mut model = Model::new(Format::Q8_0);
    let mut x = model.embed(2048);
    for &(head_size, mode) in layers {
        x = model.attend(x, head_size, mode);
        x = model.feed_forward(x, 6144);
    }
    model.finish(x, device)
}

/// Lowers decoding, verifying and prefill steps through a layer of each kind.
pub fn every_variant(device: &Capabilities) -> Vec<Arc<Lowered>> {
    let layers = [
        (64, CacheMode::All(CacheEncoding::F32)),
        (128, CacheMode::Window(CacheEncoding::F16)),
        (512, CacheMode::All(CacheEncoding::F16)),
        (512, CacheMode::All(CacheEncoding::Q8_0)),
        (72, CacheMode::All(CacheEncoding::Q4_0)),
        (64, CacheMode::Endless(CacheEncoding::Q8_0)),
        (256, CacheMode::Tiered),
        (128, CacheMode::Basis),
    ];
    let steps = [[1, 1, 256], [1, 1, 16_384], [8, 8, 256], [2, 1, 256], [8, 1, 16_384], [512, 1, 8192]];
    steps.map(lowering(device, &layers)).into()
}

/// The dispatches that one more layer adds to a step.
fn cost(mode: CacheMode, step: [u32; 3]) -> usize {
    let count = |layers| lowering(&NVIDIA, &vec![(128, mode); layers])(step).dispatches.len();
    count(3) - count(2)
}

#[test]
fn a_chunk_of_prefill_gets_flash_attention_beside_many_decoding_sequences() {
    let mut model = Model::new(Format::Q8_0);
    let x = model.embed(1024);
    let x = model.attend(x, 128, CacheMode::All(CacheEncoding::F16));
    let steps = [[64, 64, 4096], [128, 64, 4096], [512, 64, 4096]].map(model.finish(x, &NVIDIA));
    let is_flash = |step: Arc<Lowered>| {
        step.dispatches.iter().any(|dispatch| dispatch.shader.file() == "attention_coop")
    };
    assert_eq!(steps.map(is_flash), [false, false, true]);
}

#[test]
fn without_cooperative_matrices_prompts_get_tiles_unless_most_tiles_would_hold_one_token() {
    let mut model = Model::new(Format::Q8_0);
    let x = model.embed(1024);
    let x = model.attend(x, 128, CacheMode::All(CacheEncoding::F16));
    let steps = [[8, 1, 4096], [32, 1, 4096], [512, 16, 4096], [256, 128, 4096]];
    let is_tiled = |step: Arc<Lowered>| {
        step.dispatches.iter().any(|dispatch| dispatch.shader.file() == "attention_tiled")
    };
    assert_eq!(steps.map(model.finish(x, &super::BROWSER)).map(is_tiled), [false, true, true, false]);
}

#[test]
fn a_decoded_layer_is_five_dispatches_and_six_when_deep() {
    assert_eq!([256, 16_384].map(|depth| cost(CacheMode::All(CacheEncoding::F16), [1, 1, depth])), [5, 6]);
}

#[test]
fn a_quantized_cache_adds_one_dispatch() {
    for encoding in [CacheEncoding::Q8_0, CacheEncoding::Q4_0] {
        assert_eq!([256, 16_384].map(|depth| cost(CacheMode::All(encoding), [1, 1, depth])), [6, 7]);
    }
}

#[test]
fn up_to_eight_tokens_of_one_sequence_cost_no_more_dispatches_than_as_many_sequences() {
    for (rows, depth) in [(2, 256), (8, 256), (8, 16_384), (16, 256)] {
        let batch = cost(CacheMode::All(CacheEncoding::F16), [rows, rows, depth]);
        let [plain, quantized] = [CacheEncoding::F16, CacheEncoding::Q8_0]
            .map(|cache| cost(CacheMode::All(cache), [rows, 1, depth]));
        assert_eq!(
            [plain, quantized],
            [batch + usize::from(rows > 8), batch + 1],
            "{rows} tokens at {depth}"
        );
    }
}

#[test]
fn a_layer_that_verifies_seven_drafts_quantizes_only_its_two_long_inputs() {
    assert_eq!(cost(CacheMode::All(CacheEncoding::F16), [8, 1, 256]), 7);
}

#[test]
fn an_endless_layer_is_seven_dispatches_and_a_tiered_one_nine() {
    let modes =
        [CacheMode::Endless(CacheEncoding::F16), CacheMode::Endless(CacheEncoding::Q4_0), CacheMode::Tiered];
    assert_eq!(modes.map(|mode| cost(mode, [1, 1, 16_384])), [7, 7, 9]);
}

#[test]
fn endless_work_and_memory_do_not_grow_with_the_position() {
    let mut lower = lowering(&NVIDIA, &[(128, CacheMode::Endless(CacheEncoding::Q8_0))]);
    for rows in [1, 8, 512] {
        let [early, late] = [2 * WINDOW, 1 << 21].map(|depth| {
            let lowered = lower([rows, 1, depth]);
            let work: Vec<_> = lowered.dispatches.iter().map(|own| (own.shader.clone(), own.grid)).collect();
            (work, lowered.needs.iter().map(|&(_, bytes)| bytes).sum::<u64>())
        });
        assert_eq!(early, late);
    }
}
