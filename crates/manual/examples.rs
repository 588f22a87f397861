//! Runs the Rust examples of the manual, with tiny models at the paths of those that they name. `build.rs` writes the
//! tests.

// Some of those names have a colon, which Windows forbids in a path.
#![cfg(unix)]
#![allow(unused_variables, reason = "an example may end by naming its result")]

use std::error::Error;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::{env, fs, thread};

type Outcome = Result<(), Box<dyn Error>>;

const CRATES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const CHAT_MODEL: &str = "weftline/tests/data/vision/idefics3/model.gguf";
/// The hidden size of [`CHAT_MODEL`].
const HIDDEN_SIZE: usize = 32;
/// Each name that an example opens, and the file or folder that stands in for it. A path that exists is never looked
/// for on the hub.
const STAND_INS: [(&str, &str); 9] = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", CHAT_MODEL),
    ("owner/repo:Q8_0", CHAT_MODEL),
    ("model.gguf", CHAT_MODEL),
    ("chat.gguf", CHAT_MODEL),
    ("code.gguf", CHAT_MODEL),
    ("HuggingFaceTB/SmolVLM-256M-Instruct", "weftline/tests/data/vision/qwen3vl/hf"),
    ("photo.jpg", "weftline/tests/data/vision/tiny.png"),
    ("sentence-transformers/all-MiniLM-L6-v2", "engine/tests/data/tiny-encoders/bert/hf"),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "engine/tests/data/tiny-encoders/bert-reranker/hf"),
];

include!(concat!(env!("OUT_DIR"), "/examples.rs"));

fn run(example: impl Future<Output = Outcome>) {
    in_sandbox(|| futures_lite::future::block_on(example).unwrap());
}

/// Checks that `example` answers on the socket that it is given. It goes on serving until the process ends.
fn run_server(example: fn(TcpListener) -> Outcome) {
    in_sandbox(|| {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/health", socket.local_addr().unwrap());
        thread::spawn(move || example(socket).unwrap());
        let client = ureq::Agent::config_builder().proxy(None).build().new_agent();
        assert_eq!(client.get(url).call().unwrap().status(), 200);
    });
}

/// Runs `test` in a working folder that has every file that the examples read.
fn in_sandbox(test: impl FnOnce()) {
    // A process has one working folder, so the tests take turns.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = tempfile::tempdir().unwrap();
    env::set_current_dir(&folder).unwrap();
    for (name, stand_in) in STAND_INS {
        fs::create_dir_all(Path::new(name).parent().unwrap()).unwrap();
        symlink(Path::new(CRATES).join(stand_in), name).unwrap();
    }
    fs::create_dir("heads").unwrap();
    fs::write("heads/damaged.bin", blank_head()).unwrap();
    test();
}

/// The file of a head whose weights are all zero.
fn blank_head() -> Vec<u8> {
    let header = format!(r#"{{"headDim": 1, "hiddenSize": {HIDDEN_SIZE}, "temperature": 1}}"#);
    // The query and the key each have a row of f16 weights, and a bias.
    let weights = [0; 2 * 2 * (HIDDEN_SIZE + 1)];
    [&(header.len() as u32).to_le_bytes(), header.as_bytes(), &weights].concat()
}
