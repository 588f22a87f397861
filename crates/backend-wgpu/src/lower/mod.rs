//! Lowers a plan to a list of dispatches for one bucket of steps. Nothing here touches a device.
//!
//! A dispatch costs microseconds whatever it does, so the modules `matmul`, `attention` and `recurrent` fuse
//! neighbouring ops into their kernels. Every other op is one dispatch.

mod attention;
mod begin;
mod bucket;
mod copies;
mod cost;
mod dispatch;
mod embed;
mod encoder;
mod lora;
mod mamba2;
mod matmul;
mod recurrent;
mod sample;
mod scratch;
mod single;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use bucket::{Bucket, adjusts, log_prob_count, new_samplers, sample_count};
pub use copies::lower_copies;
pub use dispatch::Dispatch;
pub use sample::{likeliest_count, ring_length};
use weftline_kernels::{
    Activation, Capacity, Error, Op, Phase, Plan, Precision, Program, Result, StateId, Value,
};
use weftline_shaders::parts;

use crate::capabilities::Capabilities;
use crate::resource::Resource;
use crate::rules::{KernelQuery, Rule, Rules, Work};
use crate::weights::{Constant, Constants, Placement};

/// The workgroups that WebGPU guarantees along each axis of a grid.
const MAX_WORKGROUPS: u32 = 65_535;

/// The most buckets of `program` that are cached. A busy server meets hundreds of buckets in time, but few at once,
/// and lowering a bucket again compiles nothing. A split model has a short plan for each segment of its forward pass.
/// As many recordings are kept, and each step of a submission may also record the copies of each pool.
pub fn kept_buckets(program: &Program) -> usize {
    (16 * (program.plans().len() + program.kv_cache_groups().len())).max(128)
}

/// The dispatches of one bucket.
pub struct Lowered {
    pub dispatches: Vec<Dispatch>,
    /// The bytes that the dispatches need in each buffer whose size depends on the bucket.
    pub needs: Vec<(Resource, u64)>,
}

/// The limits and kernel rules that stay fixed for a program on a device.
struct Target {
    device: Capabilities,
    rules: Rules,
    capacity: Capacity,
}

/// Lowers the plans of one program, and caches the dispatches of each bucket.
pub struct Lowerer {
    program: Arc<Program>,
    target: Target,
    pub placement: Placement,
    constants: HashMap<Constants, Resource>,
    lowered: HashMap<Bucket, Arc<Lowered>>,
}

impl Lowerer {
    pub fn new(
        program: Arc<Program>,
        device: Capabilities,
        rules: Rules,
        capacity: Capacity,
    ) -> Result<Self> {
        let placement = Placement::new(&program, device.shard)?;
        let target = Target { device, rules, capacity };
        Ok(Self { program, target, placement, constants: HashMap::new(), lowered: HashMap::new() })
    }

    /// A lowerer for the same program and device, which has lowered nothing yet.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn fresh_copy(&self) -> Result<Self> {
        let Target { device, rules, capacity } = &self.target;
        Self::new(self.program.clone(), device.clone(), rules.clone(), *capacity)
    }

    /// The buffers of constants that the dispatches so far use.
    pub fn constants(&self) -> impl Iterator<Item = (Resource, &Constants)> {
        self.constants.iter().map(|(constants, &resource)| (resource, constants))
    }

    /// The most bytes that a step within the capacity can need in one buffer, if the program is compiled with
    /// `precision`. This method fails if such a step cannot be lowered. Call it before any step is lowered.
    pub fn largest_need(&mut self, precision: Precision) -> Result<u64> {
        let program = self.program.clone();
        let mut largest = 0;
        for (plan, _) in program.plans() {
            for precision in [precision, Precision::Exact] {
                for bucket in Bucket::extremes(&program, plan, precision, self.target.capacity) {
                    for &(_, bytes) in &self.lower(bucket)?.needs {
                        largest = largest.max(bytes);
                    }
                }
            }
        }
        // Steps should not allocate constants that only these buckets use.
        self.lowered.clear();
        self.constants.clear();
        Ok(largest)
    }

    /// The dispatches of `bucket`, from the cache if they are there.
    pub fn lower(&mut self, bucket: Bucket) -> Result<Arc<Lowered>> {
        if let Some(lowered) = self.lowered.get(&bucket) {
            return Ok(lowered.clone());
        }
        if self.lowered.len() >= kept_buckets(&self.program) {
            // The dispatches that a recording holds are still in use.
            self.lowered.retain(|_, lowered| Arc::strong_count(lowered) > 1);
        }
        let plan = &self.program[bucket.plan];
        let lowering = Lowering {
            program: &self.program,
            plan,
            target: &self.target,
            placement: &self.placement,
            bucket,
            readers: plan.readers(bucket.outputs),
            fused: HashSet::new(),
            value_buffers: HashMap::new(),
            tile_tables: HashMap::new(),
            history_updates: Vec::new(),
            lora_gemvs: 0,
            sizes: HashMap::new(),
            constants: &mut self.constants,
            dispatches: Vec::new(),
        };
        let lowered = Arc::new(lowering.run()?);
        self.lowered.insert(bucket, lowered.clone());
        Ok(lowered)
    }
}

/// The state of lowering one bucket.
struct Lowering<'a> {
    program: &'a Program,
    plan: &'a Plan,
    target: &'a Target,
    placement: &'a Placement,
    bucket: Bucket,
    /// The ops that read each value, by the index of the value.
    readers: Vec<Vec<Value>>,
    /// The ops that are fused into another op's dispatch.
    fused: HashSet<Value>,
    /// The buffer that holds each value.
    value_buffers: HashMap<Value, Resource>,
    /// The tables of an MoE layer's tokens sorted by expert, keyed by the route and the tokens of a tile.
    tile_tables: HashMap<(Value, u32), Resource>,
    /// The index of each dispatch that only advances a convolution's history, with the state that it writes.
    history_updates: Vec<(usize, StateId)>,
    /// The GEMVs so far that fuse LoRA ops.
    lora_gemvs: u32,
    /// The bytes that each buffer needs so far.
    sizes: HashMap<Resource, u64>,
    constants: &'a mut HashMap<Constants, Resource>,
    dispatches: Vec<Dispatch>,
}

impl Lowering<'_> {
    fn run(mut self) -> Result<Lowered> {
        let mut ops = self.plan.needed(self.bucket.outputs);
        let mut matmuls = HashMap::new();
        self.check_lora(&ops)?;
        if self.bucket.phase == Phase::Sample {
            ops.retain(|&value| matches!(self.plan.op(value), Op::Sample { .. }));
        } else {
            self.begin();
            self.fuse_selections(&ops);
            self.fuse_convolutions(&ops);
            matmuls = self.fuse_matmuls()?;
        }
        let attentions = self.fuse_attention(&ops)?;
        for value in ops {
            if let Some(matmul) = matmuls.get(&value) {
                self.matmul(matmul);
            } else if let Some(attention) = attentions.get(&value) {
                self.attention(attention);
            } else if !self.fused.contains(&value) {
                self.single(value);
            }
        }
        self.postpone_history_updates();
        for Dispatch { label, grid, .. } in &self.dispatches {
            if grid.iter().any(|&workgroups| workgroups > MAX_WORKGROUPS) {
                return Err(Error::Unsupported(format!(
                    "`{label}` needs {grid:?} workgroups, over {MAX_WORKGROUPS}"
                )));
            }
        }
        for index in 0..self.dispatches.len() {
            self.dispatches[index].cost = self.cost(&self.dispatches[index]);
        }
        Ok(scratch::share(self.dispatches, &self.sizes))
    }

    /// Chooses the kernel for `work` on `tokens` tokens.
    fn choose(&self, work: Work, tokens: u32) -> Result<Rule> {
        self.target.rules.choose(KernelQuery { work, tokens, precision: self.bucket.precision })
    }

    /// The tokens for which `value` has a row in this bucket: all tokens, or only the selected ones.
    fn tokens(&self, value: Value) -> u32 {
        self.bucket.count(self.plan.rows(value))
    }

    /// Whether the host or a later step reads `value`.
    fn is_result(&self, value: Value) -> bool {
        self.plan.results(self.bucket.outputs).any(|result| result == value)
    }

    /// Whether `value` is kept in a buffer of its own after the step. Logits always are.
    fn outlives_step(&self, value: Value) -> bool {
        self.is_result(value) || self.plan.logits() == Some(value)
    }

    /// The one op that needs `value`, if only one does.
    fn only_reader(&self, value: Value) -> Option<Value> {
        match self.readers[value.index()][..] {
            [reader] if !self.is_result(value) => Some(reader),
            _ => None,
        }
    }

    /// The buffer that holds `value`, which the first call assigns.
    fn buffer_of(&mut self, value: Value) -> Resource {
        if let Some(&buffer) = self.value_buffers.get(&value) {
            return buffer;
        }
        let width = self.plan.width(value);
        let rows = self.tokens(value);
        let buffer = if self.outlives_step(value) {
            self.sized(Resource::Result(self.bucket.plan, value), width, rows)
        } else {
            self.temporary(width, rows)
        };
        self.value_buffers.insert(value, buffer);
        buffer
    }

    /// A buffer of `rows` rows of `width` words, for this step alone.
    fn temporary(&mut self, width: u32, rows: u32) -> Resource {
        self.sized(Resource::Scratch { width, index: self.sizes.len() as u32 }, width, rows)
    }

    /// Makes sure that `resource` has room for `rows` rows of `width` words, and returns `resource`.
    fn sized(&mut self, resource: Resource, width: u32, rows: u32) -> Resource {
        let size = self.sizes.entry(resource).or_default();
        *size = (4 * u64::from(width) * u64::from(rows)).max(*size);
        resource
    }

    /// The buffer that holds `constants`, unless there are none.
    fn constants(&mut self, constants: Constants) -> Option<Resource> {
        if constants.is_empty() {
            return None;
        }
        let next = Resource::Constants(self.constants.len());
        Some(*self.constants.entry(constants).or_insert(next))
    }

    /// A buffer with just this constant, if there is one.
    fn constant(&mut self, constant: Option<Constant>) -> Option<Resource> {
        let mut constants = Constants::default();
        constants.add(self.program, constant?);
        self.constants(constants)
    }
}

/// Converts an op's activation function into a kernel's parameter.
fn shader_activation(activation: Activation) -> parts::Activation {
    match activation {
        Activation::Identity => parts::Activation::Identity,
        Activation::Sigmoid => parts::Activation::Sigmoid,
        Activation::Silu => parts::Activation::Silu,
        Activation::Relu => parts::Activation::Relu,
        Activation::Gelu => parts::Activation::Gelu,
        Activation::GeluErf => parts::Activation::GeluErf,
    }
}

/// Converts `op` into a kernel's parameter, if it is a gated linear unit.
fn shader_glu(op: &Op) -> Option<parts::Glu> {
    match *op {
        Op::Gate { activation, .. } => Some(parts::Glu::Plain { activation: shader_activation(activation) }),
        Op::ClampedSwiGlu { alpha, limit, .. } => {
            Some(parts::Glu::Clamped { alpha: alpha.into(), limit: limit.into() })
        }
        Op::SoftCappedSwiGlu { gate_cap, cap, .. } => {
            Some(parts::Glu::SoftCapped { gate_cap: gate_cap.into(), cap: cap.into() })
        }
        _ => None,
    }
}
