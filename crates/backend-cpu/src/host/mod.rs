//! What both backends share: everything about a step except its arithmetic.

pub mod basis;
mod buffer;
mod memory;
mod pass;
pub mod quantize;
mod runner;
mod slot;
pub mod system;

pub use buffer::Buffer;
pub use memory::{Memory, Units};
pub use pass::{Pass, Span};
pub use runner::HostRunner;

use weftline_kernels::{MaybeSend, Outputs, PAGE_TOKENS, PlanId, Precision, Result, Value, WeightId};

/// The tokens in a page.
pub const PAGE: usize = PAGE_TOKENS as usize;

/// Holds a program's weights and computes its ops. Every call has passed the `Checker`.
pub trait Executor: MaybeSend {
    /// Takes whole rows of a weight.
    fn upload(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]);

    /// Runs the ops that `pass.outputs` needs. The runner draws the tokens.
    fn run(&mut self, pass: &Pass, memory: &mut Memory) -> Result<()>;

    /// The rows of one of the last pass's results. More may follow them.
    fn result(&self, value: Value) -> &[f32];

    /// The kernels that a pass would run.
    fn explain(&mut self, plan: PlanId, outputs: Outputs, precision: Precision) -> Vec<String>;

    /// The bytes of its weights and scratch space.
    fn bytes(&self) -> u64;
}
