//! Folding of roles for strict templates.

use weftline_chat::{ChatRequest, Error, Message, Role, Template};

use crate::{render, tokenizer};

/// Prints every message, after refusing any for which `objection` holds.
fn strict(objection: &str) -> String {
    let check = format!("{{% if {objection} %}}{{{{ raise_exception('Bad ' + m.role) }}}}{{% endif %}}");
    format!("{{% for m in messages %}}{check}{{{{ m.role }}}}({{{{ m.content }}}}){{% endfor %}}")
}

fn conversation() -> [Message; 5] {
    [
        Message::system("S"),
        Message::new(Role::Developer, "D"),
        Message::user("U"),
        Message::system("T"),
        Message::user("V"),
    ]
}

#[test]
fn roles_are_folded_no_more_than_needed_and_the_prefix_stays() {
    let cases = [
        ("false", "system(S)system(D)user(U)system(T)user(V)"),
        ("m.role == 'system' and not loop.first", "system(S\n\nD)user(U)user(T\n\nV)"),
        ("loop.index > 2", "system(S\n\nD)user(U\n\nT\n\nV)"),
        ("m.role == 'system'", "user(S\n\nD\n\nU\n\nT\n\nV)"),
    ];
    for (objection, expected) in cases {
        assert_eq!(render(&strict(objection), &ChatRequest::new(conversation())).unwrap(), expected);
        let earlier =
            render(&strict(objection), &ChatRequest::new(conversation().into_iter().take(3))).unwrap();
        assert!(expected.starts_with(earlier.trim_end_matches(')')), "{earlier}");
    }
}

#[test]
fn a_template_that_knows_developers_sees_them() {
    let text = render(&strict("m.role == 'developer' and false"), &ChatRequest::new(conversation())).unwrap();
    assert!(text.starts_with("system(S)developer(D)"), "{text}");
}

#[test]
fn what_folding_cannot_mend_is_refused() {
    let request = ChatRequest::new([Message::user("U"), Message::tool("1", "R")]);
    assert!(
        matches!(render(&strict("m.role == 'tool'"), &request), Err(Error::Refused(message)) if message == "Bad tool")
    );
}

#[test]
fn instructions_that_a_template_would_drop_are_folded() {
    let cases = [
        ("true", "system(S)system(D)user(U)system(T)user(V)"),
        ("m.role != 'system' or loop.first", "system(S\n\nD)user(U)user(T\n\nV)"),
    ];
    for (shows, expected) in cases {
        let line = "{{ m.role }}({{ m.content }})";
        let source = format!("{{% for m in messages %}}{{% if {shows} %}}{line}{{% endif %}}{{% endfor %}}");
        let request = ChatRequest::new(conversation());
        let turn = Template::new(&source).unwrap().turn(&request, None, &tokenizer(&[], false)).unwrap();
        assert_eq!(turn.prompt.text(), expected);
    }
}
