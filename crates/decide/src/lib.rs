#![doc = include_str!("../README.md")]

mod answer;
mod ask;
mod classify;
mod clip;
mod decider;
mod embed;
mod error;
mod fit;
mod head;
mod head_file_name;
mod images;
mod json;
mod labels;
mod math;
mod named;
mod plan;
mod probe;
mod profile;
mod prompt;
mod question;
mod question_json;
mod request;
mod rerank;
mod scan;
mod unique_keys;

pub use answer::{Answer, Decision, Raw, Response, Usage};
pub use clip::{Clip, Dropped, clip};
pub use decider::{Decider, ModelInfo};
pub use embed::{EmbedRequest, Embeddings, InputType, Pooling};
pub use error::{Error, Result};
pub use fit::{Example, FitReport, Fitted, Quality};
pub use head::{Head, Mark};
pub use images::{ImageReader, StateImages};
pub use named::Named;
pub use profile::Profile;
pub use prompt::Prompt;
pub use question::{Kind, Method, Question};
pub use request::{Questions, Request};
pub use rerank::{Ranked, Ranking, RerankRequest};
pub use scan::{Scan, ScanRequest, Window};

/// Blocks the current thread until one of this crate's async calls ends.
#[cfg(not(target_family = "wasm"))]
pub fn wait<T>(call: impl Future<Output = T>) -> T {
    futures_lite::future::block_on(call)
}
