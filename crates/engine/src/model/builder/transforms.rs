//! Undoes what a quantizer did to a whole matrix: a scale that it factored out (NVFP4), or a rotation of the rows
//! (Bonsai). The builder adds the ops for that around each op that reads the matrix, so no architecture mentions them.

use std::collections::HashMap;

use weftline_kernels::{Op, Value, WeightId};

use super::Builder;
use crate::model::Result;

/// The matrices whose tensor `NAME.scale` belongs to the model itself, which applies it.
const SCALED_BY_THE_MODEL: &[&str] = &["ffn_gate_inp", "ffn_down_exps"];

/// Whether the tensor `name` is a scale for engines that round activations to FP4, or the KV cache to FP8. The model
/// computes the same without it.
pub(super) fn is_rounding_scale(name: &str) -> bool {
    [".input_scale", ".k_scale", ".v_scale"].iter().any(|suffix| name.ends_with(suffix))
}

/// How the stored rows of each transformed matrix differ from the model's.
pub type MatrixTransforms = HashMap<WeightId, MatrixTransform>;

/// How the stored rows of a matrix differ from the model's.
#[derive(Clone, Copy, Default)]
pub struct MatrixTransform {
    /// The vector that multiplies the matrix. It has one number, or one for each expert.
    scale: Option<WeightId>,
    rotation: Option<Rotation>,
}

/// The rotation of a matrix's rows. It is orthogonal, so a product is right if the input is rotated too.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Rotation {
    /// The rows and the head size of an [`Op::TransposeHeads`] that comes first.
    transposition: Option<(u32, u32)>,
    signs: Option<WeightId>,
    block_size: u32,
}

impl Builder<'_> {
    /// Records how `weight` is transformed. It was declared from the tensor `NAME.weight`.
    pub(super) fn find_transform(&mut self, name: &str, weight: WeightId) -> Result<()> {
        let rotation = self.find_rotation(name, self.program[weight].columns)?;
        let mut scale = None;
        let scale_name = format!("{name}.scale");
        if self.has_tensor(&scale_name) && !SCALED_BY_THE_MODEL.contains(&name) {
            let length = if name.ends_with("_exps") { self.count("expert_count")? } else { 1 };
            scale = Some(self.vector(&scale_name, length)?);
        }
        if scale.is_some() || rotation.is_some() {
            self.transforms.insert(weight, MatrixTransform { scale, rotation });
        }
        Ok(())
    }

    fn find_rotation(&mut self, name: &str, columns: u32) -> Result<Option<Rotation>> {
        let tensor = self.full_name(&format!("{name}.weight"));
        let Some(rotated) = self.rotated.as_ref().filter(|rotated| rotated.contains(&tensor)) else {
            return Ok(None);
        };
        let block_size = rotated.block_size;
        let mut transposition = None;
        if name == "ssm_out" && rotated.has_grouped_value_heads {
            let value_heads = self.count("ssm.time_step_rank")?;
            transposition = Some((value_heads / self.count("ssm.group_count")?, columns / value_heads));
        }
        let mut signs = None;
        if let Some(values) = rotated.signs(columns)? {
            // Without the layer's prefix in its name, all layers share the vector.
            let layer = self.layer.take();
            signs = Some(self.computed(&format!("hadamard_signs.{columns}"), values, None)?);
            self.layer = layer;
        }
        Ok(Some(Rotation { transposition, signs, block_size }))
    }

    /// Adds an op to the current plan, and returns the op's result. If the op reads a transformed matrix, further ops
    /// make the result that of the model's own matrix.
    pub fn push(&mut self, op: Op) -> Result<Value> {
        let transform = match op {
            Op::Embed { table: weight } | Op::MatMul { weight, .. } | Op::ExpertMatMul { weight, .. } => {
                self.transforms.get(&weight).copied()
            }
            _ => None,
        };
        let MatrixTransform { scale, rotation } = transform.unwrap_or_default();
        match op {
            Op::Embed { .. } => {
                let mut row = self.push_plain(op)?;
                if let Some(Rotation { signs, block_size, .. }) = rotation {
                    row = self.push_plain(Op::Hadamard { x: row, size: block_size })?;
                    row = self.multiply(row, signs)?;
                }
                self.multiply(row, scale)
            }
            Op::MatMul { x, weight, bias } => {
                // The scale must not reach a bias. Without a bias it goes on the output, so that the matmuls of one
                // input still fuse.
                let (input_scale, output_scale) = if bias.is_some() { (scale, None) } else { (None, scale) };
                let x = self.rotate(x, rotation)?;
                let x = self.multiply(x, input_scale)?;
                let y = self.push_plain(Op::MatMul { x, weight, bias })?;
                self.multiply(y, output_scale)
            }
            Op::ExpertMatMul { x, weight, route } => {
                let x = self.rotate(x, rotation)?;
                let y = self.push_plain(Op::ExpertMatMul { x, weight, route })?;
                match scale {
                    Some(scales) => self.push_plain(Op::ExpertScale { x: y, route, scales }),
                    None => Ok(y),
                }
            }
            _ => self.push_plain(op),
        }
    }

    fn push_plain(&mut self, op: Op) -> Result<Value> {
        Ok(self.program.push(self.plan, op)?)
    }

    /// `x` times `vector`, if there is a vector.
    fn multiply(&mut self, x: Value, vector: Option<WeightId>) -> Result<Value> {
        match vector {
            Some(_) => self.push_plain(Op::Scale { x, factor: 1.0, weight: vector }),
            None => Ok(x),
        }
    }

    /// Rotates `x` once, however many matrices multiply it.
    fn rotate(&mut self, x: Value, rotation: Option<Rotation>) -> Result<Value> {
        let Some(rotation) = rotation else { return Ok(x) };
        let key = (self.plan, x, rotation);
        if let Some(&rotated) = self.rotated_values.get(&key) {
            return Ok(rotated);
        }
        let mut x = x;
        if let Some((rows, head_size)) = rotation.transposition {
            x = self.push_plain(Op::TransposeHeads { x, rows, head_size })?;
        }
        let x = self.multiply(x, rotation.signs)?;
        let rotated = self.push_plain(Op::Hadamard { x, size: rotation.block_size })?;
        self.rotated_values.insert(key, rotated);
        Ok(rotated)
    }
}
