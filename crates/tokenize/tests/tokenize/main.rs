//! Tests of the public interface.

mod bad_input;
mod folders;
mod fuzz;
mod limits;
mod markers;
mod published;
mod sentencepiece;
mod splits;
mod streaming;
mod toy;
