#![doc = include_str!("../README.md")]

#[cfg(all(feature = "hub", target_family = "wasm"))]
compile_error!("the `hub` feature needs files and sockets; turn off default features for wasm");

mod answer_stops;
mod builder;
mod cancel;
mod constraint;
mod conversation;
mod decisions;
mod device;
mod draft;
mod error;
mod generation;
mod input;
mod inspection;
mod length;
mod model;
mod open;
pub mod openai;
mod options;
mod parts;
mod request;
mod source;
mod task;

pub use builder::{Builder, LoadProgress};
pub use cancel::CancelHandle;
pub use conversation::Conversation;
pub use device::{BackendKind, Device, GpuFeatures};
pub use error::{Error, Result};
pub use generation::Generation;
pub use inspection::{Inspection, KernelList, Placement};
pub use model::Model;
#[cfg(not(target_family = "wasm"))]
pub use open::Opening;
pub use parts::Parts;
pub use request::Request;
pub use source::ModelSource;
pub use task::Task;

#[cfg(feature = "gpu")]
pub use weftline_backend_wgpu::{Adapter, AdapterKind, Timing, adapters, wgpu};
pub use weftline_chat::{
    self as chat, ChatRequest, Grammar, Message, Part, Role, Template, Tool, ToolCall, ToolChoice,
};
pub use weftline_decide as decide;
pub use weftline_engine::{
    self as engine, CacheType, Event, Finish, LogProbs, MemoryEstimate, Progress, Prompt, Readout,
    ReadoutRequest, Reply, Snapshot, Speculate, Speculation, Stats, Tensor, Token, Usage,
};
pub use weftline_gguf::{self as gguf, Format};
#[cfg(feature = "hub")]
pub use weftline_hub as hub;
pub use weftline_kernels::{self as kernels, Backend, Precision};
pub use weftline_sampling::Settings;
pub use weftline_tokenize::{Markers, Tokenizer};
