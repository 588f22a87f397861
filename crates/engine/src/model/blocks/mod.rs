//! The parts that architectures share. Each emits the products of one input together, and then their
//! consumers, because that is what backends fuse.

pub mod attention;
pub mod cache;
pub mod convolution;
pub mod feed_forward;
pub mod rope;
pub mod vocabulary;
pub mod yarn;
