//! Grammars in llama.cpp's GBNF.

use weftline_sampling::Grammar;

use crate::grammars::{accepts, allows, assert_language, compile, compiler};

fn gbnf(source: &str) -> Grammar {
    Grammar::Lark(source.into())
}

const NESTED_LISTS: &str = r#"
# Lists of words and quoted texts.
root ::= "(" gap (
    entry ("," gap entry)*  # no final comma
  )? ")" gap
entry ::= root | [a-z]+ "s" |
  quoted-text
quoted-text ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
gap ::= | " " [ \t]{0,2}
"#;

#[test]
fn each_construct_has_its_meaning() {
    let cases: [(&str, &[&str], &[&str]); 9] = [
        (r#"root ::= [a-z]+ "s""#, &["cats", "ss"], &["s", "cat"]),
        (r#"root ::= "a"{2} "b"{1,} "c"{ 0, 2 } "d"{0}"#, &["aab", "aabbbcc"], &["ab", "aabccc", "aabd"]),
        (r#"root ::= "ab"+? | "c""#, &["", "abab", "c"], &["abb"]),
        (r#"root ::= [^\x00-\x60\]] [+-] . "\u0041/#\n""#, &["a-\nA/#\n"], &["A-xA/#\n", "a,xA/#\n"]),
        ("\u{feff}root ::= Word_1\r\nWord_1 ::= \"a\" # end\r\nunused ::= unused\r\n", &["a"], &[""]),
        (r#"root ::= "a" root "b" | "#, &["", "aabb"], &["aab"]),
        (r#"root ::= root "+" [0-9] | "ab" | "a" "bc""#, &["ab+1+2", "abc+1"], &["a"]),
        (r#"root ::= "(" root{2,} ")" | "x"{1,2}"#, &["(xx)", "(x(xx)x)"], &["(x)"]),
        (NESTED_LISTS, &[r#"( cats,("a\"b", ()) )"#], &["(cat)", "(cats,)", "(    )"]),
    ];
    for (source, valid, invalid) in cases {
        assert_language(&gbnf(source), valid, invalid);
    }
    let deep = format!("root ::= {}{}", r#"("x" "#.repeat(100), ")?".repeat(100));
    assert_language(&gbnf(&deep), &[&"x".repeat(100)], &[&"x".repeat(101)]);
    assert_language(&gbnf(r#"start: "root ::= a""#), &["root ::= a"], &["a"]);
}

#[test]
fn the_choice_of_terminals_does_not_change_the_language() {
    // Each piece comes with all its texts of up to five characters.
    let pieces: [(&str, &[&str]); 7] = [
        (r#""a""#, &["a"]),
        (r#""ab""#, &["ab"]),
        (r#""b"?"#, &["", "b"]),
        (r#"("a" | "abb")"#, &["a", "abb"]),
        (r#""ba"*"#, &["", "ba", "baba"]),
        (r#"[ab]{2}"#, &["aa", "ab", "ba", "bb"]),
        (r#"("b" "a"{0,2})"#, &["b", "ba", "baa"]),
    ];
    for (left, left_texts) in pieces {
        for (right, right_texts) in pieces {
            for (other, other_texts) in pieces {
                let source = format!("root ::= {left} {right} | {other} \"b\" | \"(\" root \")\"");
                let pairs =
                    left_texts.iter().flat_map(|a| right_texts.iter().map(move |b| format!("({a}{b})")));
                let texts: Vec<String> = pairs.chain(other_texts.iter().map(|a| format!("({a}b)"))).collect();
                let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
                assert_language(&gbnf(&source), &texts, &["(aaaaa)"]);
            }
        }
    }
}

#[test]
fn tokens_are_matched_by_name_or_id() {
    let [open, close, hiragana] = [129, 130, 131];
    let compiler = compiler(&["<a>", "</a>", "ぁ"]);
    let mut matcher = compiler.compile(&gbnf("root ::= <a> !</a>* <[130]> [ぁ-ゟ]")).unwrap();
    assert!(!allows(&mut matcher, b'<'.into()).unwrap());
    for token in [open, b'x'.into(), close] {
        assert!(allows(&mut matcher, token).unwrap());
        matcher.accept(token).unwrap();
    }
    assert!(allows(&mut matcher, hiragana).unwrap() && !allows(&mut matcher, b'x'.into()).unwrap());
}

#[test]
fn a_recursive_grammar_stays_within_the_limit_on_work_for_a_large_vocabulary() {
    let alphabet = b"eeettaaoinsshrdlucmpgb  ,.(\"_1";
    let word = |index: u64| -> String {
        let hash = index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
        let letters = hash.iter().map(|&byte| char::from(alphabet[usize::from(byte) % alphabet.len()]));
        letters.take(3 + index as usize % 6).collect()
    };
    let words: std::collections::BTreeSet<String> = (0..200_000).map(word).collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let matcher = compiler(&words).compile(&gbnf(NESTED_LISTS)).unwrap();
    assert_eq!(accepts(&matcher, r#"(cats, "a b")"#), Ok(true));
}

#[test]
fn errors_name_the_line() {
    let cases = [
        ("b ::= missing", "the rule `missing` is not defined"),
        ("b ::= \"open", "is not closed"),
        ("b ::= (\"x\"\nc ::= b", "`(` is not closed"),
        ("b ::= \"x\")", "expected a rule"),
        ("b ::= [z-a]", "ends before it starts"),
        ("b ::= \"\\q\"", "unknown escape"),
        ("b ::= \"x\"{3,2}", "`{m,n}`"),
        ("b ::= * \"x\"", "expected a string"),
        ("b ::= <none>", "no such token"),
    ];
    for (rule, problem) in cases {
        let error = compile(&gbnf(&format!("root ::= b\n\n{rule}"))).unwrap_err().to_string();
        assert!(error.contains("GBNF line 3") && error.contains(problem), "{error}");
    }
    assert!(compile(&gbnf("a ::= \"x\"")).unwrap_err().to_string().contains("`root`"));
}
