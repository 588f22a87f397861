//! Tests of damaged and oversized head files, profiles and requests. The tests of the `weftline` crate check
//! the answers.

mod batching;
mod embeddings;
mod fuzz;
mod limits;
mod requests;

use std::ops::ControlFlow;

use serde_json::{Value, json};
use weftline_backend_cpu::Reference;
use weftline_chat::Template;
use weftline_decide::{Decider, ModelInfo, wait};
use weftline_engine::{Blueprint, BuildOptions, Checkpoint};
use weftline_gguf::{Format, Gguf, Metadata, Writer};
use weftline_kernels::{Backend, Precision};
use weftline_testkit::Rng;

const WIDTH: u64 = 32;
/// The length of the longest token, which is a run of dashes.
const RULE: usize = 4096;

/// A random Llama of one layer. Its tokens are the ASCII bytes and runs of dashes, so some texts have none.
fn checkpoint() -> Checkpoint {
    let dashes = (0..=RULE.ilog2()).map(|power| "-".repeat(1 << power));
    let tokens: Vec<_> = (0..128).map(|byte| format!("<0x{byte:02X}>")).chain(dashes).collect();
    let mut metadata = Metadata::new();
    let count = tokens.len() as u64;
    metadata.insert("general.architecture", "llama");
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.scores", vec![0f32; tokens.len()]);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    let sizes = [("embedding_length", WIDTH), ("context_length", 256), ("block_count", 1)];
    for (key, value) in sizes.into_iter().chain([("attention.head_count", 1)]) {
        metadata.insert(format!("llama.{key}"), value);
    }
    let norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"].map(|name| (name.into(), 1));
    let matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    let matrices = matrices.map(|name| (format!("blk.0.{name}"), WIDTH));
    let tensors = [&norms[..], &matrices, &[("token_embd".into(), count)]].concat();

    let table =
        tensors.iter().map(|(name, rows)| (format!("{name}.weight"), Format::F32, vec![WIDTH, *rows]));
    let mut writer = Writer::new(Vec::new(), &metadata, table).unwrap();
    let mut random = Rng::with_seed(1);
    let values: Vec<f32> =
        tensors.iter().flat_map(|(_, rows)| 0..rows * WIDTH).map(|_| random.f32() - 0.5).collect();
    writer.write(&Format::F32.encode(&values).unwrap()).unwrap();
    Checkpoint::from_gguf(Gguf::from_bytes(writer.finish().unwrap()).unwrap())
}

fn decider() -> Decider {
    decider_with(BuildOptions::default())
}

fn decider_with(options: BuildOptions) -> Decider {
    let checkpoint = checkpoint();
    let backend = Reference::new();
    let blueprint = Blueprint::new(&checkpoint, &options).unwrap();
    let builder = blueprint.engine(backend.device());
    let proceed = |_, _| ControlFlow::Continue(());
    let runners =
        wait(blueprint.load(&checkpoint, None, &backend, builder.capacity(), Precision::Exact, proceed));
    let (engine, work) = builder.start(runners.unwrap()).unwrap();
    std::thread::spawn(|| wait(work));
    let template = Template::new("{% for m in messages %}{{ m.content }}\n{% endfor %}").unwrap();
    Decider::new(
        engine,
        checkpoint.tokenizer().unwrap(),
        Ok(template),
        ModelInfo::new(&checkpoint, &blueprint),
    )
}

fn head_header() -> Value {
    json!({"headDim": 2, "hiddenSize": WIDTH, "temperature": 2.5, "score_offset": 0.25, "marks": "state", "model": "m"})
}

/// A head file with `header`, followed by random weights of either sign for two rows.
fn head_file(header: &Value) -> Vec<u8> {
    let header = header.to_string();
    let mut random = Rng::with_seed(2);
    let values = (0..4 * (WIDTH + 1)).flat_map(|_| (random.u16(..) & 0x87FF | 0x2C00).to_le_bytes());
    (header.len() as u32).to_le_bytes().into_iter().chain(header.bytes()).chain(values).collect()
}

fn profile() -> Value {
    let layout =
        json!({"prompt": "{state}{instructions}{decide}{options}", "option": "{label}", "reply": ""});
    json!({
        "name": "p", "chat_template": false, "trim": true, "first_tokens": false, "forbidden_in_labels": ["<"],
        "noul": layout, "choice": layout, "scan": layout,
        "score": {"prompt": "{count}{state}{options}", "described": "{description}", "method": "both", "levels": 3},
    })
}
