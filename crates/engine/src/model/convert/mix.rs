//! Which format each tensor gets. The choices are llama.cpp's, so that a name means the same in both.

use weftline_gguf::Format;

use crate::model::{Checkpoint, Result, Tensor};

/// Parts of the names of matrices that stay as they are.
const KEPT: &[&str] = &["_norm.", "ffn_gate_inp", "ssm_conv1d", "shortconv.conv", "per_layer_model_proj"];

/// A mix of weight formats. Vectors, routers and convolutions are never quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types, reason = "these are GGUF's own names")]
pub enum Quantization {
    /// Half precision.
    F16,
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight, and more for the head.
    Q4_0,
    /// Q4_K, with Q6_K for the head and for half of `attn_v` and `ffn_down`. Rows that are no multiple
    /// of 256 fall back to Q5_0 and Q8_0.
    Q4_K_M,
}

impl Quantization {
    /// The value of `general.file_type`.
    pub(super) fn file_type(self) -> u32 {
        match self {
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 7,
            Self::Q4_K_M => 15,
        }
    }

    /// The format of each of the checkpoint's tensors.
    pub(super) fn formats(self, checkpoint: &Checkpoint) -> Result<Vec<Format>> {
        let model = Model::new(checkpoint)?;
        let choose = |tensor: &Tensor| {
            let stored = tensor.supported_format()?;
            if tensor.rows() == 1 || KEPT.iter().any(|part| tensor.name.contains(part)) {
                return Ok(stored);
            }
            let wanted = match self {
                Self::F16 => Format::F16,
                Self::Q8_0 => Format::Q8_0,
                Self::Q4_0 | Self::Q4_K_M if model.is_head(&tensor.name) => Format::Q6_K,
                Self::Q4_0 | Self::Q4_K_M if model.is_cheap_to_spare(&tensor.name) => Format::Q8_0,
                Self::Q4_0 => Format::Q4_0,
                Self::Q4_K_M => model.q4_k_m(&tensor.name),
            };
            Ok(fitting(wanted, tensor.columns()))
        };
        checkpoint.tensors().iter().map(choose).collect()
    }
}

/// `wanted`, or a format with more bits and smaller blocks if rows of `columns` are not whole blocks of it.
fn fitting(wanted: Format, columns: u64) -> Format {
    match wanted {
        _ if columns.is_multiple_of(wanted.block_weights() as u64) => wanted,
        Format::Q4_K => fitting(Format::Q5_0, columns),
        Format::Q5_K => fitting(Format::Q5_1, columns),
        Format::Q6_K => fitting(Format::Q8_0, columns),
        _ => Format::F16,
    }
}

/// What the mix depends on.
struct Model {
    layers: u32,
    /// Each layer that has a projection of values, in order.
    value_layers: Vec<u32>,
    is_tied: bool,
    /// In Mixtral, attention is so small a share that more bits for it cost little.
    has_eight_experts: bool,
    /// The same holds for the values of the 70B models.
    is_70b: bool,
}

impl Model {
    fn new(checkpoint: &Checkpoint) -> Result<Self> {
        let metadata = checkpoint.metadata();
        let architecture: &str = metadata.require("general.architecture")?;
        let layers = metadata.require(&format!("{architecture}.block_count"))?;
        let parts = checkpoint.tensors().iter().filter_map(|tensor| split(&tensor.name));
        let mut value_layers: Vec<_> =
            parts.filter(|(_, kind)| has_values(kind)).map(|(layer, _)| layer).collect();
        value_layers.sort_unstable();
        Ok(Self {
            layers,
            value_layers,
            is_tied: checkpoint.find("output.weight").is_none(),
            has_eight_experts: metadata.get::<u32>(&format!("{architecture}.expert_count"))? == Some(8),
            is_70b: layers == 80 && matches!(architecture, "llama" | "qwen2"),
        })
    }

    fn is_head(&self, name: &str) -> bool {
        name == "output.weight" || (self.is_tied && name.ends_with("token_embd.weight"))
    }

    fn is_cheap_to_spare(&self, name: &str) -> bool {
        self.has_eight_experts && split(name).is_some_and(|(_, kind)| has_values(kind) || kind == "attn_k")
    }

    fn q4_k_m(&self, name: &str) -> Format {
        let Some((layer, kind)) = split(name) else { return Format::Q4_K };
        let value_place = self.value_layers.partition_point(|&other| other < layer) as u32;
        match kind {
            "attn_output" if self.has_eight_experts => Format::Q5_K,
            _ if has_values(kind) && gets_more_bits(value_place, self.value_layers.len() as u32) => {
                Format::Q6_K
            }
            _ if has_values(kind) && self.is_70b => Format::Q5_K,
            _ if kind.starts_with("ffn_down") && gets_more_bits(layer, self.layers) => Format::Q6_K,
            _ => Format::Q4_K,
        }
    }
}

/// The layer and kind in `blk.LAYER.KIND.weight`.
fn split(name: &str) -> Option<(u32, &str)> {
    let (layer, kind) = name.strip_prefix("blk.")?.strip_suffix(".weight")?.split_once('.')?;
    Some((layer.parse().ok()?, kind))
}

fn has_values(kind: &str) -> bool {
    matches!(kind, "attn_v" | "attn_qkv" | "attn_qkv_gate")
}

/// The first and last eighth of `count` places, and every third between.
fn gets_more_bits(place: u32, count: u32) -> bool {
    place < count / 8 || place >= 7 * count / 8 || (place - count / 8) % 3 == 2
}
