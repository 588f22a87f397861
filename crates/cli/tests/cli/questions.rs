//! Questions on the command line, and the columns of their labels.

use serde_json::json;

use crate::decisions::{MODEL, ask, sandbox};

#[test]
fn an_inline_question_is_the_question_of_a_file() {
    let sandbox = sandbox();
    let inline = |flags: &[&str]| sandbox.call(&format!("ask {MODEL} t.txt"), flags, "");
    sandbox.write("t.txt", "A lamp");
    for (flags, question) in [
        (&[][..], json!({"type": "noul"})),
        (&["--options", "b, a"], json!({"type": "choice", "criteria": {"b": null, "a": null}})),
        (&["--levels", "low,high"], json!({"type": "score", "criteria": ["low", "high"]})),
    ] {
        let mut questions = json!({"answer": question});
        questions["answer"]["instructions"] = "Is it?".into();
        sandbox.write("q.json", questions.to_string());
        let expected = ask(&sandbox, "t.txt").json();
        assert_eq!(inline(&[&["--question", "Is it?"], flags].concat()).json(), expected);
        assert_eq!(inline(&["--questions", &questions.to_string()]).json(), expected);
    }
    inline(&["--questions", "Is it?"]).assert_fails(2, "write --question");
    inline(&["--questions", "q.json", "--options", "a,b"]).assert_fails(2, "--options");
    inline(&[]).assert_fails(2, "--question");
}

#[test]
fn any_column_may_hold_the_labels() {
    let sandbox = sandbox();
    let question = json!({"type": "yes_no", "instructions": "?"});
    sandbox
        .write("q.json", json!({"Broken/lost?": question, "state": question, "late": question}).to_string());
    let rows: String = (0..20).map(|n| format!("{n}{}\n", ["a,y,y,y", "b,n,n,n"][n % 2])).collect();
    sandbox.write("e.csv", format!("text,Broken/lost?,state,Came late (y=1)\n{rows}"));
    let fit =
        |flags: &[&str]| sandbox.call(&format!("fit {MODEL} --questions q.json e.csv -o heads"), flags, "");
    fit(&[]).assert_fails(1, r#"`late`; choose --label-column from ["text","#);
    fit(&["--label-column", "state"]).assert_fails(2, "ID=NAME");
    fit(&["--label-column", "late=Came late (y=1)"]).text();

    assert!(sandbox.path("heads/Broken%2Flost%3F.bin").exists());
    sandbox.write("t.txt", "7a");
    let answers = &ask(&sandbox, "t.txt --heads heads").json()["answers"];
    assert!(["Broken/lost?", "state", "late"].iter().all(|id| answers[id]["method"] == "head"), "{answers}");

    for id in ["", "a%2Fb"] {
        sandbox.write("q.json", json!({id: question}).to_string());
        fit(&[]).assert_fails(1, "cannot be the name of a head's file");
    }
}
