//! Translates a tensor of `transformers` to its GGUF counterpart, which may differ in its name, in the permutation
//! of its rows or columns, and in its values.

use std::borrow::Cow;
use std::ops::Range;

use weftline_gguf::Format;

use super::config::{LinearHeads, ModelConfig};
use super::stored::MatrixView;
use super::{experts, inkling};
use crate::model::weight_loader::gather;
use crate::model::{ModelError, Result};

/// The names of the tensors outside the layers, in `transformers` and in GGUF.
const GLOBAL_NAMES: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    // EmbeddingGemma
    ("dense_2.linear", "dense_2"),
    ("dense_3.linear", "dense_3"),
    // LFM2
    ("embedding_norm", "token_embd_norm"),
    // Nemotron-H
    ("embeddings", "token_embd"),
    ("norm_f", "output_norm"),
    // Gemma 4
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("pre_projection", "nextn.pre_projection"),
    ("post_projection", "nextn.post_projection"),
];

/// What may come before the name of any tensor, several at once.
const MODEL_PREFIXES: &[&str] = &["model.", "language_model.", "text_model.", "backbone."];

/// The tensors of vision and audio towers, of their projectors, and the parts of multi-token prediction that no
/// draft uses.
const UNUSED_PREFIXES: &[&str] = &[
    "visual.",
    "vision_tower.",
    "vision_model.",
    "connector.",
    "audio_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "embed_audio.",
    "mtp.",
    "masked_embedding.",
];

/// What comes before the names of the experts' tensors in a layer.
const EXPERT_PREFIXES: &[&str] =
    &["mlp.experts.", "experts.", "feed_forward.experts.", "block_sparse_moe.experts.", "mixer.experts."];

/// The names of a layer's tensors, in `transformers` and in GGUF.
const LAYER_NAMES: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    // MoE
    ("mlp.gate", "ffn_gate_inp"),
    ("block_sparse_moe.gate", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    // Gemma
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    // GLM-4.7-Flash
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    // gpt-oss
    ("self_attn.sinks", "attn_sinks.weight"),
    ("mlp.router", "ffn_gate_inp"),
    // LFM2
    ("operator_norm", "attn_norm"),
    ("ffn_norm", "ffn_norm"),
    ("self_attn.out_proj", "attn_output"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("conv.conv", "shortconv.conv"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("feed_forward.w1", "ffn_gate"),
    ("feed_forward.w2", "ffn_down"),
    ("feed_forward.w3", "ffn_up"),
    ("feed_forward.gate", "ffn_gate_inp"),
    ("feed_forward.expert_bias", "exp_probs_b.bias"),
    // Nemotron-H
    ("norm", "attn_norm"),
    ("mixer.q_proj", "attn_q"),
    ("mixer.k_proj", "attn_k"),
    ("mixer.v_proj", "attn_v"),
    ("mixer.o_proj", "attn_output"),
    ("mixer.up_proj", "ffn_up"),
    ("mixer.down_proj", "ffn_down"),
    ("mixer.gate", "ffn_gate_inp"),
    ("mixer.gate.e_score_correction", "exp_probs_b"),
    ("mixer.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mixer.shared_experts.up_proj", "ffn_up_shexp"),
    ("mixer.shared_experts.down_proj", "ffn_down_shexp"),
    ("mixer.fc1_latent_proj", "ffn_latent_down"),
    ("mixer.fc2_latent_proj", "ffn_latent_up"),
    ("mixer.in_proj", "ssm_in"),
    ("mixer.conv1d", "ssm_conv1d"),
    ("mixer.A_log", "ssm_a"),
    ("mixer.D", "ssm_d"),
    ("mixer.dt_bias", "ssm_dt.bias"),
    ("mixer.norm", "ssm_norm"),
    ("mixer.out_proj", "ssm_out"),
    // Phi-3
    ("self_attn.qkv_proj", "attn_qkv"),
    ("mlp.gate_up_proj", "ffn_up"),
    // Gated DeltaNet
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    // Qwen's MTP head, after `as_last_layer`
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
];

/// A permutation of rows or columns. The first `skip` indices stay in place. The rest form grids of `outer`
/// by `inner` cells, with `cell` indices in each cell, and each grid is transposed.
#[derive(Clone, Copy)]
pub struct Permutation {
    skip: u64,
    outer: u64,
    inner: u64,
    cell: u64,
}

impl Permutation {
    /// The stored index of the row or column that GGUF has at `index`.
    pub fn source(&self, index: u64) -> u64 {
        let Some(index) = index.checked_sub(self.skip) else { return index };
        let place = index / self.cell;
        let cells = self.outer * self.inner;
        let grid = place / cells;
        let place = place % cells;
        let stored = grid * cells + place % self.outer * self.inner + place / self.outer;
        self.skip + stored * self.cell + index % self.cell
    }

    /// Whether an axis of this `length` is a whole number of grids after the skipped indices.
    fn fits(&self, length: u64) -> bool {
        length
            .checked_sub(self.skip)
            .is_some_and(|rest| rest.is_multiple_of(self.outer * self.inner * self.cell))
    }
}

/// A stored tensor as GGUF would have it.
pub struct GgufTensor {
    pub name: String,
    /// The shape, fastest axis first.
    pub dims: Vec<u64>,
    /// The matrices in the stored tensor whose rows this tensor has, one after another.
    pub views: Vec<MatrixView>,
    pub transform: TensorTransform,
    /// If the stored tensor has the matrix of only one expert, that expert's index. `dims` is then the matrix's shape.
    pub expert: Option<u32>,
}

impl GgufTensor {
    /// A whole stored tensor, with its values as they are.
    pub fn whole(name: String, dims: Vec<u64>) -> Self {
        let views = vec![MatrixView::whole(&dims)];
        Self { name, dims, views, transform: TensorTransform::default(), expert: None }
    }
}

/// The steps that turn the stored rows of a tensor into GGUF's rows.
#[derive(Default)]
pub struct TensorTransform {
    pub rows: Option<Permutation>,
    pub columns: Option<Permutation>,
    /// Whether the values become F32, as GGUF's vectors and convolutions are.
    pub to_f32: bool,
    /// Whether each row of a tensor that becomes F32 is reversed.
    pub reverses_rows: bool,
    /// A function that is applied to each value of a tensor that becomes F32.
    map: Option<fn(f32) -> f32>,
}

impl TensorTransform {
    /// Changes only the format, to F32.
    pub fn widened() -> Self {
        Self { to_f32: true, ..Self::default() }
    }

    /// For the weight of a norm that is stored as its difference from 1.
    pub fn offset_norm() -> Self {
        Self { map: Some(|offset| 1.0 + offset), ..Self::widened() }
    }

    /// The range of stored rows that contains GGUF's `rows`.
    pub fn stored_rows(&self, rows: Range<u64>) -> Range<u64> {
        let Some(permutation) = self.rows else { return rows };
        let sources = rows.map(|row| permutation.source(row));
        sources.clone().min().unwrap_or(0)..sources.max().map_or(0, |last| last + 1)
    }

    /// Makes GGUF's `rows` from the bytes of their [`stored_rows`](Self::stored_rows).
    pub fn apply<'a>(
        &self,
        mut bytes: Cow<'a, [u8]>,
        format: Format,
        columns: u64,
        rows: Range<u64>,
    ) -> Result<Cow<'a, [u8]>> {
        if let Some(permutation) = self.rows {
            let first = self.stored_rows(rows.clone()).start;
            let row_bytes = format.bytes_for(columns) as usize;
            bytes = gather(&bytes, row_bytes, rows.clone().map(|row| permutation.source(row) - first)).into();
        }
        if let Some(permutation) = self.columns {
            let cells =
                (0..(rows.end - rows.start) * columns / permutation.cell).map(|cell| cell * permutation.cell);
            let sources =
                cells.map(|at| (at - at % columns + permutation.source(at % columns)) / permutation.cell);
            bytes = gather(&bytes, format.bytes_for(permutation.cell) as usize, sources).into();
        }
        if self.to_f32 {
            let mut values: Vec<f32> =
                format.decode(&bytes)?.into_iter().map(self.map.unwrap_or(|x| x)).collect();
            if self.reverses_rows {
                values.chunks_mut(columns as usize).for_each(<[f32]>::reverse);
            }
            bytes = Format::F32.encode(&values)?.into();
        }
        Ok(bytes)
    }
}

/// Names a tensor of the first block of Qwen's MTP head as a tensor of the layer `index`, as GGUF does. Any other name
/// stays as it is.
pub fn as_last_layer(stored: String, index: u32) -> String {
    let Some(rest) = stored.trim_start_matches("model.").strip_prefix("mtp.") else { return stored };
    match rest.strip_prefix("layers.0.") {
        Some(in_block) => format!("layers.{index}.{in_block}"),
        None if rest.starts_with("layers.") => stored,
        None => format!("layers.{index}.mtp.{rest}"),
    }
}

/// Translates a stored tensor to the tensors that it holds, which are none if a text model does not use it. An
/// unknown tensor keeps its name, under which planning will refuse it.
pub fn translate(stored: &str, shape: &[usize], config: &ModelConfig) -> Result<Vec<GgufTensor>> {
    let mut path = stored;
    while let Some(rest) = MODEL_PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix)) {
        path = rest;
    }
    if UNUSED_PREFIXES.iter().any(|prefix| path.starts_with(prefix)) || path.ends_with("rotary_emb.inv_freq")
    {
        return Ok(Vec::new());
    }
    let mut dims: Vec<u64> = shape.iter().rev().map(|&dim| dim as u64).collect();
    let wrong_shape = |found, expected: &str| ModelError::TensorShape {
        tensor: stored.into(),
        found,
        expected: expected.into(),
    };
    if dims.contains(&0) {
        return Err(wrong_shape(dims, "no empty axis"));
    }
    if inkling::is_family(config.architecture) {
        return inkling::translate(stored, path, dims, config);
    }
    if config.is_bert() {
        return Ok(Vec::from_iter(config.translate_bert(path, dims)?));
    }
    let (prefix, names, path) = match path.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, _)) if config.architecture == "deepseek2" && config.is_after_last_layer(layer) => {
            return Ok(Vec::new());
        }
        Some((layer, rest)) => (format!("blk.{layer}."), LAYER_NAMES, rest),
        None => (String::new(), GLOBAL_NAMES, path),
    };
    if path == "self_attn.kv_b_proj.weight" {
        return config.split_kv_b_proj(stored, &prefix, dims);
    }
    if let Some(rest) = EXPERT_PREFIXES.iter().find_map(|experts| path.strip_prefix(experts)) {
        let tensors = experts::translate(&prefix, rest, &dims, config)?;
        if !tensors.is_empty() {
            return Ok(tensors);
        }
    }
    let stem = path.strip_suffix(".weight").or(path.strip_suffix(".bias")).unwrap_or(path);
    let Some(&(_, mut name)) = names.iter().find(|(known, _)| *known == stem) else {
        return Ok(vec![GgufTensor::whole(stored.into(), dims)]);
    };

    let is_convolution = matches!(name, "ssm_conv1d" | "shortconv.conv");
    let mut transform =
        TensorTransform { to_f32: dims.len() == 1 || is_convolution, ..TensorTransform::default() };
    if is_convolution {
        dims.retain(|&dim| dim != 1);
    }
    // GGUF gives these vectors of Mamba-2 a row for each head, or for each group.
    if let (true, &[length]) = (config.is_nemotron_h(), &dims[..]) {
        let rows = match name {
            "ssm_a" | "ssm_d" => Some(length),
            "ssm_norm" => Some(config.mamba_groups()?.into()),
            _ => None,
        };
        if let Some(rows) = rows.filter(|&rows| length.is_multiple_of(rows)) {
            dims = vec![length / rows, rows];
        }
    }
    let is_gemma = config.architecture.starts_with("gemma");
    if stem == "post_attention_layernorm"
        && (is_gemma || config.is_qwen_hybrid() || config.architecture == "gpt-oss")
    {
        name = "post_attention_norm";
    }
    // These families store a norm's weight as its difference from 1.
    let has_offset_norms = config.is_qwen_hybrid() || matches!(config.architecture, "gemma2" | "gemma3");
    if has_offset_norms && name.ends_with("norm") && name != "ssm_norm" {
        transform.map = Some(|offset| 1.0 + offset);
    } else if name == "ssm_a" {
        transform.map = Some(|log| -log.exp());
    }
    if let Some(permutation) = permutation(name, config)? {
        // The permutation applies to a layer's outputs, which are the rows of a matrix or the values of a
        // vector. The exception is `ssm_out`, which has the permuted heads as its inputs.
        let by_column = dims.len() == 1 || name == "ssm_out";
        if dims.is_empty() || !permutation.fits(if by_column { dims[0] } else { dims[1..].iter().product() })
        {
            return Err(wrong_shape(dims, "the heads that config.json describes"));
        }
        if by_column {
            transform.columns = Some(permutation);
        } else {
            transform.rows = Some(permutation);
        }
    }
    let suffix = &path[stem.len()..];
    Ok(vec![GgufTensor { transform, ..GgufTensor::whole(format!("{prefix}{name}{suffix}"), dims) }])
}

/// The permutation between the two layouts of the tensor that GGUF calls `name`, if they differ.
fn permutation(name: &str, config: &ModelConfig) -> Result<Option<Permutation>> {
    Ok(match (config.architecture, name) {
        // RoPE's pairs are the halves of a head in `transformers`, but adjacent in GGUF. Nemotron-H has no RoPE,
        // but llama.cpp's converter reorders its heads too, and a LoRA adapter must fit those files.
        (
            "granite" | "llama" | "mistral3" | "nemotron_h" | "nemotron_h_moe" | "smollm3",
            "attn_q" | "attn_k",
        ) => Some(Permutation { skip: 0, outer: 2, inner: config.head_dim()?.div_ceil(2).into(), cell: 1 }),
        // Value heads are grouped by their key head in `transformers`, but cycle through them in GGUF.
        ("qwen35" | "qwen35moe", _) => {
            let LinearHeads { num_k_heads, num_v_heads, head_dim } = config.linear_heads()?;
            let outer = num_k_heads.into();
            let inner = (num_v_heads / num_k_heads).into();
            let size = u64::from(head_dim);
            let (skip, cell) = match name {
                "attn_qkv" | "ssm_conv1d" => (2 * outer * size, size),
                "attn_gate" | "ssm_out" => (0, size),
                "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt.bias" => (0, 1),
                _ => return Ok(None),
            };
            (inner > 1).then_some(Permutation { skip, outer, inner, cell })
        }
        _ => None,
    })
}
