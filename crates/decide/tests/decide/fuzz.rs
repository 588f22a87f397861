//! A damaged head, profile or request is refused, or else gives probabilities.

use serde_json::{Value, json};
use weftline_decide::{Decider, Error, Head, Profile, Request, Result, ScanRequest, wait};
use weftline_testkit::{fuzz, mutate};

use crate::{decider, head_file, head_header, profile};

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "{state}", "{options}", "{label}", "{decide}", "{", "noul", "choice", "score", "head", "logits", "both",
    "method", "criteria", "clip", "system", "question", "state", "mean", "é", "ÿ", " ", "A",
];

fn request() -> Value {
    json!({"state": "It broke.", "clip": 5, "questions": {
        "a": {"type": "noul", "instructions": "Bad?", "criteria": {"true": "it is"}, "method": "both"},
        "b": {"type": "choice", "criteria": {"x": null, "x y": "more", "z": 1}, "method": "both"},
        "c": {"type": "score", "criteria": ["l", "m", "h"], "cuts": {"head": [0, 1.5], "logits": [1.5, 2.5]}},
    }})
}

fn with_head(decider: Decider, file: &[u8]) -> Result<Decider> {
    let head = Head::from_bytes(file)?;
    assert_eq!(Head::from_bytes(&head.to_bytes())?.hidden_size(), head.hidden_size());
    decider.head("head", head.clone())?.head("head_score", head)
}

fn ask(decider: &Decider, request: &Value) -> Result<()> {
    for (id, answer) in wait(decider.ask(&Request::from_json(&request.to_string())?))?.answers.iter() {
        for answer in answer.logits.as_deref().into_iter().chain([answer]) {
            let probabilities = answer.probabilities();
            assert!((probabilities.iter().sum::<f64>() - 1.0).abs() < 1e-9, "{id}: {answer:?}");
            assert!(answer.outcome() < probabilities.len());
        }
    }
    Ok(())
}

/// Whether the call was answered. A refusal must come from this crate, which can name the field.
fn is_answered(outcome: Result<()>) -> bool {
    assert!(!matches!(outcome, Err(Error::Engine(_))), "{outcome:?}");
    outcome.is_ok()
}

#[test]
fn any_part_of_a_head_file_may_change() {
    let decider = decider();
    fuzz(600, |random| {
        let mut header = head_header();
        (0..random.u8(..3)).for_each(|_| mutate::json(random, &mut header, WORDS));
        let mut file = head_file(&header);
        (0..random.u8(..2)).for_each(|_| mutate::bytes(random, &mut file, usize::MAX));
        is_answered(with_head(decider.clone(), &file).and_then(|decider| ask(&decider, &request())))
    });
}

#[test]
fn any_value_of_a_profile_or_a_request_may_change() {
    let decider = with_head(decider(), &head_file(&head_header())).unwrap();
    fuzz(1500, |random| {
        let mut files = [profile(), request()];
        if random.u8(..4) == 0 {
            files[1]["state"] = json!("");
        }
        for _ in 0..random.u8(1..4) {
            let file = random.usize(..2);
            mutate::json(random, &mut files[file], WORDS);
        }
        let profile = Profile::from_json(&files[0].to_string());
        is_answered(profile.and_then(|profile| ask(&decider.clone().profile(profile), &files[1])))
    });
}

#[test]
fn any_value_of_a_scan_may_change() {
    let decider = decider();
    let scan =
        json!({"state": "It bröke twice.", "question": "Bad?", "window": 8, "overlap": 2, "threshold": 0.5});
    fuzz(1000, |random| {
        let mut body = scan.clone();
        (0..random.u8(1..3)).for_each(|_| mutate::json(random, &mut body, WORDS));
        is_answered(ScanRequest::from_value(body).and_then(|request| {
            let windows = wait(decider.scan(&request))?.windows;
            assert!(windows.iter().all(|it| request.state.get(it.start..it.end).is_some()));
            assert!(windows.iter().all(|it| (0.0..=1.0).contains(&it.probability)));
            Ok(())
        }))
    });
}

#[test]
fn an_empty_prompt_blames_the_state() {
    let mut bare = profile();
    bare["noul"] = json!({"prompt": "{state}"});
    let decider = decider().profile(Profile::from_json(&bare.to_string()).unwrap());
    let request = json!({"state": "", "questions": {"a": {"type": "noul"}}});
    assert_eq!(ask(&decider, &request).unwrap_err().field(), Some("state"));
}

#[test]
fn probabilities_sum_to_one_beside_a_huge_offset() {
    let mut header = head_header();
    header["score_offset"] = json!(1e308);
    ask(&with_head(decider(), &head_file(&header)).unwrap(), &request()).unwrap();
}
