//! The typed events that a protocol's encoder is given, without any of OpenAI's JSON.

use futures_lite::stream;
use serde_json::{Value, json};
use weftline::protocol::{
    CompletionEvent, CompletionInput, CompletionRequest, Encoder, FinishedChoice, ServedModel, TotalUsage,
};
use weftline::{ChatRequest, Message, Part};

use crate::rig::Rig;

/// Writes each event as a short text.
#[derive(Debug)]
struct Transcript;

impl Encoder for Transcript {
    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value> {
        let describe = |part: &Part| match part {
            Part::Reasoning(text) => json!(format!("reasoning {text}")),
            Part::Text(text) => json!(format!("text {text}")),
            other => panic!("{other:?}"),
        };
        match event {
            CompletionEvent::Started { choice, .. } => vec![json!(format!("started {choice}"))],
            CompletionEvent::Delta { parts, .. } => parts.iter().map(describe).collect(),
            CompletionEvent::Finished { reason, .. } => vec![json!(format!("{reason:?}"))],
            CompletionEvent::Usage(usage) => vec![json!(format!("{} tokens", usage.generated_tokens))],
        }
    }

    fn response(&self, _: Vec<FinishedChoice>, _: TotalUsage) -> Value {
        unreachable!("the request is streamed")
    }
}

fn request() -> CompletionRequest {
    let chat = ChatRequest::new([Message::user("Hi")]).thinking(true);
    CompletionRequest::new(CompletionInput::Chat(chat))
}

#[test]
fn an_encoder_is_given_the_events_in_order() {
    let rig = Rig::new();
    let mut request = request();
    request.sampling.bias = vec![(1, -100.0)];
    request.stop = vec!["3".into()];
    request.stream = true;
    request.stream_usage = true;
    rig.script("1</think>234");
    let prepared =
        ServedModel::new(rig.model.clone(), "tiny").prepare(request, Box::new(Transcript)).unwrap();
    let chunks: Vec<Value> = stream::block_on(prepared.start().unwrap()).map(Result::unwrap).collect();
    assert_eq!(chunks, ["started 0", "reasoning 1", "text 2", "StopString(\"3\")", "4 tokens"]);
}

#[test]
fn the_limits_hold_for_a_request_that_no_protocol_has_checked() {
    let rig = Rig::new();
    let served = ServedModel::new(rig.model.clone(), "tiny");
    let blamed = |change: fn(&mut CompletionRequest)| {
        let mut request = request();
        change(&mut request);
        served.prepare(request, Box::new(Transcript)).unwrap_err().param.unwrap()
    };
    assert_eq!(blamed(|request| request.n = 0), "n");
    assert_eq!(blamed(|request| request.stop = vec!["a".into(); 33]), "stop");
    assert_eq!(blamed(|request| request.log_probs = Some(21)), "top_logprobs");
}
