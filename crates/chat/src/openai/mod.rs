//! OpenAI's chat and completion API as JSON in and JSON out, with no HTTP and no model.

mod error;
mod fields;
mod messages;
mod request;
mod response;
mod sampling;

pub use error::ApiError;
pub use fields::Fields;
pub use request::{Input, Request, TextOrIds};
pub use response::{Ending, Responder, TokenLogProbs, Usage};
pub use sampling::Sampling;
