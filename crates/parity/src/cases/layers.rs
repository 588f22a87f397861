//! Small models in the shapes that real ones have.

use weftline_kernels::{
    Activation, Attention, CacheEncoding, DeltaNet, Format, Op, Pairing, Result, Rope, Value, WeightId,
};

use crate::model::{Model, TOKENS};
use crate::trial::{Outcome, Trial};

pub const PAIRINGS: [Pairing; 2] = [Pairing::Adjacent, Pairing::Halves];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A windowed and a global attention layer.
    Dense,
    /// A delta-net layer and an attention layer.
    Hybrid,
    /// Attention and a mixture of experts.
    Experts,
}

pub fn frequencies(model: &mut Model, pairs: u32) -> Result<WeightId> {
    let values: Vec<_> = (0..pairs).map(|pair| 1e4_f32.powf(-(pair as f32) / pairs as f32)).collect();
    model.floats(pairs, &values)
}

/// The choices that set one attention layer apart from another.
#[derive(Clone, Copy)]
pub struct Heads {
    pub size: u32,
    pub cached: u32,
    pub sharing: u32,
    pub pairs: u32,
    pub pairing: Pairing,
    pub normed: bool,
    pub window: Option<u32>,
    pub encoding: CacheEncoding,
}

impl Heads {
    /// Norm, rope, cache write and attention. It gives the result and the turned keys.
    pub fn attend(self, model: &mut Model, [queries, keys, values]: [Value; 3]) -> Result<(Value, Value)> {
        let Self { size: head_size, pairing, window, .. } = self;
        let frequencies = frequencies(model, self.pairs)?;
        let mut turn = |x| {
            let x = if self.normed { model.norm(x, head_size)? } else { x };
            model.push(Op::Rope(Rope::new(x, head_size, frequencies, pairing)))
        };
        let queries = turn(queries)?;
        let keys = turn(keys)?;
        let group = model.program.add_kv_cache_group(window)?;
        let cache = model.program.add_kv_cache(group, self.cached, head_size, self.encoding)?;
        model.push(Op::CacheWrite { keys, values, cache })?;
        let scale = (head_size as f32).sqrt().recip();
        Ok((model.push(Op::Attention(Attention::new(queries, cache, scale).with_window(window)))?, keys))
    }
}

/// A model's width, and the formats of most of its matrices and of the rest.
#[derive(Clone, Copy)]
struct Build {
    width: u32,
    main: Format,
    other: Format,
    heads: Heads,
}

impl Build {
    fn attention(self, model: &mut Model, x: Value, window: Option<u32>) -> Result<Value> {
        let Heads { size, cached, sharing, normed, .. } = self.heads;
        let queries = model.linear(x, self.main, size * cached * sharing, !normed)?;
        let keys = model.linear(x, self.main, size * cached, !normed)?;
        let values = model.linear(x, self.other, size * cached, !normed)?;
        let (mixed, _) = Heads { window, ..self.heads }.attend(model, [queries, keys, values])?;
        model.linear(mixed, self.main, self.width, false)
    }

    fn delta_net(self, model: &mut Model, x: Value) -> Result<Value> {
        let head_size = 32;
        let key_heads = 2;
        let heads = self.width / 32;
        let taps = 4;
        let channels = (2 * key_heads + heads) * head_size;
        let qkv = model.linear(x, self.main, channels, false)?;
        let gate = model.linear(x, self.main, self.width, false)?;
        let alpha = model.linear(x, Format::F32, heads, false)?;
        let beta = model.linear(x, self.other, heads, false)?;
        let weight = model.matrix(Format::F32, taps, channels)?;
        let state = model.program.add_state((taps - 1) * channels)?;
        let qkv = model.push(Op::Conv { x: qkv, weight, state, activation: Activation::Silu })?;
        let decay = model.vector(heads, -0.3, -0.01)?;
        let alpha_bias = model.vector(heads, -2.0, 1.0)?;
        let state = model.program.add_state(heads * head_size * head_size)?;
        let net = DeltaNet { qkv, alpha, beta, decay, alpha_bias, state, key_heads, head_size, eps: 1e-6 };
        let x = model.push(Op::DeltaNet(net))?;
        // A large epsilon, or the norm of a head that happens to be near zero would magnify any rounding.
        let weight = Some(model.vector(head_size, 0.5, 1.5)?);
        let x = model.push(Op::Norm { x, weight, size: head_size, eps: 1e-3 })?;
        let gated = model.push(Op::Gate { gate, x, activation: Activation::Silu })?;
        model.linear(gated, self.main, self.width, false)
    }

    fn feed_forward(self, model: &mut Model, x: Value) -> Result<Value> {
        let gate = model.linear(x, self.main, self.width, false)?;
        let up = model.linear(x, self.main, self.width, false)?;
        let gated = model.push(Op::Gate { gate, x: up, activation: Activation::Silu })?;
        model.linear(gated, self.other, self.width, false)
    }

    fn experts(self, model: &mut Model, x: Value) -> Result<Value> {
        let experts = 5;
        let count = 2;
        // The token decides the order, by margins that no rounding can cross; the input moves the shares.
        let order = model.input_rows(experts, |noise, _| {
            noise.shuffled(experts).iter().map(|&rank| rank as f32).collect()
        })?;
        let weight = model.table(Format::F32, self.width, experts, 0.05 / (self.width as f32).sqrt())?;
        let nudge = model.push(Op::MatMul { x, weight, bias: None })?;
        let logits = model.push(Op::Add { a: order, b: nudge })?;
        let route = model.push(Op::Route { logits, count })?;
        let product = |model: &mut Model, x, format| {
            let weight = model.matrix(format, self.width, experts * self.width)?;
            model.push(Op::ExpertMatMul { x, weight, route })
        };
        let gate = product(model, x, self.main)?;
        let up = product(model, x, self.main)?;
        let gated = model.push(Op::Gate { gate, x: up, activation: Activation::Gelu })?;
        let x = product(model, gated, self.other)?;
        model.push(Op::ExpertSum { x, route, scales: None })
    }

    /// `x + layer(norm(x))`.
    fn residual(
        self,
        model: &mut Model,
        x: Value,
        layer: impl Fn(&mut Model, Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = model.norm(x, self.width)?;
        let b = layer(model, normed)?;
        model.push(Op::Add { a: x, b })
    }

    fn model(self, mut model: Model, kind: Kind) -> Result<Model> {
        let m = &mut model;
        let mut x = m.input(self.width)?;
        x = match kind {
            Kind::Dense => self.residual(m, x, |m, x| self.attention(m, x, Some(37)))?,
            Kind::Hybrid => self.residual(m, x, |m, x| self.delta_net(m, x))?,
            Kind::Experts => self.residual(m, x, |m, x| self.experts(m, x))?,
        };
        x = self.residual(m, x, |m, x| self.attention(m, x, None))?;
        x = self.residual(m, x, |m, x| self.feed_forward(m, x))?;
        let x = m.push(Op::Select { x })?;
        let hidden = m.norm(x, self.width)?;
        m.program.set_hidden(m.plan, hidden)?;
        let logits = m.linear(hidden, self.other, TOKENS, false)?;
        m.sample(logits)?;
        Ok(model)
    }
}

/// A model in one of the usual mixes of formats.
pub fn varied(t: &mut Trial, kind: Kind, encoding: CacheEncoding) -> Outcome<Model> {
    let (width, main, other) = t.cycle(&[
        (192, Format::Q8_0, Format::Q8_0),
        (256, Format::Q4_K, Format::Q6_K),
        (64, Format::F16, Format::F16),
        (128, Format::Q4_0, Format::Q5_1),
        (64, Format::BF16, Format::F32),
    ]);
    let size = t.one_of(&[16, 32]);
    let pairing = t.one_of(&PAIRINGS);
    let normed = t.flip();
    let cached = 2;
    let sharing = width / size / 2;
    let heads = Heads { size, cached, sharing, pairs: size / 2, pairing, normed, window: None, encoding };
    Ok(Build { width, main, other, heads }.model(t.model(), kind)?)
}

/// A model with pages and state slots, for cases about neither kernels nor shapes. They all share its shaders.
pub fn hybrid(t: &mut Trial) -> Outcome<Model> {
    small(t, Kind::Hybrid)
}

pub fn small(t: &mut Trial, kind: Kind) -> Outcome<Model> {
    let pairing = Pairing::Halves;
    let encoding = CacheEncoding::F32;
    let heads =
        Heads { size: 16, cached: 2, sharing: 2, pairs: 8, pairing, normed: true, window: None, encoding };
    Ok(Build { width: 64, main: Format::Q8_0, other: Format::Q8_0, heads }.model(t.model(), kind)?)
}
