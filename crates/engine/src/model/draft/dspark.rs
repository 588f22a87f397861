//! DSpark (arXiv 2607.05147): a few Qwen3 layers that read the target's residual stream, and propose a
//! block of tokens in one pass.

use weftline_kernels::{BufferId, MAX_SIZE, Op, Pairing, PlanId, Program, Value, WeightId};

use crate::model::blocks::attention::Attention;
use crate::model::blocks::cache::Cache;
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::Rope;
use crate::model::builder::{Builder, Ends, Part};
use crate::model::weights::Weights;
use crate::model::{BuildOptions, CacheType, Checkpoint, ModelError, Result};

pub const ARCHITECTURE: &str = "dflash";

/// Parts of the names of tensors that mark other kinds of draft with the same architecture.
const OTHER_KINDS: [&str; 4] = ["selector_hidden", "joint_proj", "attn_sinks", "d2t"];
const MAX_BLOCK: u32 = 64;

/// The plans of a round, in the order in which they run. The target's own plan fills the draft's cache.
#[derive(Clone, Copy, Debug)]
pub struct DSpark {
    /// From the anchor and masks, it stores a row of logits for each draft.
    pub block: PlanId,
    /// From the token before a draft and that draft's row, it draws the draft.
    pub markov: PlanId,
    /// From the same two, it gives as its hidden state the logit of the draft's being accepted.
    pub confidence: Option<PlanId>,
    pub size: u32,
    pub mask: u32,
}

pub fn plan(
    checkpoint: &Checkpoint,
    target: &Ends,
    options: BuildOptions,
    program: &mut Program,
) -> Result<(DSpark, Weights)> {
    let mut net = Builder::new(checkpoint, ARCHITECTURE, options, program, target.plan)?;
    refuse_other_kinds(&net, checkpoint)?;
    net.vocabulary = net.program[target.head].rows;
    let mask = checkpoint.metadata().require("tokenizer.ggml.mask_token_id")?;
    let taps = fit(&net, target, mask)?;
    let size = net.within("block_size", None, 1..=MAX_BLOCK)?;

    let rope = Rope::new(&mut net, Pairing::Halves)?;
    let layers = context(&mut net, &taps, rope)?;

    let (rank, _) = net.shape("markov_w1.weight")?;
    let logits = net.program.add_buffer(net.vocabulary, size)?;
    let has_confidence = net.has("conf_proj.weight");
    let features = has_confidence.then(|| net.program.add_buffer(net.hidden + rank, size)).transpose()?;
    let block = block(&mut net, target, &layers, logits, features)?;
    let table = net.matrix(&Part::whole("markov_w1", net.vocabulary.into()), rank)?;
    let markov = markov(&mut net, table, logits)?;
    let confidence = features.map(|features| confidence(&mut net, table, features)).transpose()?;
    net.skip("token_embd.");
    Ok((DSpark { block, markov, confidence, size, mask }, net.finish()?))
}

fn refuse_other_kinds(net: &Builder, checkpoint: &Checkpoint) -> Result<()> {
    let has = |kind: &&&str| checkpoint.tensors().iter().any(|tensor| tensor.name.contains(**kind));
    let feature = if let Some(kind) = OTHER_KINDS.iter().find(has) {
        format!("the tensor `{kind}` of another kind of draft than DSpark")
    } else if !net.has("markov_w1.weight") {
        "no Markov head (`markov_w1.weight`), so another kind of draft than DSpark".into()
    } else if net.setting("attention.sliding_window")?.is_some() {
        "a sliding window (`dflash.attention.sliding_window`)".into()
    } else {
        return net.refuse_if_false("sample_from_anchor");
    };
    Err(ModelError::Unsupported(feature))
}

/// The target's values that the draft reads, if it was made for such a target.
fn fit(net: &Builder, target: &Ends, mask: u32) -> Result<Vec<Value>> {
    let hidden = net.program[target.embedding].columns;
    let vocabulary = net.vocabulary;
    let tokens = net.shape("markov_w1.weight")?.1;
    let layers = target.residuals.len() - 1;
    let taps: Vec<u32> = net.get("target_layers")?.unwrap_or_default();
    let fault = if net.hidden != hidden {
        format!("its `embedding_length` is {}, and the model's {hidden}", net.hidden)
    } else if tokens != vocabulary {
        format!("its vocabulary has {tokens} tokens, and the model's {vocabulary}")
    } else if mask >= vocabulary {
        format!("its `mask_token_id` is {mask}, and the model has {vocabulary} tokens")
    } else if !(1..=layers + 1).contains(&taps.len()) || taps.iter().any(|&tap| tap as usize > layers) {
        format!(
            "its `target_layers` are {:?}, and the model has {layers} layers",
            &taps[..taps.len().min(16)]
        )
    } else {
        return Ok(taps.iter().map(|&tap| target.residuals[tap as usize]).collect());
    };
    Err(ModelError::Draft(fault))
}

/// Adds to the target's plan: each token leaves its keys and values in every layer of the draft.
fn context(net: &mut Builder, taps: &[Value], rope: Rope) -> Result<Vec<(Attention, Cache)>> {
    let buffer = net.program.add_buffer(net.hidden.saturating_mul(taps.len() as u32), MAX_SIZE)?;
    for (index, &x) in (0..).zip(taps) {
        net.push(Op::Store { x, buffer, column: index * net.hidden })?;
    }
    let x = net.push(Op::Load { buffer })?;
    let x = net.linear(x, "fc", net.hidden)?;
    let x = net.norm(x, "enc.output_norm")?;

    let cache_type = if net.options.cache == CacheType::F32 { CacheType::F32 } else { CacheType::F16 };
    let mut layers = Vec::new();
    let mut entries = Vec::new();
    // The products come first, because none waits for another.
    net.layers(x, |net, _, x| {
        let attention = Attention { qk_norm: true, causal: false, cache_type, ..Attention::new(net, rope)? };
        layers.push((attention, attention.cache(net)?));
        entries.push(attention.project_entry(net, x)?);
        Ok(x)
    })?;
    net.layers(x, |net, layer, x| {
        let (attention, cache) = layers[layer as usize];
        attention.write(net, entries[layer as usize], cache).map(|()| x)
    })?;
    Ok(layers)
}

/// The block's own keys and values go where the target will write those of the real tokens.
fn block(
    net: &mut Builder,
    target: &Ends,
    layers: &[(Attention, Cache)],
    logits: BufferId,
    features: Option<BufferId>,
) -> Result<PlanId> {
    net.plan = net.program.add_plan();
    let x = net.push(Op::Embed { table: target.embedding })?;
    let x = net.layers(x, |net, layer, x| {
        let (attention, cache) = layers[layer as usize];
        let x = net.residual(x, "attn_norm", |net, x| attention.write_and_read(net, x, cache))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    let hidden = net.norm(x, "output_norm")?;
    if let Some(buffer) = features {
        net.push(Op::Store { x: hidden, buffer, column: 0 })?;
    }
    let head = Part::whole("output", net.vocabulary.into());
    let weight = if net.has("output.weight") { net.matrix(&head, net.hidden)? } else { target.head };
    let x = net.push(Op::MatMul { x: hidden, weight, bias: None })?;
    net.push(Op::Store { x, buffer: logits, column: 0 })?;
    Ok(net.plan)
}

fn markov(net: &mut Builder, table: WeightId, logits: BufferId) -> Result<PlanId> {
    net.plan = net.program.add_plan();
    let previous = net.push(Op::Embed { table })?;
    let logits = net.push(Op::Load { buffer: logits })?;
    let bias = net.linear(previous, "markov_w2", net.vocabulary)?;
    let logits = net.add(logits, bias)?;
    let logits = net.push(Op::Select { x: logits })?;
    net.program.set_logits(net.plan, logits)?;
    net.push(Op::Sample { logits })?;
    Ok(net.plan)
}

fn confidence(net: &mut Builder, table: WeightId, features: BufferId) -> Result<PlanId> {
    net.plan = net.program.add_plan();
    let previous = net.push(Op::Embed { table })?;
    net.push(Op::Store { x: previous, buffer: features, column: net.hidden })?;
    let x = net.push(Op::Load { buffer: features })?;
    let x = net.push(Op::Select { x })?;
    let logit = net.linear(x, "conf_proj", 1)?;
    net.program.set_hidden(net.plan, logit)?;
    Ok(net.plan)
}
