//! A model's metadata and tensor table, and the rule that gives each matrix its format.

use std::fmt;

use clap::ValueEnum;
use weftline_gguf::{Format, Gguf, Metadata, Value};

use super::shapes::Shape;
use super::{families, vocabulary};

/// A quantization mix, by llama.cpp's name for it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mix {
    #[value(name = "q4_0")]
    Q4_0,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_k_m")]
    Q4KM,
    Bf16,
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// How much a matrix suffers from rounding, which decides whether a mix spends more bits on it.
#[derive(Clone, Copy)]
pub enum Role {
    Plain,
    /// The values or the down projection of this layer.
    Sensitive(u32),
    Output,
}

pub struct Tensor {
    pub name: String,
    /// The fastest axis first.
    pub dims: Vec<u64>,
    pub format: Format,
    /// Fixed F32 values; without them the tensor is random.
    pub values: Option<Vec<f32>>,
}

impl Tensor {
    pub fn bytes(&self) -> u64 {
        self.format.bytes_for(self.dims.iter().product())
    }
}

pub struct Blueprint {
    pub shape: &'static Shape,
    mix: Mix,
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    /// What the names of new tensors start with.
    prefix: String,
}

impl Blueprint {
    pub fn new(shape: &'static Shape, mix: Mix) -> Self {
        let mut metadata = vocabulary::metadata(shape.vocabulary);
        metadata.insert("general.architecture", shape.family.architecture());
        metadata.insert("general.name", format!("{} (random weights)", shape.name));
        metadata.insert("general.quantization_version", 2_u32);
        let file_type: u32 = match mix {
            Mix::Q4_0 => 2,
            Mix::Q8_0 => 7,
            Mix::Q4KM => 15,
            Mix::Bf16 => 32,
        };
        metadata.insert("general.file_type", file_type);
        let mut blueprint = Self { shape, mix, metadata, tensors: Vec::new(), prefix: String::new() };
        families::describe(&mut blueprint);
        blueprint
    }

    /// Whether `file` has this metadata and these tensors.
    pub fn describes(&self, file: &Gguf) -> bool {
        let has = |tensor: &Tensor| {
            let found = file.tensor(&tensor.name);
            found.is_some_and(|found| {
                found.dims() == tensor.dims && found.format().ok() == Some(tensor.format)
            })
        };
        file.metadata().iter().eq(self.metadata.iter())
            && file.tensors().len() == self.tensors.len()
            && self.tensors.iter().all(has)
    }

    /// Sets a key under the architecture's name.
    pub fn key(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("{}.{key}", self.shape.family.architecture()), value);
    }

    /// Calls `layer` to add each layer's tensors.
    pub fn layers(&mut self, layer: impl Fn(&mut Self, u32)) {
        for index in 0..self.shape.layers {
            self.prefix = format!("blk.{index}.");
            layer(self, index);
        }
        self.prefix.clear();
    }

    /// Adds a random matrix `[in, out]`, or a stack of them, in the mix's format.
    pub fn matrix(&mut self, name: &str, dims: &[u32], role: Role) {
        let more_bits = match role {
            Role::Plain => false,
            Role::Output => true,
            // The first and last eighth of the layers, and every third between.
            Role::Sensitive(layer) => {
                let first = self.shape.layers / 8;
                let last = 7 * self.shape.layers / 8;
                self.mix == Mix::Q4KM && (!(first..last).contains(&layer) || (layer - first) % 3 == 2)
            }
        };
        let fits_k_blocks = dims[0].is_multiple_of(256);
        let format = match (self.mix, more_bits, fits_k_blocks) {
            (Mix::Bf16, ..) => Format::BF16,
            (Mix::Q8_0, ..) | (_, true, false) => Format::Q8_0,
            (_, true, true) => Format::Q6_K,
            (Mix::Q4_0, false, _) => Format::Q4_0,
            (Mix::Q4KM, false, true) => Format::Q4_K,
            (Mix::Q4KM, false, false) => Format::Q5_0,
        };
        self.add(&format!("{name}.weight"), dims, format, None);
    }

    pub fn norm(&mut self, name: &str, width: u32) {
        self.constant(&format!("{name}.weight"), &[width], 1.0);
    }

    pub fn constant(&mut self, name: &str, dims: &[u32], value: f32) {
        self.add(name, dims, Format::F32, Some(vec![value; dims.iter().product::<u32>() as usize]));
    }

    pub fn add(&mut self, name: &str, dims: &[u32], format: Format, values: Option<Vec<f32>>) {
        let dims = dims.iter().map(|&dim| dim.into()).collect();
        self.tensors.push(Tensor { name: format!("{}{name}", self.prefix), dims, format, values });
    }
}
