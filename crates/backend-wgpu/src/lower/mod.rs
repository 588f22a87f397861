//! Lowers a plan to a list of dispatches for one bucket of steps. Nothing here touches a device.
//!
//! A dispatch costs microseconds whatever it does, so ops are fused along the flow of data: see `product`
//! and `attention`. Every other op is one dispatch.

mod attention;
mod bucket;
mod dispatch;
mod product;
mod sample;
mod scratch;
mod single;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use bucket::{Bucket, adjusts, new_samplers};
pub use dispatch::Dispatch;
pub use sample::ring_length;
use weftline_kernels::{Capacity, Error, Op, Phase, Plan, Precision, Program, Result, Value};
use weftline_shaders::params;
use weftline_shaders::shared::Row;

use crate::capabilities::Capabilities;
use crate::resource::Resource;
use crate::rules::{Rule, Rules, Task, Work};
use crate::weights::{Constant, Constants, Placement};

/// What WebGPU guarantees along each axis of a grid.
const MAX_GROUPS: u32 = 65_535;

/// About as many workgroups as the largest GPUs have processors. A small GPU loses little by having too many.
const BUSY: u32 = 128;

/// A busy server meets hundreds of buckets in time, but few at once, and remaking one compiles nothing.
pub const KEPT_BUCKETS: usize = 64;

/// The dispatches of one bucket.
pub struct Lowered {
    pub dispatches: Vec<Dispatch>,
    /// The least size of each buffer that grows with the bucket.
    pub needs: Vec<(Resource, u64)>,
}

/// What is fixed for a program on a device.
struct Target {
    device: Capabilities,
    rules: Rules,
    capacity: Capacity,
}

/// Lowers the plans of one program, each bucket once.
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

    /// The buffers of constants that the dispatches so far use.
    pub fn constants(&self) -> impl Iterator<Item = (Resource, &Constants)> {
        self.constants.iter().map(|(constants, &resource)| (resource, constants))
    }

    /// The most bytes that a step within the capacity can need in one buffer, if the program is compiled with
    /// `precision`. It fails if such a step cannot be lowered. Call it before any step is lowered.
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

    pub fn lower(&mut self, bucket: Bucket) -> Result<Arc<Lowered>> {
        if let Some(lowered) = self.lowered.get(&bucket) {
            return Ok(lowered.clone());
        }
        if self.lowered.len() >= KEPT_BUCKETS {
            self.lowered.clear();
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
            homes: HashMap::new(),
            tile_tables: HashMap::new(),
            sizes: HashMap::new(),
            constants: &mut self.constants,
            dispatches: Vec::new(),
        };
        let lowered = Arc::new(lowering.run()?);
        self.lowered.insert(bucket, lowered.clone());
        Ok(lowered)
    }
}

/// The lowering of one bucket, under way.
struct Lowering<'a> {
    program: &'a Program,
    plan: &'a Plan,
    target: &'a Target,
    placement: &'a Placement,
    bucket: Bucket,
    readers: Vec<Vec<Value>>,
    /// The ops that another op's dispatch does.
    fused: HashSet<Value>,
    /// Where each value is.
    homes: HashMap<Value, Resource>,
    /// The sorted choices of experts, by their route and the height of their tiles.
    tile_tables: HashMap<(Value, u32), Resource>,
    sizes: HashMap<Resource, u64>,
    constants: &'a mut HashMap<Constants, Resource>,
    dispatches: Vec<Dispatch>,
}

impl Lowering<'_> {
    fn run(mut self) -> Result<Lowered> {
        let mut ops = self.plan.needed(self.bucket.outputs);
        if self.bucket.phase == Phase::Sample {
            ops.retain(|&value| matches!(self.plan.op(value), Op::Sample { .. }));
        } else {
            self.begin();
        }
        self.fuse_selections(&ops);
        let products = self.fuse_products(&ops)?;
        let attentions = self.fuse_attention(&ops)?;
        for value in ops {
            if let Some(product) = products.get(&value) {
                self.product(product)?;
            } else if let Some(attention) = attentions.get(&value) {
                self.attention(attention);
            } else if !self.fused.contains(&value) {
                self.single(value);
            }
        }
        if let Some(dispatch) =
            self.dispatches.iter().find(|dispatch| dispatch.grid.iter().any(|&count| count > MAX_GROUPS))
        {
            return Err(Error::Unsupported(format!(
                "`{}` needs {:?} workgroups, over {MAX_GROUPS}",
                dispatch.label, dispatch.grid
            )));
        }
        Ok(scratch::share(self.dispatches, &self.sizes))
    }

    fn begin(&mut self) {
        let rows = self.bucket.padded_rows();
        self.sizes.insert(Resource::Rows, u64::from(rows) * size_of::<Row>() as u64);
        let begin = Dispatch::new("begin", params! {}, [rows / 64, 1, 1])
            .reads("requests", Resource::Requests)
            .reads("samplers", Resource::Samplers);
        self.dispatches.push(begin.writes("rows", Resource::Rows).writes("slots", Resource::Slots));
    }

    fn choose(&self, work: Work, rows: u32) -> Result<Rule> {
        self.target.rules.choose(Task { work, rows, precision: self.bucket.precision })
    }

    fn rows(&self, value: Value) -> u32 {
        self.bucket.count(self.plan.rows(value))
    }

    /// Whether the host or a later step reads `value`.
    fn is_result(&self, value: Value) -> bool {
        self.plan.results(self.bucket.outputs).any(|result| result == value)
    }

    /// Whether `value` has a buffer of its own, which logits always do.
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

    /// The buffer of `value`.
    fn home(&mut self, value: Value) -> Resource {
        if let Some(&home) = self.homes.get(&value) {
            return home;
        }
        let width = self.plan.width(value);
        let rows = self.rows(value);
        let home = if self.outlives_step(value) {
            self.sized(Resource::Result(self.bucket.plan, value), width, rows)
        } else {
            self.temporary(width, rows)
        };
        self.homes.insert(value, home);
        home
    }

    /// A buffer of `rows` rows of `width` words, for this step alone.
    fn temporary(&mut self, width: u32, rows: u32) -> Resource {
        self.sized(Resource::Scratch { width, index: self.sizes.len() as u32 }, width, rows)
    }

    fn sized(&mut self, resource: Resource, width: u32, rows: u32) -> Resource {
        let size = self.sizes.entry(resource).or_default();
        *size = (4 * u64::from(width) * u64::from(rows)).max(*size);
        resource
    }

    /// The buffer that holds `constants`, unless there are none.
    fn constants(&mut self, constants: Constants) -> Option<Resource> {
        let next = Resource::Constants(self.constants.len());
        (!constants.is_empty()).then(|| *self.constants.entry(constants).or_insert(next))
    }

    /// A buffer with just this constant, if there is one.
    fn constant(&mut self, constant: Option<Constant>) -> Option<Resource> {
        let mut constants = Constants::default();
        constants.add(self.program, constant?);
        self.constants(constants)
    }
}

/// The name of the function in `parts/activation.wgsl`.
fn activation_name(activation: weftline_kernels::Activation) -> String {
    format!("{activation:?}").to_lowercase()
}
