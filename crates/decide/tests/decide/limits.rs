//! Input that exceeds a limit is refused within the memory cap.

use serde_json::{Value, json};
use weftline_decide::{Clip, EmbedRequest, Head, Profile, Question, Request, ScanRequest, wait};
use weftline_engine::BuildOptions;
use weftline_testkit::assert_refused;

use crate::{RULE, decider, decider_with, head_file, head_header, profile};

fn changed(mut json: Value, pointer: &str, value: impl Into<Value>) -> Value {
    *json.pointer_mut(pointer).unwrap() = value.into();
    json
}

#[test]
fn a_head_and_a_profile_are_bounded() {
    let head = |pointer, value: Value| Head::from_bytes(&head_file(&changed(head_header(), pointer, value)));
    assert_refused("over the limit of 1048576", || head("/model", vec![0; 1 << 19].into()));
    assert_refused("over the limit of 16777216", || head("/headDim", (1 << 20).into()));

    let read = |pointer, text: String| Profile::from_json(&changed(profile(), pointer, text).to_string());
    assert_refused("over the limit of 65536", || read("/name", "a".repeat(1 << 16)));
    assert_refused("over 1024 bytes", || read("/score/described", "a".repeat(1025)));
    assert_refused("{label} more than 4 times", || read("/choice/option", "{label}".repeat(5)));
}

#[test]
fn a_request_is_bounded() {
    assert_refused("recursion limit", || Request::from_json(&"[".repeat(100_000)));

    // A path of 4 MB is not spelled out for each of the keys below it.
    let below: Value = (0..200_000).map(|key| (key.to_string(), 0)).collect();
    let text = json!({"state": {"k".repeat(4 << 20): below}}).to_string();
    assert_refused("`questions` is missing", || Request::from_json(&text));
}

#[test]
fn the_prompts_of_a_request_are_bounded_together() {
    let ask = |request: Request, id: u32| request.question(id.to_string(), Question::yes_no("?"));
    let request = (0..1000).fold(Request::new("-".repeat(200 * RULE)), ask);
    assert_refused("bytes of prompts", || decider().prompts(&request));
}

#[test]
fn a_prompt_far_past_the_context_is_refused_without_a_full_count() {
    let decider = decider();
    let long = "a".repeat(16 << 20);
    let ask = |state: &str, question: &str| Request::new(state).question("q", Question::yes_no(question));
    assert_refused("far more tokens than the 256", || decider.prompts(&ask(&long, "?")));
    assert_refused("leave no room", || decider.prompts(&ask("a", &long).clip(Clip::ToContext)));
    assert_refused("`question` takes more", || wait(decider.scan(&ScanRequest::new("a", &*long))));
    assert!(decider.prompts(&ask(&long[..100_000], "?").clip(Clip::ToContext)).is_ok());
}

#[test]
fn an_endless_engine_takes_only_what_it_keeps() {
    let decider = decider_with(BuildOptions::default().endless(true).context(64));
    let text = "a".repeat(100);
    let request = Request::new(&*text).question("q", Question::yes_no("?"));
    assert_refused("the context holds 64", || wait(decider.ask(&request)));
    assert_refused("the context holds 64", || wait(decider.embed(&EmbedRequest::new([&text]))));
    assert!(wait(decider.ask(&request.clip(Clip::ToContext))).unwrap().clipped.is_some());
    let windows = wait(decider.scan(&ScanRequest::new(text, "?"))).unwrap().windows;
    assert!(windows.len() > 1 && windows.iter().all(|window| window.end - window.start < 64));
}
