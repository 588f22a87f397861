use serde_json::{Value, json};
use weftline::decide::{Head, Method, Question, Request};

use super::{ask, head_file, tiny, with_heads};

#[test]
fn a_malformed_head_is_refused_with_its_fields_name() {
    let header = json!({"headDim": 2, "hiddenSize": 3, "temperature": 1});
    let fault = |bytes: &[u8]| Head::from_bytes(bytes).unwrap_err().field().unwrap().to_owned();
    let whole = head_file(&header, 16);
    let head = Head::from_bytes(&whole).unwrap();
    assert_eq!(Head::from_bytes(&head.to_bytes()).unwrap(), head);

    for (count, field) in [(5, "Wq"), (7, "bq"), (13, "Wk"), (15, "bk"), (17, "bk")] {
        assert_eq!(fault(&head_file(&header, count)), field);
    }
    assert_eq!([&whole[..3], &whole[..20], b"<!DOCTYPE html>"].map(fault), ["length"; 3]);
    assert_eq!(fault(&head_file(&json!([]), 16)), "header");
    assert_eq!(fault(&[&whole[..whole.len() - 2], &[0x00, 0x7C]].concat()), "bk");
    for (field, value) in [
        ("headDim", json!(0)),
        ("headDim", json!(u64::MAX)),
        ("hiddenSize", Value::Null),
        ("hiddenSize", json!(1.5)),
        ("temperature", json!(0)),
        ("temperature", json!("1")),
        ("score_offset", json!([])),
        ("marks", json!("middle")),
    ] {
        let mut header = header.clone();
        header[field] = value;
        assert_eq!(fault(&head_file(&header, 16)), field);
    }
    assert_eq!(tiny("llama").decider().head("head", head).unwrap_err().field(), Some("hiddenSize"));
}

#[test]
fn both_methods_give_the_heads_answer_with_the_other_inside() {
    let decider = with_heads(&tiny("llama"));
    let question = Question::choice("Which?", ["a", "b"]);
    let mut request = Request::new("A text");
    for (id, method) in [("both", Method::Both), ("by head", Method::Head), ("logits", Method::Logits)] {
        request = request.question(id, question.clone().method(method));
    }
    let answers = ask(&decider, &request).answers;
    super::assert_close(&answers["both"].probabilities(), &answers["by head"].probabilities(), 1e-3);
    let inner = answers["both"].logits.as_ref().unwrap();
    super::assert_close(&inner.probabilities(), &answers["logits"].probabilities(), 1e-3);
    assert!(answers["by head"].logits.is_none() && answers["by head"].label_mass.is_none());
}

#[test]
fn cuts_for_a_method_that_does_not_run_give_a_warning() {
    let decider = with_heads(&tiny("llama"));
    let warns = |method| {
        let question = Question::score("How?", ["a", "b"]).head_cuts([0.5]).method(method);
        let warnings = ask(&decider, &Request::new("A text").question("q", question)).warnings;
        warnings.iter().any(|warning| warning.contains("cuts"))
    };
    assert_eq!([Method::Logits, Method::Head, Method::Both].map(warns), [true, false, false]);
}
