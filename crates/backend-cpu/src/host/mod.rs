//! What `Cpu` and `Reference` share: everything about running a step except the arithmetic of its ops.

pub mod basis;
mod buffer;
#[cfg(not(target_arch = "wasm32"))]
pub mod cores;
mod memory;
mod pass;
pub mod quantize;
mod runner;
mod slot;
pub mod system;

pub use buffer::Buffer;
pub use memory::{Memory, PoolBlocks};
pub use pass::{Pass, SequenceSpan};
pub use runner::HostRunner;

use weftline_kernels::{
    MatrixRows, MaybeSend, Outputs, PAGE_TOKENS, PlanId, Precision, Result, Value, WeightId,
};

/// The number of tokens in a page of the KV cache.
pub const PAGE: usize = PAGE_TOKENS as usize;

/// Holds a program's weights and computes its ops. The `Checker` has validated every call to an executor.
pub trait Executor: MaybeSend {
    /// Stores whole rows of a weight.
    fn upload(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]);

    /// The rows of `weight`, if the executor holds it as a matrix.
    fn matrix(&self, weight: WeightId) -> Option<Box<dyn MatrixRows + '_>>;

    /// Copies a page of the KV cache, or a state slot.
    fn copy(&mut self, source: &[u8], target: &mut [u8]) {
        target.copy_from_slice(source);
    }

    /// Runs the ops that `pass.outputs` needs, except sampling, which the runner does.
    fn run(&mut self, pass: &Pass, memory: &mut Memory) -> Result<()>;

    /// The rows of one of the last pass's results. The slice may be longer than those rows.
    fn result(&self, value: Value) -> &[f32];

    /// Describes the kernels that a pass would run, with one line for each.
    fn explain(&mut self, plan: PlanId, outputs: Outputs, precision: Precision) -> Vec<String>;

    /// The bytes of the executor's weights and scratch space.
    fn bytes(&self) -> u64;
}
