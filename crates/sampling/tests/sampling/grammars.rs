//! The limits on a grammar's size and on the work for one mask.

use serde_json::{Value, json};
use weftline_sampling::{Error, Grammar, GrammarCompiler, Matcher, TokenBytes};

const EOS: u32 = 128;

/// Compiles for a vocabulary that has a token for each ASCII character, and then EOS.
fn compile(grammar: &Grammar) -> Result<Matcher, Error> {
    let ascii: Vec<u8> = (0..128).collect();
    let tokens = ascii.chunks(1).map(TokenBytes::Text).chain([TokenBytes::Special(b"<eos>")]);
    GrammarCompiler::new(tokens, &[EOS])?.compile(grammar)
}

fn allows(matcher: &mut Matcher, token: u32) -> Result<bool, Error> {
    Ok(matcher.mask()?[token as usize / 32] >> (token % 32) & 1 == 1)
}

/// Feeds `text` to `matcher`, and asserts that the grammar allows it and may end there.
fn follow(matcher: &mut Matcher, text: &str) -> Result<(), Error> {
    for token in text.bytes().map(u32::from) {
        assert!(allows(matcher, token)?);
        matcher.accept(token)?;
    }
    assert!(allows(matcher, EOS)?);
    Ok(())
}

fn object_schema(properties: usize, are_required: bool) -> Grammar {
    let names = (0..properties).map(|index| format!("p{index}"));
    let properties: Value = names.clone().map(|name| (name, json!({"type": "integer"}))).collect();
    let required: Vec<String> = names.filter(|_| are_required).collect();
    Grammar::JsonSchema(json!({"type": "object", "properties": properties, "required": required}))
}

#[test]
fn an_ambiguous_grammar_fails_at_the_limit_on_work() {
    let mut matcher = compile(&Grammar::Lark("start: e\ne: e e | /[a-z ]/".into())).unwrap();
    follow(&mut matcher, &"a".repeat(200)).unwrap();
    let error = follow(&mut matcher, &"a".repeat(100)).unwrap_err();
    assert!(error.to_string().contains("limit on the work for one token"), "{error}");
    assert!(matcher.mask().is_err());
}

#[test]
fn right_recursion_has_room_for_about_500_items() {
    let mut matcher = compile(&Grammar::Lark("start: list\nlist: /[a-z]/ list | /[a-z]/".into())).unwrap();
    follow(&mut matcher, &"a".repeat(480)).unwrap();
    assert!(follow(&mut matcher, &"a".repeat(100)).is_err());
}

#[test]
fn long_texts_and_wide_rules_stay_within_the_limit_on_work() {
    let mut list = compile(&Grammar::Lark("start: e\ne: e /[a-z ]/ | /[a-z ]/".into())).unwrap();
    follow(&mut list, &"a".repeat(5000)).unwrap();

    let words: Vec<String> = (0..1500).map(|index| format!("\"w{index}.\"")).collect();
    let mut choice = compile(&Grammar::Lark(format!("start: {}", words.join("|")))).unwrap();
    follow(&mut choice, "w1499.").unwrap();
}

#[test]
fn large_schemas_are_enforced() {
    let mut optional = compile(&object_schema(450, false)).unwrap();
    follow(&mut optional, r#"{"p0":1,"p449":2}"#).unwrap();

    let whole: Value = (0..3000).map(|index| (format!("p{index}"), 7)).collect();
    let mut required = compile(&object_schema(3000, true)).unwrap();
    follow(&mut required, &whole.to_string()).unwrap();
}

#[test]
fn oversized_grammars_are_refused() {
    let names: Vec<String> = (0..4000).map(|index| index.to_string()).collect();
    let cases = [
        (object_schema(3000, false), "1000 optional properties in a row"),
        (object_schema(5001, true), "5000 properties in one object"),
        (Grammar::JsonSchema(json!({"anyOf": vec![json!({"required": names}); 8]})), "30000 properties"),
        (Grammar::Regex(".".repeat(2 << 20)), "1048576 bytes"),
        (Grammar::Lark(format!("start: {}a", "a|".repeat(100_001))), "100000 alternatives"),
    ];
    for (grammar, limit) in cases {
        let composed = Grammar::Composed("start: @part_0".into(), vec![grammar.clone()]);
        for grammar in [grammar, composed] {
            let error = compile(&grammar).unwrap_err().to_string();
            assert!(error.contains(limit), "{error}");
        }
    }
}

#[test]
fn clones_of_a_matcher_follow_their_own_texts() {
    let mut first = compile(&Grammar::Regex("ab|cd".into())).unwrap();
    let mut second = first.clone();
    first.accept(b'a'.into()).unwrap();
    second.accept(b'c'.into()).unwrap();
    assert!(!allows(&mut first, b'd'.into()).unwrap());
    follow(&mut first, "b").unwrap();
    follow(&mut second, "d").unwrap();
}
