//! Tests of the public interface.

mod bad_input;
mod folders;
mod markers;
mod published;
mod sentencepiece;
mod splits;
mod streaming;
mod toy;
