//! A real model against transformers in float32, on the same token ids.

use serde_json::Value;
use weftline::decide::Request;
use weftline::{BackendKind, Model};

use super::assert_close;

#[test]
fn probabilities_match_transformers() {
    let recorded: Value = serde_json::from_str(include_str!("../../data/smollm2-decisions.json")).unwrap();
    let request = Request::from_value(recorded["request"].clone()).unwrap();
    let model =
        Model::builder().backend(BackendKind::Cpu).open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let prompts = model.decider().prompts(&request).unwrap();
    for (id, answer) in model.ask(&request).unwrap().answers.iter() {
        let expected = &recorded["expected"][id];
        assert_eq!(serde_json::json!(prompts[id].ids), expected["ids"], "{id}");
        let probabilities: Vec<f64> = serde_json::from_value(expected["probabilities"].clone()).unwrap();
        assert_close(&answer.probabilities(), &probabilities, 0.01);
        assert_close(&[answer.label_mass.unwrap()], &[expected["label_mass"].as_f64().unwrap()], 0.01);
    }
}
