//! Typed questions, heads, long texts and embeddings.

mod fitting;
mod heads;
mod long_texts;
mod precision;
mod prompts;
mod refusals;
mod sharing;
mod smollm2;

use serde_json::Value;
use weftline::decide::{Decider, Head, Request, Response, wait};
use weftline::{BackendKind, Builder, Model, Precision};

use crate::support::{TEMPLATE, tiny_path};

fn builder() -> Builder {
    let builder = Model::builder().backend(BackendKind::Cpu).threads(1).precision(Precision::Exact);
    builder.chat_template(TEMPLATE).context(1024)
}

fn tiny(architecture: &str) -> Model {
    builder().open(tiny_path(architecture)).unwrap()
}

fn ask(decider: &Decider, request: &Request) -> Response {
    wait(decider.ask(request)).unwrap()
}

/// A head file: `header`, then `count` values of either sign, from 1/16 to 1/4.
fn head_file(header: &Value, count: usize) -> Vec<u8> {
    let header = header.to_string();
    let values = (0..count as u32).map(|n| (n.wrapping_mul(0x9E37_79B9) >> 16) as u16 & 0x87FF | 0x2C00);
    let start = (header.len() as u32).to_le_bytes().into_iter().chain(header.bytes());
    start.chain(values.flat_map(u16::to_le_bytes)).collect()
}

/// A decider with a random head of three rows as `head` and `head_score`.
fn with_heads(model: &Model) -> Decider {
    let width = model.hidden_size() as usize;
    let header =
        serde_json::json!({"headDim": 3, "hiddenSize": width, "temperature": 2.5, "score_offset": 0.25});
    let head = Head::from_bytes(&head_file(&header, 6 * (width + 1))).unwrap();
    model.decider().head("head", head.clone()).unwrap().head("head_score", head).unwrap()
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let is_close =
        found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_close, "{found:?} is not {expected:?}");
}
