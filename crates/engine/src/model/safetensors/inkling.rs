//! Translates the keys and tensors of Inkling 2, which has names and layouts of its own throughout.

use serde_json::{Map, Value as Json};
use weftline_gguf::Value;
use weftline_kernels::{MAX_EXPERTS, MAX_HEAD_SIZE, MAX_SIZE};

use super::config::ModelConfig;
use super::metadata::{MetadataEntries, float};
use super::stored::MatrixView;
use super::tensors::{GgufTensor, TensorTransform};
use crate::model::blocks::moe::SIGMOID_GATING;
use crate::model::{ModelError, Result};

/// The other names of some keys, each with the usual name.
const KEY_ALIASES: &[(&str, &str)] = &[
    ("sliding_window", "sliding_window_size"),
    ("num_local_experts", "n_routed_experts"),
    ("sconv_kernel_size", "conv_kernel_size"),
    ("model_max_length", "max_position_embeddings"),
    ("routed_scaling_factor", "route_scale"),
];

/// The keys of `loop_config`, each with its name at the top level.
const LOOP_KEYS: &[(&str, &str)] = &[
    ("core_start", "loop_layer_index_start"),
    ("core_end", "loop_layer_index_end"),
    ("num_passes", "loop_num_passes"),
    ("gate_rank", "loop_gate_rank"),
    ("is_varloop", "is_varloop"),
];

/// The names of the tensors outside the layers, in a checkpoint and in GGUF.
const GLOBAL_NAMES: &[(&str, &str)] = &[
    ("embed.weight", "token_embd.weight"),
    ("embed_norm.weight", "token_embd_norm.weight"),
    ("attn_res.output_query", "output_res_query.weight"),
    ("norm.weight", "output_norm.weight"),
    ("unembed.weight", "output.weight"),
    // A PEFT adapter has the names of the modules in `transformers`.
    ("embed_tokens.weight", "token_embd.weight"),
    ("lm_head.weight", "output.weight"),
];

/// The names of a layer's tensors, in a checkpoint and in GGUF.
const LAYER_NAMES: &[(&str, &str)] = &[
    ("attn_norm.weight", "attn_norm.weight"),
    ("q_input_norm.weight", "attn_q_inp_norm.weight"),
    ("k_input_norm.weight", "attn_k_inp_norm.weight"),
    ("v_input_norm.weight", "attn_v_inp_norm.weight"),
    ("attn.wq_du.weight", "attn_q.weight"),
    ("attn.wk_dv.weight", "attn_k.weight"),
    ("attn.wv_dv.weight", "attn_v.weight"),
    ("attn.wr_du.weight", "attn_rel.weight"),
    ("attn.wo_ud.weight", "attn_output.weight"),
    ("attn.gate_attn.weight", "attn_gate.weight"),
    ("attn.attn_sink_proj.weight", "attn_sink_proj.weight"),
    ("attn.q_l2_clip.scale", "attn_q_clip.weight"),
    ("attn.rel_l2_clip.scale", "attn_rel_clip.weight"),
    ("attn.rel_logits_proj.proj", "attn_rel_bias.weight"),
    ("attn.k_sconv.weight", "attn_k_conv.weight"),
    ("attn.v_sconv.weight", "attn_v_conv.weight"),
    ("attn.k_sconv.static_w", "attn_k_conv.weight"),
    ("attn.v_sconv.static_w", "attn_v_conv.weight"),
    ("attn.k_sconv.weight_proj", "attn_k_conv_proj.weight"),
    ("attn.v_sconv.weight_proj", "attn_v_conv_proj.weight"),
    ("attn_sconv.weight", "attn_post_conv.weight"),
    ("mlp_norm.weight", "ffn_norm.weight"),
    ("mlp.gate.weight", "ffn_gate_inp.weight"),
    ("mlp.gate.bias", "exp_probs_b.bias"),
    ("mlp.experts.w13_weight", "ffn_gate_up_exps.weight"),
    ("mlp.experts.w2_weight", "ffn_down_exps.weight"),
    ("mlp_sconv.weight", "ffn_post_conv.weight"),
    // A PEFT adapter has the names of the modules in `transformers`.
    ("self_attn.q_proj.linear.weight", "attn_q.weight"),
    ("self_attn.k_proj.linear.weight", "attn_k.weight"),
    ("self_attn.v_proj.linear.weight", "attn_v.weight"),
    ("self_attn.o_proj.linear.weight", "attn_output.weight"),
    ("self_attn.o_proj.gate_proj.weight", "attn_gate.weight"),
    ("self_attn.relative_position_bias.linear.weight", "attn_rel.weight"),
    ("self_attn.sink_proj.weight", "attn_sink_proj.weight"),
    ("self_attn.k_proj.sconv.weight_proj.weight", "attn_k_conv_proj.weight"),
    ("self_attn.v_proj.sconv.weight_proj.weight", "attn_v_conv_proj.weight"),
];

/// A matrix whose name in GGUF contains one of these is F32 there, as every vector is.
const F32_MATRICES: &[&str] = &["_conv.", "_clip.", "_res_query.", "_rel_bias.", ".loop_"];

pub fn is_family(architecture: &str) -> bool {
    architecture.starts_with("inkling2")
}

/// Gives the keys of a configuration their usual names, and moves those of `loop_config` to the top level.
pub fn rename_keys(config: &mut Map<String, Json>) {
    for &(alias, usual) in KEY_ALIASES {
        if let Some(value) = config.remove(alias) {
            config.entry(usual).or_insert(value);
        }
    }
    for &(inner, outer) in LOOP_KEYS {
        if let Some(value) = config.get("loop_config").and_then(|keys| keys.get(inner)).cloned() {
            config.insert(outer.into(), value);
        }
    }
}

impl ModelConfig {
    pub fn inkling(&self) -> Result<MetadataEntries> {
        self.refuse_inkling_variants()?;
        let is_sliding = match self.list::<u32>("local_layer_ids")? {
            Some(sliding) if self.json["layer_types"].is_null() => {
                (0..self.num_layers()?).map(|layer| sliding.contains(&layer)).collect()
            }
            _ => self.other_layers(6)?,
        };
        let by_layer = |key: &str| -> Result<Value> {
            let full = self.size(key)?;
            let sliding = self.integer(&format!("swa_{key}"), Some(full), MAX_SIZE)?;
            let counts = is_sliding.iter().map(|&is_sliding| if is_sliding { sliding } else { full });
            Ok(counts.collect::<Vec<_>>().into())
        };
        let size = |key| self.size(key).map(Value::from);
        let number = |key| self.number(key, None).map(float);
        let sliding_head_dim = self.integer("swa_head_dim", Some(self.head_dim()?), MAX_HEAD_SIZE)?;
        let has_loop = self.architecture == "inkling2_loop";
        let log_scale_floor =
            self.integer("log_scaling_n_floor", Some(if has_loop { 8192 } else { 128_000 }), MAX_SIZE)?;
        let log_scale_alpha =
            if self.json["log_scaling_alpha"] == 0.0 { float(0.0) } else { number("log_scaling_alpha")? };
        let mut keys: MetadataEntries = vec![
            ("vocab_size", size("vocab_size")?),
            ("vocab_size_unpadded", size("unpadded_vocab_size")?),
            ("rope.dimension_count", 0_u32.into()),
            ("attention.head_count", by_layer("num_attention_heads")?),
            ("attention.head_count_kv", by_layer("num_key_value_heads")?),
            ("attention.key_length_swa", sliding_head_dim.into()),
            ("attention.value_length_swa", sliding_head_dim.into()),
            ("attention.sliding_window", size("sliding_window_size")?),
            ("attention.sliding_window_pattern", is_sliding.into()),
            ("attention.relative_length", size("d_rel")?),
            ("attention.relative_extent", size("rel_extent")?),
            ("attention.relative_clip", number("rel_l2_clip_threshold")?),
            ("attention.qk_clip", number("qk_l2_clip_threshold")?),
            ("attention.log_scale_floor", log_scale_floor.into()),
            ("attention.log_scale_alpha", log_scale_alpha),
            ("attn_res.block_size", size("n_layers_per_attn_res_block")?),
            ("shortconv.l_cache", size("conv_kernel_size")?),
            ("expert_count", size("n_routed_experts")?),
            ("expert_used_count", size("num_experts_per_tok")?),
            ("expert_gating_func", SIGMOID_GATING.into()),
            ("expert_weights_scale", number("route_scale")?),
            ("activation.situ_beta", number("mlp_gate_softcap")?),
            ("activation.situ_linear_beta", number("mlp_up_softcap")?),
            self.soft_cap("final_logit_softcapping")?,
        ];
        if has_loop {
            keys.extend([
                ("loop.start", size("loop_layer_index_start")?),
                ("loop.end", size("loop_layer_index_end")?),
                ("loop.count", size("loop_num_passes")?),
                ("loop.gate_rank", size("loop_gate_rank")?),
                ("loop.varying", (self.json["is_varloop"] == true).into()),
            ]);
        }
        Ok(keys)
    }

    /// Refuses the options of Inkling's own code that neither `transformers` nor GGUF has.
    fn refuse_inkling_variants(&self) -> Result<()> {
        let usual: [(&str, Json); 4] = [
            ("scoring_func", "sigmoid".into()),
            ("n_shared_experts", 0.into()),
            ("use_value_norm_no_gamma", true.into()),
            ("attn_res_normalize_values", true.into()),
        ];
        if let Some((key, _)) =
            usual.iter().find(|(key, value)| !self.json[key].is_null() && self.json[key] != *value)
        {
            return Err(self.unsupported(key));
        }
        let mut loop_keys = self.json["loop_config"].as_object().into_iter().flat_map(Map::keys);
        if loop_keys.any(|key| LOOP_KEYS.iter().all(|(known, _)| known != key)) {
            return Err(self.unsupported("loop_config"));
        }
        Ok(())
    }
}

/// Translates the tensor `stored`, whose name ends in `path` and whose shape is `dims`, fastest axis first. An unknown
/// tensor keeps its name.
pub fn translate(stored: &str, path: &str, dims: Vec<u64>, config: &ModelConfig) -> Result<Vec<GgufTensor>> {
    let path = path.strip_prefix("llm.").unwrap_or(path);
    if path.ends_with("_weight_scale") {
        return Err(ModelError::Unsupported(format!("quantized experts in a checkpoint (`{stored:.80}`)")));
    }
    if path.starts_with("mtp.") {
        return Ok(Vec::new());
    }
    match (path, &dims[..]) {
        ("middle_cycle_cross_pass_queries", &[width, rows]) => {
            return message_queries([0, 3], width, rows, config);
        }
        ("middle_cycle_cross_pass_kv_queries", &[width, rows]) => {
            return message_queries([1, 2], width, rows, config);
        }
        _ => {}
    }
    let Some(name) = gguf_name(path) else { return Ok(vec![GgufTensor::whole(stored.into(), dims)]) };
    let is_static_kernel = path.ends_with(".static_w");
    let mut tensor = match dims[..] {
        [taps, 1, channels] if name.contains("_conv.") => GgufTensor::whole(name, vec![taps, channels]),
        [columns, rows] if is_static_kernel || path.ends_with(".proj") => {
            let transposed = MatrixView { start: 0, rows: columns, row_stride: 1, column_stride: columns };
            GgufTensor { views: vec![transposed], ..GgufTensor::whole(name, vec![rows, columns]) }
        }
        [columns, rows, experts]
            if path.ends_with(".w13_weight") && rows.is_multiple_of(2) && experts <= MAX_EXPERTS.into() =>
        {
            // An expert's gate rows and up rows alternate. GGUF has its gate rows first.
            let half = |index: u64| MatrixView {
                start: (index / 2 * rows + index % 2) * columns,
                rows: rows / 2,
                row_stride: 2 * columns,
                column_stride: 1,
            };
            GgufTensor { views: (0..2 * experts).map(half).collect(), ..GgufTensor::whole(name, dims) }
        }
        _ => GgufTensor::whole(name, dims),
    };
    tensor.transform.to_f32 =
        tensor.dims.len() == 1 || F32_MATRICES.iter().any(|part| tensor.name.contains(part));
    // Such a kernel begins with the token's own tap, with which GGUF's ends.
    tensor.transform.reverses_rows = is_static_kernel;
    Ok(vec![tensor])
}

fn gguf_name(path: &str) -> Option<String> {
    let look_up = |names: &[(&str, &'static str)], path: &str| {
        names.iter().find(|(known, _)| *known == path).map(|&(_, name)| name)
    };
    // The first layer has no query for its attention, so these are counted from the second.
    if let Some(index) = path.strip_prefix("attn_res.attn_queries.") {
        return Some(format!("blk.{}.attn_res_query.weight", index.parse::<u32>().ok()?.checked_add(1)?));
    }
    if let Some(layer) = path.strip_prefix("attn_res.mlp_queries.") {
        return Some(format!("blk.{layer}.ffn_res_query.weight"));
    }
    let Some((layer, path)) = path.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) else {
        return look_up(GLOBAL_NAMES, path).map(String::from);
    };
    if let Some((input, matrix)) = path.strip_prefix("controllers.").and_then(|rest| rest.split_once('.')) {
        let input = look_up(&[("attn", "q"), ("k", "k"), ("v", "v"), ("mlp", "ffn")], input)?;
        return Some(format!("blk.{layer}.loop_{input}_ctrl_{}.weight", matrix.strip_suffix("_weight")?));
    }
    // These are the same matrices in a PEFT adapter.
    if let Some((input, matrix)) = path.split_once("_message_gate.") {
        let input = look_up(&[("q", "q"), ("k", "k"), ("v", "v"), ("mlp", "ffn")], input)?;
        let matrices = [("down_proj", "down"), ("message_gate_proj", "gain"), ("forget_gate_proj", "forget")];
        let matrix = look_up(&matrices, matrix.strip_suffix(".weight")?)?;
        return Some(format!("blk.{layer}.loop_{input}_ctrl_{matrix}.weight"));
    }
    Some(format!("blk.{layer}.{}", look_up(LAYER_NAMES, path)?))
}

/// Splits a matrix that has two queries for each looped layer. They are stacked again, as the rows `places` of their
/// layer's `loop_msg_query`.
fn message_queries(places: [u32; 2], width: u64, rows: u64, config: &ModelConfig) -> Result<Vec<GgufTensor>> {
    const END: &str = "loop_layer_index_end";
    let start = u64::from(config.size("loop_layer_index_start")?);
    if 2 * start + rows != 2 * u64::from(config.integer(END, None, config.num_layers()?)?) {
        return Err(config.bad_value(END, "the end of the layers that have cross-pass queries"));
    }
    let query = |row: u64| GgufTensor {
        name: format!("blk.{}.loop_msg_query.weight", start + row / 2),
        dims: vec![width],
        views: vec![MatrixView { start: row * width, ..MatrixView::whole(&[width]) }],
        transform: TensorTransform::widened(),
        expert: Some(places[row as usize % 2]),
    };
    Ok((0..rows).map(query).collect())
}
