//! The text of scripted replies.

use weftline_engine::{Error, Event, Finish, Reply, Request};
use weftline_gguf::Metadata;
use weftline_tokenize::Tokenizer;

use super::programs::Kind;
use super::rig::{Setup, greedy};

const CONTROL: [&str; 3] = ["<s>", "</s>", "<|eot_id|>"];

/// The reply to `A` when the model gives the tokens of `script`. It is the same on both kinds of device,
/// and its pieces join to its text.
fn reply(script: &[&str], options: impl Fn(Request) -> Request) -> Reply {
    let mut pieces = [&CONTROL[..], &["A"]].concat();
    for piece in script {
        pieces.extend((!pieces.contains(piece)).then_some(*piece));
    }
    let id = |piece: &&str| pieces.iter().position(|other| other == piece).unwrap() as u32;
    let kind = |piece: &&str| {
        if CONTROL.contains(piece) {
            3
        } else if piece.starts_with("<0x") {
            6
        } else {
            1
        }
    };
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.tokens", pieces.iter().map(ToString::to_string).collect::<Vec<_>>());
    metadata.insert("tokenizer.ggml.token_type", pieces.iter().map(kind).collect::<Vec<i32>>());
    metadata.insert("tokenizer.ggml.scores", vec![0_f32; pieces.len()]);
    metadata.insert("tokenizer.ggml.eos_token_id", 1_u32);
    let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();

    let [plain, overlapped] = [Setup::new(Kind::Dense), Setup::overlapping(Kind::Dense)].map(|setup| {
        let setup = Setup {
            vocabulary: pieces.len() as u32,
            ..setup.script(&script.iter().map(id).collect::<Vec<_>>())
        };
        let mut rig = setup.start_with(|builder| builder.tokenizer(tokenizer.clone())).unwrap();
        let generation = rig.engine.generate(options(greedy(vec![id(&"A")], script.len() as u32))).unwrap();
        let mut events: Vec<_> = rig.events(generation).into_iter().map(Result::unwrap).collect();
        let Some(Event::Done(reply)) = events.pop() else { panic!("no reply after {events:?}") };
        assert_eq!(events.iter().map(Event::text).collect::<String>(), reply.text);
        let ids = events
            .iter()
            .filter_map(|event| if let Event::Token(token) = event { Some(token.id) } else { None });
        assert_eq!(ids.collect::<Vec<_>>(), reply.ids);
        assert_eq!(reply.usage.generated_tokens as usize, reply.ids.len());
        reply
    });
    assert_eq!(
        (&plain.text, &plain.ids, &plain.finish),
        (&overlapped.text, &overlapped.ids, &overlapped.finish)
    );
    plain
}

#[test]
fn characters_are_whole_and_stray_bytes_are_replaced() {
    let script = ["<0xF0>", "<0x9F>", "<0xA6>", "<0x89>", "ok", "<0x80>", "▁go"];
    assert_eq!(reply(&script, |request| request).text, "🦉ok\u{FFFD} go");
    assert_eq!(reply(&script, |request| request.max_tokens(2)).text, "\u{FFFD}");
}

#[test]
fn the_first_space_is_kept() {
    assert_eq!(reply(&["▁red", "▁kite"], |request| request).text, " red kite");
}

#[test]
fn a_stop_string_may_span_tokens() {
    let reply = reply(&["a#", "#E", "NDb", "more", "more"], |request| request.stop(["##END"]));
    assert_eq!((&*reply.text, reply.ids.len(), reply.finish), ("a", 3, Finish::Stop("##END".into())));
}

#[test]
fn a_stop_string_may_name_a_special_token() {
    let script = ["one", "#", "<s>", "more"];
    for (stop, text) in [("<s>", "one#"), ("#<s>", "one")] {
        let reply = reply(&script, |request| request.stop([stop]));
        assert_eq!((&*reply.text, reply.ids.len(), reply.finish), (text, 3, Finish::Stop(stop.into())));
    }
    assert_eq!(reply(&script, |request| request.stop(["s>"])).text, "one#more");
}

#[test]
fn held_text_is_released_once_however_the_reply_ends() {
    let ended = reply(&["one", "▁pear", "</s>"], |request| request.stop(["pear tree"]));
    assert_eq!((&*ended.text, ended.finish), ("one pear", Finish::End));
    let cut = reply(&["one", "▁pear"], |request| request.stop(["pear tree"]));
    assert_eq!((&*cut.text, cut.finish), ("one pear", Finish::Length));
}

#[test]
fn an_end_of_turn_token_ends_the_reply_unless_ignored() {
    let script = ["hi", "<|eot_id|>", "more"];
    let ended = reply(&script, |request| request.show_tokens([2]));
    assert_eq!((&*ended.text, ended.ids, ended.finish), ("hi", vec![4, 2], Finish::End));
    assert_eq!(reply(&script, |request| request.ignore_eos(true)).text, "himore");
    assert_eq!(reply(&script, |request| request.ignore_eos(true).show_tokens([2])).text, "hi<|eot_id|>more");
}

#[test]
fn there_may_be_more_stop_tokens_than_a_slot_watches() {
    let mut rig = Setup::overlapping(Kind::Hybrid).script(&[23, 22, 19, 21]).start();
    let reply = rig.reply(greedy(vec![0], 50).stop_tokens(0..20)).unwrap();
    assert_eq!((reply.ids, reply.finish), (vec![23, 22, 19], Finish::End));
}

#[test]
fn stop_strings_are_refused_without_a_tokenizer() {
    let mut rig = Setup::new(Kind::Dense).script(&[1]).start();
    assert!(matches!(rig.reply(greedy(vec![0], 5).stop(["x"])), Err(Error::Invalid(_))));
}
