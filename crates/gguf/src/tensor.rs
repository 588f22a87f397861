//! An entry of the tensor table.

use crate::{Error, Format, Result};

pub(crate) const MAX_DIMS: usize = 4;

/// The name, shape, weight format and location of one tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub(crate) name: String,
    pub(crate) dims: Vec<u64>,
    pub(crate) type_id: u32,
    /// The index of the shard that holds the tensor.
    pub(crate) shard: usize,
    /// The offset of the tensor's data in its shard.
    pub(crate) offset: u64,
}

impl TensorInfo {
    /// Checks the shape, so that no size computed from it can overflow.
    pub(crate) fn new(name: String, dims: Vec<u64>, type_id: u32, offset: u64) -> Result<Self> {
        let tensor = Self { name, dims, type_id, shard: 0, offset };
        if tensor.dims.len() > MAX_DIMS {
            return Err(tensor.error(format!("has {} dimensions, over the limit of 4", tensor.dims.len())));
        }
        if tensor.dims.iter().try_fold(4_u64, |bytes, &dim| bytes.checked_mul(dim.max(1))).is_none() {
            return Err(tensor.error(format!("has the impossible shape {:?}", tensor.dims)));
        }
        if let Ok(format) = tensor.format()
            && !tensor.columns().is_multiple_of(format.block_weights() as u64)
        {
            let problem = format!("has rows of {}, which are not whole {format} blocks", tensor.columns());
            return Err(tensor.error(problem));
        }
        Ok(tensor)
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::Tensor { tensor: self.name.clone(), problem }
    }

    /// A lower bound on the tensor's size in bytes. The bound is exact for a supported format. For any other
    /// format it counts half a bit for each weight, which is less than any format takes.
    pub(crate) fn min_bytes(&self) -> u64 {
        self.bytes().unwrap_or(self.columns() * self.rows() / 16)
    }

    /// The tensor's name, such as `blk.0.attn_q.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The shape, fastest axis first: `[in, out]` for a matrix.
    pub fn dims(&self) -> &[u64] {
        &self.dims
    }

    /// The length of a row.
    pub fn columns(&self) -> u64 {
        self.dims.first().copied().unwrap_or(1)
    }

    /// The number of rows, over all the slower axes.
    pub fn rows(&self) -> u64 {
        self.dims.iter().skip(1).product()
    }

    /// The weight format. A file with unsupported formats still opens, so that it can be inspected.
    pub fn format(&self) -> Result<Format> {
        Format::from_id(self.type_id)
            .ok_or_else(|| Error::TensorType { tensor: self.name.clone(), name: self.type_name() })
    }

    /// The name of the weight format, supported or not.
    pub fn type_name(&self) -> String {
        Format::name_of(self.type_id).map_or_else(|| format!("number {}", self.type_id), String::from)
    }

    /// The size of one row in bytes.
    pub fn row_bytes(&self) -> Result<u64> {
        Ok(self.format()?.bytes_for(self.columns()))
    }

    /// The size of the tensor in bytes.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.row_bytes()? * self.rows())
    }
}
