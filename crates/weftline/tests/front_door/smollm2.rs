//! A real model, fetched by its name, against transformers' answers in float32.

use serde_json::Value;
use weftline::{BackendKind, Finish, Message, Model};

const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Reduced precision may choose the other token where the top two logits are closer than this.
const CLOSE_CALL: f64 = 0.1;

fn open(backend: BackendKind) -> Model {
    Model::builder().backend(backend).open(NAME).unwrap()
}

/// Checks replies against the recorded ones. On a backend that may be slow, only a full run checks them all.
pub fn assert_greedy_replies(backend: BackendKind) {
    let is_whole = backend == BackendKind::Cpu || weftline_testkit::is_full();
    let (cases, limit) = if is_whole { (usize::MAX, usize::MAX) } else { (1, 6) };
    let model = open(backend);
    let recorded: Vec<Value> = serde_json::from_str(include_str!("../data/smollm2-greedy.json")).unwrap();
    for case in recorded.iter().take(cases) {
        let ids = |key: &str| serde_json::from_value::<Vec<u32>>(case[key].clone()).unwrap();
        let margins = case["margins"].as_array().unwrap();
        let sure =
            margins.iter().take_while(|margin| margin.as_f64().unwrap() >= CLOSE_CALL).count().min(limit);

        let request = model.chat(case["prompt"].as_str().unwrap()).temperature(0.0).max_tokens(sure as u32);
        let generation = request.stream().unwrap();
        assert_eq!(generation.prompt_ids(), ids("prompt_ids"));
        let reply = generation.wait().unwrap();
        assert_eq!(reply.ids, ids("greedy_ids")[..sure], "{}", case["prompt"]);
        if sure == margins.len() {
            assert_eq!(reply.text, case["text"]);
        }
    }
}

#[test]
fn greedy_replies_match_on_the_cpu() {
    assert_greedy_replies(BackendKind::Cpu);
}

#[test]
fn greedy_replies_match_on_the_reference() {
    assert_greedy_replies(BackendKind::Reference);
}

#[test]
fn the_second_turn_reuses_the_first_and_answers_as_a_cold_model_does() {
    let model = open(BackendKind::Cpu);
    let mut history = vec![Message::user("What is the capital of France?")];
    let first = model.chat(&history).temperature(0.0).run().unwrap();
    assert_eq!((&first.finish, first.usage.cached_tokens), (&Finish::End, 0));

    history.extend([Message::assistant(&first.text), Message::user("And of Italy?")]);
    let ask = || model.chat(&history).temperature(0.0).max_tokens(7).run().unwrap();
    let warm = ask();
    // The EOS token was sampled, but never evaluated.
    assert_eq!(warm.usage.cached_tokens, first.usage.prompt_tokens + first.usage.generated_tokens - 1);
    assert!(warm.text.contains("Rome"), "{}", warm.text);

    model.clear_cache();
    let cold = ask();
    assert_eq!((cold.usage.cached_tokens, cold.ids), (0, warm.ids));
}
