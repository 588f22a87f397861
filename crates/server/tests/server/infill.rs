//! Fill in the middle, through `suffix` and through `/infill`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weftline::{Markers, Model};
use weftline_backend_cpu::Reference;
use weftline_server::Server;

use crate::rig::{Rig, write_model_with};

const QWEN_TOKENS: [&str; 5] =
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"];

fn tiny_llama() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/data/tiny-models/llama")
}

pub fn serve(path: &Path) -> (Rig, Model) {
    let model = Model::builder().custom_backend(Reference::new()).context(512).open(path).unwrap();
    (Rig::with(1, |_| Server::new(model.clone(), "coder")), model)
}

/// Serves the tiny Llama, with its last merges given up for the special tokens `names`.
fn serve_with_tokens(names: &[&str]) -> (Rig, Model) {
    let folder = tempfile::tempdir().unwrap();
    write_model_with(folder.path(), names);
    serve(folder.path())
}

fn encode(model: &Model, text: &str) -> Vec<u32> {
    model.tokenizer().encode_with(text, Markers::Anywhere).ids
}

/// A greedy completion and the length of its prompt. Only equal prompts give equal log-probabilities.
pub fn complete(rig: &Rig, mut request: Value) -> Value {
    request["temperature"] = 0.into();
    request["logprobs"] = 0.into();
    request["max_tokens"] = 1.into();
    request["ignore_eos"] = true.into();
    let response = rig.ask("POST /v1/completions", &request).json();
    let log_probs = &response["choices"][0]["logprobs"]["token_logprobs"];
    assert!(log_probs[0].is_number(), "{response}");
    json!([response["usage"]["prompt_tokens"], log_probs[0]])
}

#[test]
fn each_family_gets_its_own_order_of_tokens() {
    let deepseek = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"];
    let cases: [(&[&str], &str); 3] = [
        (&QWEN_TOKENS, "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"),
        (&deepseek, "<｜fim▁begin｜>a = <｜fim▁hole｜>\nb<｜fim▁end｜>"),
        (&["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]\nb[PREFIX]a = "),
    ];
    for (names, prompt) in cases {
        let (rig, model) = serve_with_tokens(names);
        let found = complete(&rig, json!({"prompt": "a = ", "suffix": "\nb"}));
        assert_eq!(found, complete(&rig, json!({"prompt": encode(&model, prompt)})), "{prompt}");
    }
}

#[test]
fn the_keys_of_a_gguf_file_name_the_tokens() {
    // The three keys and a filler are 160 bytes long, so the tensors stay aligned.
    let mut entries = Vec::new();
    let key = |name: &str| format!("tokenizer.ggml.fim_{name}_token_id");
    for (key, id) in [(key("pre"), 280u32), (key("suf"), 281), (key("mid"), 282), ("a.b".to_owned(), 0)] {
        const U32_TYPE: u32 = 4;
        entries.extend((key.len() as u64).to_le_bytes());
        entries.extend(key.bytes());
        entries.extend(U32_TYPE.to_le_bytes());
        entries.extend(id.to_le_bytes());
    }
    let mut file = fs::read(tiny_llama().join("model.gguf")).unwrap();
    let key_count = u64::from_le_bytes(file[16..24].try_into().unwrap()) + 4;
    file.splice(16..24, key_count.to_le_bytes().into_iter().chain(entries));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, file).unwrap();

    let (rig, model) = serve(&path);
    let ids = [vec![280], encode(&model, "a"), vec![281], encode(&model, "b"), vec![282]].concat();
    let ids = model.tokenizer().with_bos(ids);
    assert_eq!(complete(&rig, json!({"prompt": "a", "suffix": "b"})), complete(&rig, json!({"prompt": ids})));
}

#[test]
fn code_that_mentions_a_special_token_stays_text() {
    let (rig, model) = serve_with_tokens(&QWEN_TOKENS);
    let found = complete(&rig, json!({"prompt": "<|fim_middle|>", "suffix": "b"}));
    assert_eq!(found[0], model.tokenizer().encode("<|fim_middle|>").len() + 4);
}

#[test]
fn infill_answers_llama_vim_whole_and_streamed() {
    let (rig, model) = serve_with_tokens(&QWEN_TOKENS);
    let prompt = "<|repo_name|>project\n<|file_sep|>x.py\nimport y\n<|file_sep|>file\n\
                  <|fim_prefix|>a\nb = <|fim_suffix|>\nc<|fim_middle|>";
    let ids = encode(&model, prompt);
    let mut bans = json!({"1": -100});
    for name in QWEN_TOKENS {
        bans[encode(&model, name)[0].to_string()] = (-100).into();
    }
    let plain = json!({"prompt": ids, "temperature": 0, "max_tokens": 8, "logit_bias": bans});
    let expected = rig.ask("POST /v1/completions", &plain).json()["choices"][0]["text"].take();

    let mut request = json!({
        "input_prefix": "a\n", "prompt": "b = ", "input_suffix": "\nc",
        "input_extra": [{"filename": "x.py", "text": "import y\n", "time": [1, 2]}],
        "n_predict": 8, "n_indent": 0, "temperature": 0, "samplers": ["top_k", "top_p", "infill"],
        "cache_prompt": true, "t_max_prompt_ms": 500, "t_max_predict_ms": 500, "logit_bias": bans,
    });
    let whole = rig.ask("POST /infill", &request).json();
    assert_eq!([&whole["content"], &whole["stop_type"]], [&expected, &json!("limit")]);
    assert_eq!([&whole["tokens_evaluated"], &whole["tokens_predicted"]], [ids.len(), 8]);

    request["stream"] = true.into();
    let body = rig.ask("POST /infill", &request).body;
    let lines = body.lines().filter_map(|line| line.strip_prefix("data: "));
    let chunks: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(chunks.iter().map(|chunk| chunk["content"].as_str().unwrap()).collect::<String>(), expected);
    assert_eq!(chunks.iter().position(|chunk| chunk["stop"] == true), Some(chunks.len() - 1));

    request["stream"] = false.into();
    request["logit_bias"] = json!({encode(&model, "<|fim_prefix|>")[0].to_string(): 100});
    assert_eq!(rig.ask("POST /infill", &request).json()["stop_type"], "eos");
}

#[test]
fn a_model_without_the_tokens_says_so() {
    let rig = Rig::new();
    for (route, request) in [
        ("POST /v1/completions", json!({"prompt": "a", "suffix": "b"})),
        ("POST /infill", json!({"input_prefix": "a", "input_suffix": ""})),
    ] {
        let refusal = rig.ask(route, &request);
        assert_eq!(refusal.failure(), "400 unsupported_parameter");
        assert!(refusal.body.contains("no tokens to fill in the middle"), "{}", refusal.body);
    }
    assert_eq!(rig.ask("POST /v1/completions", &json!({"prompt": "a", "suffix": ""})).status, 200);
}
