//! A head, a profile and an interrupted output of an earlier release still work.

use serde_json::Value;

use crate::decisions::lines;
use crate::support::Sandbox;

const ASK: &str = "ask llama.gguf -c 256 --chat-template-file chat.jinja --profile profile.json \
                   --questions questions.json documents.jsonl --heads broken.bin";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/stored"), ".");
    sandbox
}

fn lines_of(sandbox: &Sandbox, file: &str) -> Vec<Value> {
    lines(str::from_utf8(&sandbox.read(file)).unwrap())
}

#[test]
fn a_stored_head_and_profile_give_the_stored_answers() {
    let sandbox = sandbox();
    let outcome = sandbox.run(&format!("{ASK} --backend reference --output new.jsonl"));
    assert_eq!(outcome.status, 3, "{}", outcome.stderr);
    assert!(!outcome.stderr.contains("fit it again"), "{}", outcome.stderr);
    let found = lines_of(&sandbox, "new.jsonl");
    let stored = lines_of(&sandbox, "answers.jsonl");
    assert_eq!(found.len(), stored.len());
    for (found, stored) in found.iter().zip(&stored) {
        for key in ["id", "digest", "error", "usage"] {
            assert_eq!(found[key], stored[key], "{key}");
        }
        for pointer in ["/answers/broken/noul", "/answers/team/probabilities/sales", "/answers/anger/score"] {
            if let Some(expected) = stored.pointer(pointer) {
                let difference =
                    found.pointer(pointer).unwrap().as_f64().unwrap() - expected.as_f64().unwrap();
                assert!(difference.abs() < 1e-4, "{pointer}: {found}");
            }
        }
    }
}

#[test]
fn an_interrupted_output_of_an_earlier_release_is_continued_on_any_backend() {
    for backend in ["reference", "cpu"] {
        let sandbox = sandbox();
        let before = sandbox.read("interrupted.jsonl");
        let outcome = sandbox.run(&format!("{ASK} --backend {backend} --output interrupted.jsonl --resume"));
        assert!(outcome.stderr.contains("resuming after 4 of 8"), "{}", outcome.stderr);

        let whole_lines = before.iter().rposition(|&byte| byte == b'\n').unwrap();
        assert!(sandbox.read("interrupted.jsonl").starts_with(&before[..=whole_lines]));
        let digests =
            |file| lines_of(&sandbox, file).iter().map(|line| line["digest"].clone()).collect::<Vec<_>>();
        assert_eq!(digests("interrupted.jsonl"), digests("answers.jsonl"));
    }
}

#[test]
fn a_head_answers_a_changed_question_only_if_the_question_names_it() {
    let sandbox = sandbox();
    let ask = || sandbox.run(&format!("{ASK} --backend reference"));
    sandbox.write("questions.json", r#"{"broken": {"type": "noul", "instructions": "Whole?"}}"#);
    ask().assert_fails(1, r#"fitted with question "Broken?", not "Whole?""#);

    sandbox.write(
        "questions.json",
        r#"{"broken": {"type": "noul", "instructions": "Whole?", "head": "broken"}}"#,
    );
    let outcome = ask();
    assert_eq!(lines(&outcome.stdout)[0]["answers"]["broken"]["method"], "head");
    assert!(outcome.stderr.contains("fit it again"), "{}", outcome.stderr);
}
