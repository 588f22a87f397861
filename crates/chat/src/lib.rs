#![doc = include_str!("../README.md")]

mod error;
mod fold;
mod jinja;
mod message;
mod prompt;
mod provenance;
mod request;
mod template;

pub use error::{Error, Result};
pub use message::{FunctionCall, Message, Role, ToolCall};
pub use prompt::Prompt;
pub use request::{ChatRequest, Tool};
pub use template::Template;
