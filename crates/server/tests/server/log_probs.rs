//! Log-probabilities have one entry for each token of the text, however the reply ends.

use serde_json::{Value, json};

use crate::rig::{CONTEXT, Rig};

/// The choice of a completion with log-probabilities and `fields`, after checking that its stream has the same
/// tokens. The bias makes `token` the only one that the model writes, if it is given.
fn complete(rig: &Rig, token: Option<u32>, fields: Value) -> Value {
    let mut request = json!({"prompt": "Once", "logprobs": 1, "temperature": 0, "max_tokens": 12});
    if let Some(token) = token {
        request["logit_bias"] = json!({token.to_string(): 100});
    }
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let choice = rig.ask("POST /v1/completions", &request).json()["choices"][0].take();

    request["stream"] = true.into();
    let chunks = rig.ask("POST /v1/completions", &request).chunks();
    let streamed = chunks.iter().filter_map(|chunk| chunk["choices"][0]["logprobs"]["tokens"].as_array());
    assert_eq!(streamed.flatten().cloned().collect::<Value>(), choice["logprobs"]["tokens"]);
    choice
}

fn entries(choice: &Value) -> usize {
    choice["logprobs"]["tokens"].as_array().unwrap().len()
}

#[test]
fn eos_has_an_entry_only_where_it_is_ignored() {
    let rig = Rig::new();
    let eos = rig.model.tokenizer().eos();
    assert_eq!(entries(&complete(&rig, eos, json!({}))), 0);
    let ignored = complete(&rig, eos, json!({"ignore_eos": true}));
    assert_eq!(ignored["logprobs"]["text_offset"], json!(vec![0; 12]));
    assert_eq!(entries(&complete(&rig, eos, json!({"ignore_eos": true, "stop_token_ids": [eos]}))), 0);
}

#[test]
fn stop_tokens_and_stop_strings_have_no_entries() {
    let rig = Rig::new();
    let [seven, eight] = ["7", "8"].map(|digit| rig.model.tokenizer().encode(digit)[0]);
    // The penalty makes the model write 7 and then 8.
    let bias = json!({seven.to_string(): 100, eight.to_string(): 90});
    let ending_with = |name: &str, stop: Value| {
        let choice = complete(&rig, None, json!({"logit_bias": bias, "repeat_penalty": 2, name: stop}));
        (choice["text"].clone(), choice["logprobs"]["tokens"].clone())
    };
    assert_eq!(ending_with("stop_token_ids", json!([eight])), (json!("7"), json!(["7"])));
    assert_eq!(ending_with("stop", json!("8")), (json!("7"), json!(["7"])));
    assert_eq!(ending_with("stop", json!("78")), (json!(""), json!([])));

    let unmatched = complete(&rig, Some(seven), json!({"stop": "779"}));
    assert_eq!(unmatched["logprobs"]["text_offset"], json!(Vec::from_iter(0..12)));
}

#[test]
fn an_echoed_prompt_has_the_log_probs_of_its_logits() {
    let rig = Rig::new();
    let text = "Once é, the end";
    let ids = rig.model.tokenizer().encode(text);
    let positions = Vec::from_iter(0..ids.len() as u32 - 1);
    let logits = rig.model.readout(&ids, &positions).unwrap().logits;

    for prompt in [json!(text), json!(ids)] {
        let choice =
            complete(&rig, None, json!({"prompt": prompt, "echo": true, "logprobs": 20, "max_tokens": 0}));
        assert_eq!(choice["text"], text);
        assert_eq!(entries(&choice), ids.len());
        let found = &choice["logprobs"];
        assert!(found["token_logprobs"][0].is_null() && found["top_logprobs"][0].is_null());
        for (position, row) in logits.iter().enumerate() {
            let row: Vec<f64> = row.iter().map(|&logit| logit.into()).collect();
            let normalizer = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            let score = found["token_logprobs"][position + 1].as_f64().unwrap();
            assert!((score - (row[ids[position + 1] as usize] - normalizer)).abs() < 1e-4);

            let top = found["top_logprobs"][position + 1].as_object().unwrap().values();
            let best = top.map(|value| value.as_f64().unwrap()).fold(f64::MIN, f64::max);
            assert!((best - (row.iter().copied().fold(f64::MIN, f64::max) - normalizer)).abs() < 1e-4);
        }
    }
}

#[test]
fn offsets_run_through_the_echo_and_the_reply() {
    let rig = Rig::new();
    let seven = rig.model.tokenizer().encode("7")[0];
    for prompt in [json!("1é2"), json!(rig.model.tokenizer().encode("1é2"))] {
        let choice = complete(&rig, Some(seven), json!({"prompt": prompt, "echo": true, "max_tokens": 2}));
        assert_eq!(choice["text"], "1é277");
        assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 1, 2, 3, 4]));
    }
}

#[test]
fn the_last_entry_after_an_echo_is_a_generated_token_even_if_that_is_eos() {
    let rig = Rig::new();
    let eos = rig.model.tokenizer().eos();
    let choice = complete(&rig, eos, json!({"prompt": "12", "echo": true, "max_tokens": 1}));
    assert_eq!(choice["logprobs"]["tokens"], json!(["1", "2", "<|endoftext|>"]));
    let full = json!({"prompt": vec![5; CONTEXT as usize], "echo": true, "logprobs": 1, "max_tokens": 1});
    assert_eq!(rig.ask("POST /v1/completions", &full).failure(), "400 context_length_exceeded");
}

#[test]
fn each_choice_of_a_list_has_its_own_prompt_which_is_computed_once() {
    let rig = Rig::new();
    let request = json!({"prompt": ["7".repeat(200), "1", "123"], "n": 2, "echo": true, "logprobs": 0, "max_tokens": 1});
    let response = rig.ask("POST /v1/completions", &request).json();
    let lengths: Vec<usize> = response["choices"].as_array().unwrap().iter().map(entries).collect();
    assert_eq!(lengths, [201, 201, 2, 2, 4, 4]);
    assert!(response["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(150), "{response}");
}

#[test]
fn too_many_log_probs_of_prompts_are_refused() {
    let request = json!({"prompt": vec![5; 4000], "n": 7, "echo": true, "logprobs": 20});
    assert_eq!(Rig::new().ask("POST /v1/completions", &request).json()["error"]["param"], "echo");
}
