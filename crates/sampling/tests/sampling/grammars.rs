//! The limits on a grammar's size and on the work for one mask.

use serde_json::{Value, json};
use weftline_sampling::{Error, Grammar, GrammarCompiler, Matcher, TokenBytes};

const EOS: u32 = 128;

/// A compiler for a vocabulary that has a token for each ASCII character, then EOS, and then `more` tokens.
pub fn compiler(more: &[&str]) -> GrammarCompiler {
    let ascii: Vec<u8> = (0..128).collect();
    let tokens = ascii.chunks(1).map(TokenBytes::Text).chain([TokenBytes::Special(b"<eos>")]);
    let more = more.iter().map(|token| TokenBytes::Text(token.as_bytes()));
    GrammarCompiler::new(tokens.chain(more), &[EOS]).unwrap()
}

pub fn compile(grammar: &Grammar) -> Result<Matcher, Error> {
    compiler(&[]).compile(grammar)
}

pub fn allows(matcher: &mut Matcher, token: u32) -> Result<bool, Error> {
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

/// Whether the masks allow `text` and its end.
pub fn accepts(matcher: &Matcher, text: &str) -> Result<bool, Error> {
    let mut matcher = matcher.clone();
    for token in text.bytes().map(u32::from) {
        if !allows(&mut matcher, token)? {
            return Ok(false);
        }
        matcher.accept(token)?;
    }
    allows(&mut matcher, EOS)
}

/// Asserts that the masks of `grammar` allow each text of `valid`, and none of `invalid`.
pub fn assert_language(grammar: &Grammar, valid: &[&str], invalid: &[&str]) {
    let matcher = compile(grammar).unwrap_or_else(|error| panic!("{grammar:?}: {error}"));
    for text in [valid, invalid].concat() {
        assert_eq!(accepts(&matcher, text), Ok(valid.contains(&text)), "{text} in {grammar:?}");
    }
}

fn object_schema(properties: usize, are_required: bool) -> Grammar {
    let names = (0..properties).map(|index| format!("p{index}"));
    let properties: Value = names.clone().map(|name| (name, json!({"type": "integer"}))).collect();
    let required: Vec<String> = names.filter(|_| are_required).collect();
    Grammar::JsonSchema(json!({"type": "object", "properties": properties, "required": required}))
}

#[test]
fn an_ambiguous_grammar_fails_at_the_limit_on_work() {
    // The work for a mask grows with the bytes in the vocabulary, so a long token reaches the limit soon.
    let long_token = EOS + 1;
    let grammar = Grammar::Lark("start: e\ne: e e | /[a-z ]/".into());
    let mut matcher = compiler(&[&"a".repeat(128)]).compile(&grammar).unwrap();
    assert!(allows(&mut matcher, long_token).unwrap());
    let outcome = (0..4).try_for_each(|_| {
        matcher.accept(long_token)?;
        matcher.mask().map(drop)
    });
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains("limit on the work for one token"), "{error}");
    assert!(matcher.mask().is_err());
}

#[test]
fn right_recursive_and_mildly_ambiguous_grammars_can_write_long_texts() {
    let list = Grammar::Lark("start: list\nlist: item \",\" list | item\nitem: /[a-z]/".into());
    follow(&mut compile(&list).unwrap(), &["a"; 1000].join(",")).unwrap();

    let words = Grammar::Lark("start: (word \" \"?)+\nword: letter+\nletter: /[a-z]/".into());
    follow(&mut compile(&words).unwrap(), &"a".repeat(400)).unwrap();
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
        (Grammar::JsonSchema(json!({"pattern": ".".repeat(2 << 20)})), "1048576 bytes of patterns"),
        (Grammar::JsonSchema(json!({"const": "a".repeat(5 << 20)})), "4194304 bytes"),
        (Grammar::JsonSchema(json!({"enum": vec![1; 500_000]})), "500000 values"),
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

#[test]
fn an_enum_of_over_a_mebibyte_is_enforced() {
    let names: Vec<String> =
        (0..40_000).map(|index| format!("a product with the number {index:05}")).collect();
    let grammar = Grammar::JsonSchema(json!({"enum": names}));
    assert!(grammar.source_len() > 1 << 20);
    follow(&mut compile(&grammar).unwrap(), r#""a product with the number 39999""#).unwrap();
}

#[test]
fn a_large_definition_counts_only_if_it_is_used() {
    let Grammar::JsonSchema(large) = object_schema(1200, false) else { unreachable!() };
    let definitions =
        json!({"large": large, "small": {"type": "integer"}, "alias": {"$ref": "#/$defs/large"}});
    let using =
        |name: &str| Grammar::JsonSchema(json!({"$ref": format!("#/$defs/{name}"), "$defs": definitions}));
    follow(&mut compile(&using("small")).unwrap(), "12").unwrap();

    let property_named_defs = Grammar::JsonSchema(json!({"properties": {"$defs": large}}));
    for grammar in [using("large"), using("alias"), using("%6Carge"), property_named_defs] {
        let error = compile(&grammar).unwrap_err().to_string();
        assert!(error.contains("1000 optional properties in a row"), "{error}");
    }
}

/// Schemas that each require a string to contain another letter.
fn letter_patterns(count: usize) -> Vec<Value> {
    ('a'..='z')
        .take(count)
        .map(|letter| json!({"type": "string", "pattern": format!(".*{letter}.*")}))
        .collect()
}

#[test]
fn patterns_are_limited_only_where_one_string_must_match_them_all() {
    let patterns = letter_patterns(16);
    let objects: Vec<Value> = patterns.iter().map(|pattern| json!({"properties": {"x": pattern}})).collect();
    for schema in [json!({"allOf": patterns}), json!({"allOf": objects})] {
        let error = compile(&Grammar::JsonSchema(schema)).unwrap_err().to_string();
        assert!(error.contains("12 patterns for one string"), "{error}");
    }
    let any = Grammar::JsonSchema(json!({"anyOf": patterns}));
    follow(&mut compile(&any).unwrap(), r#""p""#).unwrap();
}

#[test]
fn the_patterns_of_different_properties_do_not_add_up() {
    let property =
        |(index, pattern)| json!({"properties": {format!("p{index}"): {"properties": {"id": pattern}}}});
    let objects: Vec<Value> = letter_patterns(13).into_iter().enumerate().map(property).collect();
    let grammar = Grammar::JsonSchema(json!({"allOf": objects}));
    assert_language(&grammar, &[r#"{"p12":{"id":"m"}}"#], &[r#"{"p12":{"id":"a"}}"#]);
}

#[test]
fn lark_has_the_same_limit_on_the_patterns_of_one_string() {
    let patterns: Vec<String> = ('a'..='m').map(|letter| format!("/.*{letter}.*/")).collect();
    let (first, second) = patterns.split_at(6);
    let sources = [
        format!("start: A\nA: {}", patterns.join(" & ")),
        format!("start: A\nA: B & ({})\nB: {}", first.join(" & "), second.join(" & ")),
        format!("start: %json {}", json!({"allOf": letter_patterns(13)})),
    ];
    for source in sources {
        let error = compile(&Grammar::Lark(source)).unwrap_err().to_string();
        assert!(error.contains("12 patterns for one string"), "{error}");
    }
    let apart = format!("start: A \"&&&&&&&&&&&&&\"\nA: {} & /../", patterns.join(" & /../ | "));
    assert_language(&Grammar::Lark(apart), &["mm&&&&&&&&&&&&&"], &["zz&&&&&&&&&&&&&"]);
}

#[test]
fn a_cheap_compilation_leaves_costly_grammars_to_a_full_one() {
    let compiler = compiler(&[]);
    let mut cheap = compiler.compile_cheaply(&object_schema(20, false)).unwrap();
    follow(&mut cheap, r#"{"p0":1,"p19":2}"#).unwrap();

    let both =
        Grammar::JsonSchema(json!({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}));
    let long = Grammar::Regex((0..60_000).map(|index| format!("w{index}x")).collect::<Vec<_>>().join("|"));
    for (grammar, text) in [(both, r#""ab""#), (long, "w7x")] {
        assert_eq!(compiler.compile_cheaply(&grammar).unwrap_err(), Error::GrammarTooCostly);
        follow(&mut compiler.compile(&grammar).unwrap(), text).unwrap();
    }
}
