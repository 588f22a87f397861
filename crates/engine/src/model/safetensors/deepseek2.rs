//! Translates the configuration and the tensors of GLM-4.7-Flash, which has multi-head latent attention (MLA).

use weftline_kernels::{MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LATENT_SIZE};

use super::config::ModelConfig;
use super::metadata::MetadataEntries;
use super::stored::MatrixView;
use super::tensors::GgufTensor;
use crate::model::{ModelError, Result};

/// The sizes of a latent attention.
struct LatentHeads {
    heads: u32,
    rank: u32,
    rope_dim: u32,
    nope_dim: u32,
    value_dim: u32,
}

impl ModelConfig {
    fn latent_heads(&self) -> Result<LatentHeads> {
        Ok(LatentHeads {
            heads: self.integer("num_attention_heads", None, MAX_EXPERTS)?,
            rank: self.integer("kv_lora_rank", None, MAX_LATENT_SIZE)?,
            rope_dim: self.integer("qk_rope_head_dim", None, MAX_HEAD_SIZE)?,
            nope_dim: self.integer("qk_nope_head_dim", None, MAX_HEAD_SIZE)?,
            value_dim: self.integer("v_head_dim", None, MAX_HEAD_SIZE)?,
        })
    }

    pub fn deepseek2(&self) -> Result<MetadataEntries> {
        if self.json["rope_interleave"] == false {
            return Err(self.unsupported("rope_interleave"));
        }
        let LatentHeads { rank, rope_dim, nope_dim, value_dim, .. } = self.latent_heads()?;
        let dense_layers = match self.json["mlp_layer_types"].as_array() {
            Some(types) => types.iter().take_while(|&kind| kind == "dense").count() as u32,
            None => self.size_or_zero("first_k_dense_replace")?,
        };
        let mut keys: MetadataEntries = vec![
            ("attention.head_count_kv", 1_u32.into()),
            ("attention.key_length", (rank + rope_dim).into()),
            ("attention.value_length", rank.into()),
            ("attention.key_length_mla", (nope_dim + rope_dim).into()),
            ("attention.value_length_mla", value_dim.into()),
            ("attention.kv_lora_rank", rank.into()),
            ("attention.q_lora_rank", self.size_or_zero("q_lora_rank")?.into()),
            ("rope.dimension_count", rope_dim.into()),
            ("leading_dense_block_count", dense_layers.into()),
        ];
        keys.extend(self.sigmoid_routing()?);
        Ok(keys)
    }

    /// Splits `kv_b_proj`, which makes each head's key and value from the latent, into the two tensors of GGUF. The
    /// keys' matrices are transposed, because they are applied to the queries. `prefix` is the layer's prefix in GGUF.
    pub fn split_kv_b_proj(&self, stored: &str, prefix: &str, dims: Vec<u64>) -> Result<Vec<GgufTensor>> {
        let LatentHeads { heads, rank, nope_dim, value_dim, .. } = self.latent_heads()?;
        let [heads, rank, nope_dim, value_dim] = [heads, rank, nope_dim, value_dim].map(u64::from);
        if dims != [rank, heads * (nope_dim + value_dim)] {
            let expected = "the heads that config.json describes".into();
            return Err(ModelError::TensorShape { tensor: stored.into(), found: dims, expected });
        }
        let mut keys = Vec::new();
        let mut values = Vec::new();
        for head in 0..heads {
            let start = head * (nope_dim + value_dim) * rank;
            keys.push(MatrixView { start, rows: rank, row_stride: 1, column_stride: rank });
            let start = start + nope_dim * rank;
            values.push(MatrixView { start, rows: value_dim, row_stride: rank, column_stride: 1 });
        }
        let tensor = |name: &str, dims: [u64; 3], views| GgufTensor {
            views,
            ..GgufTensor::whole(format!("{prefix}{name}.weight"), dims.into())
        };
        Ok(vec![
            tensor("attn_k_b", [nope_dim, rank, heads], keys),
            tensor("attn_v_b", [rank, value_dim, heads], values),
        ])
    }

    /// Whether the layer with this `index` is a multi-token-prediction block, which follows the model's own layers.
    /// The configuration for a LoRA adapter has no number of layers, so that no layer of an adapter is dropped.
    pub fn is_after_last_layer(&self, index: &str) -> bool {
        let Some(num_layers) = self.json["num_hidden_layers"].as_u64() else { return false };
        index.parse().is_ok_and(|index: u64| index >= num_layers)
    }
}
