//! `ask --output FILE.csv`.

use crate::decisions::{ask, lines, sandbox};
use crate::support::Sandbox;

pub fn read_table(sandbox: &Sandbox, file: &str) -> Vec<Vec<String>> {
    let mut options = csv::ReaderBuilder::new();
    options.has_headers(false).delimiter(if file.ends_with(".tsv") { b'\t' } else { b',' });
    options.from_path(sandbox.path(file)).unwrap().deserialize().map(Result::unwrap).collect()
}

#[test]
fn a_table_has_the_inputs_columns_and_then_the_answers() {
    let sandbox = sandbox();
    let questions = r#"{"broken": {"type": "yes_no", "instructions": "Broken?"},
        "team": {"type": "choice", "criteria": ["a", "b"]}, "mood": {"type": "score", "criteria": ["low", "high"]}}"#;
    sandbox.write("q.json", questions);
    sandbox.write("t.csv", "id;note;text;note;team;;\n007;x;\"Café,\nnoir\";y;mine;;\n8;z;;;;;\n");
    let json = &lines(&ask(&sandbox, "t.csv").stdout)[0]["answers"];
    for file in ["out.csv", "out.tsv"] {
        assert_eq!(ask(&sandbox, &format!("t.csv -o {file}")).status, 3);
        assert!(sandbox.read(file).starts_with("\u{FEFF}id".as_bytes()));
        let [header, answered, failed] = &read_table(&sandbox, file)[..] else { panic!() };
        let answers =
            "broken broken_yes_probability team.1 team_probability mood mood_level mood_probability";
        assert_eq!(header.join(" "), format!("id note text note.1 team {answers} error digest"));
        assert_eq!(answered[..5], ["007", "x", "Café,\nnoir", "y", "mine"]);

        let yes = json["broken"]["noul"].as_f64().unwrap();
        assert_eq!(answered[5..7], [if yes > 0.5 { "yes" } else { "no" }, &format!("{yes:.6}")]);
        assert_eq!(json["team"]["choice"], answered[7]);
        assert_eq!(
            answered[8],
            format!("{:.6}", json["team"]["probabilities"][&answered[7]].as_f64().unwrap())
        );
        let level = json["mood"]["level"].as_u64().unwrap() as usize;
        assert_eq!(answered[9..11], [["low", "high"][level - 1], &level.to_string()]);
        assert!(failed[1] == "z" && failed[5..12].concat().is_empty() && failed[12].contains("has no text"));
    }
    for flags in ["-o out.xlsx", "-o out.xlsx --resume"] {
        ask(&sandbox, &format!("t.csv {flags}")).assert_fails(2, "name a .csv file");
    }
}

#[test]
fn a_record_that_cannot_be_read_keeps_its_input() {
    let sandbox = sandbox();
    sandbox.write("t.csv", "id,text,note\na,It broke, sadly,=x, y,,\nb,fine,z\n");
    sandbox.write("t.jsonl", "{\"text\": oops}\n[1, 2]\n");
    assert_eq!(ask(&sandbox, "t.csv t.jsonl -o out.csv").status, 3);
    let table = read_table(&sandbox, "out.csv");
    assert_eq!(table[1][..4], ["a", "It broke", " sadly,=x, y", ""]);
    assert!(table[1][5].contains("line 2 of t.csv has 7 cells") && table[2][5].is_empty(), "{table:?}");
    assert_eq!([&table[3][1], &table[4][1]], [r#"{"text": oops}"#, "[1,2]"]);
    assert!(ask(&sandbox, "t.csv t.jsonl -o out.csv --resume").stderr.contains("after 4 of 4"));

    assert_eq!(lines(&ask(&sandbox, "t.csv").stdout)[0]["id"], "a");
    sandbox.write("t.csv", "text,id\nIt broke, sadly,a\n");
    assert_eq!(lines(&ask(&sandbox, "t.csv").stdout)[0]["id"], 1);
}

#[test]
fn no_cell_becomes_a_formula_and_no_number_is_rounded() {
    let sandbox = sandbox();
    sandbox.write("q.json", r#"{"@q": {"type": "choice", "criteria": ["=a"]}}"#);
    let record =
        r#"{"id": 123456789012345678901234, "text": "=1+1", "+key": " @SUM(A1)", "n": -1.5, "m": "-1+A1"}"#;
    sandbox.write("t.jsonl", record);
    ask(&sandbox, "t.jsonl -o out.csv").text();
    let table = read_table(&sandbox, "out.csv");
    assert_eq!(table[0][..6], ["id", "text", "'+key", "n", "m", "'@q"]);
    assert_eq!(table[1][..6], ["123456789012345678901234", "'=1+1", "' @SUM(A1)", "-1.5", "'-1+A1", "'=a"]);
}

#[test]
fn a_cell_stays_whole_in_a_spreadsheet_that_splits_at_every_separator() {
    let sandbox = sandbox();
    sandbox.write("t.jsonl", r#"{"text": "a;=1", "b": "b,=1", "c": "c\t=1"}"#);
    for file in ["out.csv", "out.tsv"] {
        ask(&sandbox, &format!("t.jsonl -o {file}")).text();
        let table = String::from_utf8(sandbox.read(file)).unwrap();
        assert!(["\"a;=1\"", "\"b,=1\"", "\"c\t=1\""].iter().all(|cell| table.contains(cell)), "{table}");
    }
}

#[test]
fn a_table_is_resumed_from_wherever_it_was_cut() {
    let sandbox = sandbox();
    let input = "text,note\n\"one\n\"\"two\"\"\",a\n,b\nthree,c\n";
    sandbox.write("t.csv", input);
    let resume = || ask(&sandbox, "t.csv -o out.csv --resume");
    resume();
    let whole = String::from_utf8(sandbox.read("out.csv")).unwrap();
    let after = |text: &str| whole.find(text).unwrap() + text.len();
    for (cut, done) in [
        (3, 0),
        (after("digest\n"), 0),
        (after("one\n"), 0),
        (after("\n,b"), 1),
        (whole.len() - 1, 2),
        (whole.len(), 3),
    ] {
        sandbox.write("out.csv", &whole[..cut]);
        let outcome = resume();
        assert!(
            outcome.status == 3 && outcome.stderr.contains(&format!("after {done} of 3")),
            "{}",
            outcome.stderr
        );
        assert_eq!(sandbox.read("out.csv"), whole.as_bytes());
    }

    sandbox.write("t.csv", input.replace(",c", ",changed"));
    resume().assert_fails(1, "line 5 was not written for these");
    sandbox.write("out.csv", input);
    resume().assert_fails(1, "line 1 was not written for these");
    assert_eq!(sandbox.read("out.csv"), input.as_bytes());
}

#[test]
fn json_lines_that_an_earlier_release_wrote_under_a_tables_name_are_continued() {
    let sandbox = sandbox();
    sandbox.write("d.jsonl", "\"one\"\n\"two\"\n");
    sandbox.write("out.csv", "{\"id\":1,\"answers\":{},\"digest\":\"17980bfa77a2\"}\n");
    ask(&sandbox, "d.jsonl -o out.csv --resume").text();
    assert_eq!(lines(str::from_utf8(&sandbox.read("out.csv")).unwrap())[1]["id"], 2);
}
