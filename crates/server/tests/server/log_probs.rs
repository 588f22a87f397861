//! Log-probabilities have one entry for each token of the text, however the reply ends.

use serde_json::{Value, json};

use crate::rig::Rig;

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
