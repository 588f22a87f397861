//! Tables and records are read as their authors meant them, or refused with the cause.

use std::path::Path;

use serde_json::{Value, json};

use crate::decisions::{MODEL, ask, lines, sandbox};
use crate::support::Sandbox;

/// Asserts that `file` gives the lines of a clean file with these texts, and the ids "1", "2" and so on.
#[track_caller]
fn assert_reads_as(sandbox: &Sandbox, file: &str, contents: impl AsRef<[u8]>, texts: &[&str]) {
    let record = |(index, text): (usize, &&str)| json!({"id": (index + 1).to_string(), "text": text});
    let clean: Vec<_> = texts.iter().enumerate().map(record).collect();
    sandbox.write("clean.json", json!(clean).to_string());
    sandbox.write(file, contents);
    assert_eq!(ask(sandbox, file).text(), ask(sandbox, "clean.json").text());
}

#[test]
fn a_csv_from_excel_for_windows_is_decoded() {
    let saved = b"id;text;price\r\n1;Caf\xE9 tr\xE8s bon;12,5\r\n2;It\x92s fine;3,0\r\n";
    assert_reads_as(&sandbox(), "t.csv", saved, &["Café très bon", "It’s fine"]);
}

#[test]
fn stray_quotes_in_a_tsv_are_text() {
    let sandbox = sandbox();
    let saved = "id\ttext\n1\t\"Never again, he said\n2\tfine\n3\tThe screen is 27\"\n4\tlast\n";
    let texts = ["\"Never again, he said", "fine", "The screen is 27\"", "last"];
    assert_reads_as(&sandbox, "t.tsv", saved, &texts);
    assert_reads_as(&sandbox, "t.tsv", "id\ttext\n1\t\"Great\" lamp\n", &["\"Great\" lamp"]);
    assert_reads_as(&sandbox, "t.tsv", "id\ttext\n1\t\"a \"\"b\"\"\nc\"\n", &["a \"b\"\nc"]);

    sandbox.write("t.tsv", "id\ttext\tnote\n1\t\"Never\n2\tfine\n3\t27\"\n");
    ask(&sandbox, "t.tsv").assert_fails(1, "line 2 of t.tsv opens a quote");
}

#[test]
fn quotes_that_enclose_no_cell_of_a_csv_are_text() {
    let sandbox = sandbox();
    let texts = [
        r#""Great" lamp"#,
        r#""Great" but "dim""#,
        r#""Oh, no" she said"#,
        r#"""Très" bon""#,
        r#""a \"b\"""#,
    ];
    for separator in [',', ';', '|'] {
        let row = |(index, text)| format!("\"x\" y{separator}{text}{separator}\"{}\"\n", index + 1_usize);
        let rows: String = texts.iter().enumerate().map(row).collect();
        assert_reads_as(&sandbox, "t.csv", format!("note{separator}text{separator}id\n{rows}"), &texts);
    }
    assert!(ask(&sandbox, "t.csv").stderr.contains("as text, the first on line 2"));
    assert_reads_as(&sandbox, "t.csv", "\"id\" ,\"text\"\n1,\"a,\nb\" \n", &["a,\nb "]);

    // The rows of this TSV differ in width, so its other quotes still enclose their cells.
    let saved = "id\ttext\tnote\n1\t\"Great\" lamp\n2\t\"a\nb\"\n";
    assert_reads_as(&sandbox, "t.tsv", saved, &[texts[0], "a\nb"]);
    sandbox.write("t.csv", texts.iter().fold("text".to_owned(), |table, text| table + "\n" + text));
    sandbox.write("clean.json", json!(texts).to_string());
    assert_eq!(ask(&sandbox, "t.csv").text(), ask(&sandbox, "clean.json").text());
}

#[test]
fn a_stray_quote_that_may_have_moved_cells_is_an_error() {
    let sandbox = sandbox();
    for (row, cause) in
        [(r#"1,"He said "hi", and left","#, "has 4 cells"), (r#"1,"Never,27" wide"#, "has 2 cells")]
    {
        sandbox.write("t.csv", format!("id,text,note\n{row}\n"));
        let error = lines(&ask(&sandbox, "t.csv").stdout)[0]["error"].to_string();
        assert!(error.contains(cause) && error.contains("double any quote"), "{error}");
    }
    for last_row in ["1,\"Never,5", "1,\"Never \"\"again\"\"", "1,\""] {
        sandbox.write("t.csv", format!("id,text,note\n{last_row}"));
        ask(&sandbox, "t.csv").assert_fails(1, "line 2 of t.csv opens a quote");
    }
}

#[test]
fn a_blank_last_column_does_not_hide_a_cell_too_many() {
    let sandbox = sandbox();
    sandbox.write("t.csv", "id,text,note\n1,good,\n2,It broke, sadly,\n3,bad,,\n");
    let found = lines(&ask(&sandbox, "t.csv").stdout);
    assert!(found[1]["error"].as_str().unwrap().contains("has 4 cells"), "{found:?}");
    assert!(found[0]["answers"].is_object() && found[2]["answers"].is_object(), "{found:?}");
    assert_reads_as(&sandbox, "t.csv", "id,text,note\n1,good,,\n2,bad,x,\n", &["good", "bad"]);
}

#[test]
fn only_columns_that_are_read_need_names_of_their_own() {
    let sandbox = sandbox();
    assert_reads_as(&sandbox, "t.csv", "id,text,note,Note\n1,good,a,b\n", &["good"]);
    sandbox.write("t.csv", "id,text,ID\n1,good,2\n");
    ask(&sandbox, "t.csv").assert_fails(1, "two columns named `id`");
    sandbox.write("t.csv", "text,broken,broken\ngood,yes,no\n");
    let fit = sandbox.run(&format!("fit {MODEL} --questions q.json t.csv -o heads"));
    fit.assert_fails(1, "two columns named `broken`");
}

#[test]
fn json_by_columns_or_with_indentation_gives_its_records() {
    let sandbox = sandbox();
    let by_columns = r#"{"id":{"3":"1","7":"2"},"text":{"3":"good","7":"bad"}}"#;
    assert_reads_as(&sandbox, "t.json", by_columns, &["good", "bad"]);
    let indented = "{\n \"id\": \"1\",\n \"text\": \"good\",\n \"tags\": [\n  \"red\"\n ]\n}\n{\n \"id\": \"2\",\n \"text\": \"bad\"\n}\n";
    assert_reads_as(&sandbox, "t.jsonl", indented, &["good", "bad"]);
    let structured = r#"{"id":"1","state":{"from":"Ann","body":"good"}}"#;
    assert_reads_as(&sandbox, "t.json", structured, &[r#"{"from":"Ann","body":"good"}"#]);

    sandbox.write("t.jsonl", "{\n \"text\": \"good\"\n}\n{\n \"tags\": [\n  \"red\"\n ],,\n}\n");
    let found = lines(&ask(&sandbox, "t.jsonl").stdout);
    assert_eq!(found.len(), 2);
    assert!(found[0]["answers"].is_object() && found[1]["error"].as_str().unwrap().contains("line 7"));
}

#[test]
fn a_record_with_a_structured_state_is_one_document() {
    let sandbox = sandbox();
    let assert_is_one = |file: &str, record: &Value| {
        let state = record.get("state").unwrap_or(&record["text"]);
        sandbox.write("clean.jsonl", json!(state.to_string()).to_string());
        sandbox.write(file, record.to_string());
        assert_eq!(ask(&sandbox, file).text(), ask(&sandbox, "clean.jsonl").text(), "{file}: {record}");
    };
    for record in [
        json!({"state": [{"role": "user"}, {"role": "agent"}], "tags": ["a", "b"]}),
        json!({"text": ["first turn", "second turn"]}),
        json!({"state": {"subject": "a", "body": "b"}, "meta": {"subject": "x", "body": "y"}}),
        json!({"state": {"2023": "a", "2024": "b"}}),
    ] {
        assert_is_one("t.jsonl", &record);
        assert_is_one("t.json", &record);
    }
    for file in ["t.jsonl", "t.ndjson"] {
        assert_is_one(file, &json!({"state": {"0": "first", "1": "second"}}));
        assert!(ask(&sandbox, file).stderr.contains("as one document"));
    }
}

#[test]
fn a_long_id_keeps_every_digit() {
    let sandbox = sandbox();
    let ids = ["123456789012345678901234", "123456789012345678901235"];
    let [first, second] = ids;
    for saved in [
        format!("{{\"id\":{first},\"text\":\"a\"}}\n{{\"id\": {second}, \"text\":\"\"}}\n"),
        format!(r#"{{"id":{{"0":{first},"1":{second}}},"text":{{"0":"a","1":""}}}}"#),
    ] {
        sandbox.write("t.json", saved);
        for outcome in [ask(&sandbox, "t.json"), sandbox.run("embed llama.gguf --backend reference t.json")] {
            let found: Vec<&str> =
                outcome.stdout.lines().map(|line| line.split_once(',').unwrap().0).collect();
            assert_eq!(found, ids.map(|id| format!(r#"{{"id":{id}"#)));
        }
    }
}

#[test]
fn a_column_that_may_not_be_the_text_must_be_named() {
    let sandbox = sandbox();
    sandbox.write("t.csv", "id,state,comment\n1,CA,The lamp is broken\n2,NY,Works well\n");
    ask(&sandbox, "t.csv").assert_fails(1, "`--column comment` or `--column state`");
    assert_eq!(lines(ask(&sandbox, "t.csv --column state").text()).len(), 2);
    assert_reads_as(
        &sandbox,
        "t.csv",
        "id,state,source\n1,The lamp is broken,mail\n",
        &["The lamp is broken"],
    );
    assert!(ask(&sandbox, "t.csv").stderr.contains("reading the column `state` of t.csv"));

    for table in [
        "id,type,body\n1,image,A lamp\n2,text,Hello\n3,text,Bye\n",
        "type,body\nimage,A lamp\ntext,Hello\nsound,A bell\n",
        "Message type,Body\nimage,A lamp\ntext,Hello\ntext,Bye\n",
        "Message type,Body\nimage,A lamp\ntext,Hello\nimage,A chair\n",
    ] {
        sandbox.write("t.csv", table);
        ask(&sandbox, "t.csv").assert_fails(1, "line 3 of t.csv may be its header or a row of data");
    }
}

#[test]
fn a_short_state_beside_a_longer_field_is_the_text() {
    let sandbox = sandbox();
    let record = r#"{"id":"1","state":"lamp broken","customer":"Alexandra Montgomery"}"#;
    assert_reads_as(&sandbox, "t.jsonl", record, &["lamp broken"]);
    let record = r#"{"id":"1","state":"bad","customer":"Alexandra Montgomery"}"#;
    assert_reads_as(&sandbox, "t.jsonl", record, &["bad"]);
    let table = "id,state,customer\n1,lamp broken,Alexandra Montgomery\n";
    assert_reads_as(&sandbox, "t.csv", table, &["lamp broken"]);
}

#[test]
fn a_title_as_wide_as_the_header_is_skipped() {
    let sandbox = sandbox();
    let table = "text,stars\ngood,5\nbad,1\n";
    sandbox.write("clean.csv", table);
    let expected = ask(&sandbox, "clean.csv").text().to_owned();
    for title in
        ["Customer reviews,exported today", "Reviews,2024", "Report,Reviews\nDate,2024-05-01", "source,web"]
    {
        sandbox.write("t.csv", format!("{title}\n{table}"));
        assert_eq!(ask(&sandbox, "t.csv").text(), expected, "{title}");
    }
}

#[test]
fn a_text_is_a_table_only_if_its_header_names_the_text() {
    let sandbox = sandbox();
    let ask_piped = |text: &str| sandbox.call(&format!("ask {MODEL} --questions q.json"), &[], text);
    assert_reads_as(&sandbox, "t.txt", "id\ttext\n1\tgood\n2\tbad\n", &["good", "bad"]);
    assert_eq!(lines(ask_piped("id,text\n1,good\n2,bad\n").text()).len(), 2);
    for text in [
        "Hello, Ann\nIt broke, sadly\nYours, Bo\n",
        "Alice\tHello there\nBob\tMy lamp broke\nAlice\tSorry",
        "INFO|auth|login ok\nWARN|auth|bad password\nINFO|db|ready\n",
        "Name\tJohn Smith\nOrder\tA17\nProblem\tLamp broken\n",
        "State\tOhio\nCity\tAkron\nProblem\tLamp broken\n",
    ] {
        sandbox.write("t.txt", text);
        let whole = ask(&sandbox, "t.txt --format text").json();
        assert_eq!(ask(&sandbox, "t.txt").json(), whole, "{text}");
        assert_eq!(ask_piped(text).json()["answers"], whole["answers"], "{text}");
        assert!(
            sandbox.call("embed llama.gguf --backend reference", &[], text).json()["embedding"].is_array()
        );
    }
}

#[test]
fn a_table_in_a_folder_gives_its_rows_or_an_error() {
    let sandbox = sandbox();
    sandbox.write("docs/a.csv", "id,text\na1,good\na2,bad\n");
    sandbox.write("docs/b.jsonl", "\"good\"\n\"bad\"\n");
    sandbox.write("docs/c.json", r#"[{"id": "c1", "text": "good"}, {"id": "c2", "text": "bad"}]"#);
    sandbox.write("docs/d.txt", "id\ttext\nd1\tgood\n");
    sandbox.write("docs/e.tsv", "name\tbody\nAnn\tgood\n");
    sandbox.write("docs/f.json", r#"{"subject": "good"}"#);
    sandbox.write("docs/g.txt", "good");
    let outcome = ask(&sandbox, "docs");
    let found = lines(&outcome.stdout);
    let ids: Vec<&Value> = found.iter().map(|line| &line["id"]).collect();
    let files = ["e.tsv", "f.json", "g.txt"].map(|name| Path::new("docs").join(name));
    assert_eq!(json!(ids), json!(["a1", "a2", 3, 4, "c1", "c2", "d1", files[0], files[1], files[2]]));
    assert!(outcome.status == 3 && outcome.stderr.contains("1 of 10 documents failed"), "{}", outcome.stderr);
    assert!(found[7]["error"].as_str().unwrap().contains("name the text with --column"));
    assert_eq!(found[0]["answers"], found[9]["answers"]);
}

#[test]
fn an_output_that_took_a_table_whole_is_resumed_only_as_text() {
    let sandbox = sandbox();
    sandbox.write("docs/a.csv", "id,text\n1,good\n2,bad\n");
    ask(&sandbox, "docs --format text -o out.jsonl").text();
    sandbox.write("docs/b.txt", "good");
    ask(&sandbox, "docs -o out.jsonl --resume").assert_fails(1, "line 1 was not written for these");
    assert!(ask(&sandbox, "docs --format text -o out.jsonl --resume").stderr.contains("after 1 of 2"));
}

#[test]
fn json_lines_and_a_single_column_are_tables_under_any_name() {
    let sandbox = sandbox();
    for contents in ["{\"text\": \"good\"}\n{\"text\": \"bad\"}\n", "text\r\ngood\r\nbad\r\n"] {
        sandbox.write("t.txt", contents);
        assert_eq!(lines(ask(&sandbox, "t.txt").text()).len(), 2, "{contents}");
    }
}

#[test]
fn json_with_a_list_of_ids_is_not_one_document() {
    let sandbox = sandbox();
    sandbox.write("docs/t.json", r#"{"id": [1, 2], "text": ["good", "bad"]}"#);
    ask(&sandbox, "docs/t.json").assert_fails(1, "is a table stored by columns");
    assert!(ask(&sandbox, "docs").stdout.contains("is a table stored by columns"));
}

#[test]
fn stray_quotes_do_not_merge_the_rows_of_a_single_column() {
    let sandbox = sandbox();
    sandbox.write("t.tsv", "text\n\"Never again\nfine\n27\"\nlast\n");
    ask(&sandbox, "t.tsv").assert_fails(1, "line 2 of t.tsv opens a quote");
    assert_eq!(lines(ask(&sandbox, "t.tsv --format csv").text()).len(), 2);
}

#[test]
fn a_header_far_wider_than_its_rows_is_refused() {
    let sandbox = sandbox();
    sandbox.write("t.csv", format!("text{}stray\n{}", ",".repeat(16_383), "good\n".repeat(1100)));
    ask(&sandbox, "t.csv --column text").assert_fails(1, "is 16384 columns wide");
}

#[test]
fn a_us_state_is_not_taken_for_the_text() {
    let sandbox = sandbox();
    for (file, contents) in [
        ("t.csv", "id,state,comment\n1,California,Broken\n2,new york,Fine\n"),
        ("t.jsonl", r#"{"state": "CA", "comment": "Bad"}"#),
    ] {
        sandbox.write(file, contents);
        ask(&sandbox, file).assert_fails(1, "may be a US state; choose with `--column comment`");
        assert!(
            ask(&sandbox, &format!("{file} --column state")).stderr.contains(&format!("`state` of {file}"))
        );
    }
}

#[test]
fn a_us_state_is_refused_even_if_no_other_column_has_text() {
    let sandbox = sandbox();
    sandbox.write("t.csv", "id,state,zip\n1,CA,94110\n2,NY,10001\n");
    ask(&sandbox, "t.csv").assert_fails(1, "may be a US state");
}

#[test]
fn a_piped_table_without_the_texts_column_is_not_one_document() {
    let sandbox = sandbox();
    for table in
        ["ID\tBody\n1\tgood\n", "Name,Review\nAnn,good\nBo,bad\n", "name\treview\nAnn\tgood\nBo\tbad\n"]
    {
        let outcome = sandbox.call(&format!("ask {MODEL} --questions q.json"), &[], table);
        outcome.assert_fails(1, "name the text with --column");
    }
}

#[test]
fn a_table_of_unknown_format_may_have_titles_and_spaces() {
    let sandbox = sandbox();
    for table in [
        "Reviews\nExported,today\n\nid,text\n1,good\n2,bad\n",
        "sep=;\nID;Text\n1;good\n2;bad\n",
        "text, id\ngood,1\nbad,2\n",
    ] {
        assert_reads_as(&sandbox, "t.txt", table, &["good", "bad"]);
    }
    sandbox.write("t.txt", "stars, text\n5, good\n1, bad\n");
    assert_eq!(lines(ask(&sandbox, "t.txt").text()).len(), 2);
    sandbox.write("t.md", "# Format\n\n| id | text |\n|---|---|\n| 1 | good |\n");
    assert_eq!(ask(&sandbox, "t.md").json()["id"], "t.md");
}

#[test]
fn pythons_nan_is_a_blank() {
    let sandbox = sandbox();
    let saved = r#"{"id": "1", "a": NaN, "b": "\\", "text": "\"NaN\" Infinity", "c": [-Infinity]}"#;
    assert_reads_as(&sandbox, "t.jsonl", saved, &["\"NaN\" Infinity"]);

    // An earlier release took that line for a fault, as it still does this one.
    sandbox.write("t.jsonl", "{oops\n");
    ask(&sandbox, "t.jsonl -o out.jsonl");
    sandbox.write("t.jsonl", saved);
    assert!(ask(&sandbox, "t.jsonl -o out.jsonl --resume").stderr.contains("resuming after 1 of 1"));
}

#[test]
fn the_lines_of_indented_json_are_never_documents() {
    let sandbox = sandbox();
    sandbox.write("t.json", "// reviews\n{\n \"text\": \"good\",\n \"tags\": [\n  \"red\"\n ]\n}\n");
    let found = lines(&ask(&sandbox, "t.json").stdout);
    assert!(found.len() == 1 && found[0]["error"].as_str().unwrap().contains("line 1"), "{found:?}");
}
