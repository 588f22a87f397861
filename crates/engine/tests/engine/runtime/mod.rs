//! Tests of the loop, on a scripted backend and on small random programs.

mod batching;
mod checkpoints;
mod failures;
mod interleavings;
mod memory;
mod programs;
mod reuse;
mod rig;
mod sampling;
mod script;
mod text;
