//! `weftline run`.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::support::{Sandbox, as_saved};

const RAW: &str = "run llama.gguf --backend reference --raw --json";
const CHAT: &str = "run llama.gguf --backend reference --chat-template-file chat.jinja -n 1 --json";

fn ids_of(sandbox: &Sandbox, text: &str) -> Value {
    sandbox.call("tokenize llama.gguf", &[], text).json()
}

#[test]
fn a_real_model_answers_by_its_name() {
    let sandbox = Sandbox::new();
    let line = "run HuggingFaceTB/SmolLM2-135M-Instruct --backend cpu --temp 0";
    let mut command = sandbox.command(line, &["What is the capital of France?"]);
    for name in ["HF_HUB_CACHE", "HF_HUB_OFFLINE"] {
        command.env_remove(name).envs(std::env::var_os(name).map(|value| (name, value)));
    }
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(String::from_utf8_lossy(&output.stdout), "The capital of France is Paris.\n", "{stderr}");
    assert!(stderr.contains("device: CPU") && stderr.contains("reply: 8 tokens"), "{stderr}");
}

#[test]
fn the_streamed_text_is_the_text_of_the_json() {
    let sandbox = Sandbox::new();
    let line = "run llama.gguf --backend reference --raw hi --seed 3 -n 12 --ignore-eos";
    let reply = sandbox.call(line, &["--json"], "").json();
    assert_eq!(sandbox.run(line).text(), format!("{}\n", reply["text"].as_str().unwrap()));
    assert_eq!((&reply["prompt_ids"], &reply["finish_reason"]), (&json!([73, 74]), &json!("length")));
    assert_eq!(
        (reply["ids"].as_array().unwrap().len(), &reply["stats"]["generated_tokens"]),
        (12, &json!(12))
    );
    assert_eq!(reply["stats"]["seed"], 3);
}

#[test]
fn a_seed_of_minus_one_is_a_fresh_seed() {
    let sandbox = Sandbox::new();
    let seed = || sandbox.run(&format!("{RAW} hi -n 1 --seed -1")).json()["stats"]["seed"].as_u64().unwrap();
    assert_ne!(seed(), seed());
}

#[test]
fn the_eos_token_and_stops_end_a_reply() {
    let sandbox = Sandbox::new();
    let reply = |flags: &str| {
        let reply = sandbox.run(&format!("{RAW} hi -n 3 {flags}")).json();
        json!([reply["text"], reply["ids"], reply["finish_reason"]])
    };
    assert_eq!(reply("--bias 1=100"), json!(["", [1], "stop"]));
    assert_eq!(reply("--bias 1=100 --ignore-eos"), json!(["", [1, 1, 1], "length"]));
    assert_eq!(reply("--bias 1=100,73=50 --ban 1"), json!(["hhh", [73, 73, 73], "length"]));
    assert_eq!(reply("--bias 73=100 --stop x --stop hh"), json!(["", [73, 73], "stop"]));
}

#[test]
fn each_sampling_flag_reaches_the_sampler() {
    let sandbox = Sandbox::new();
    let ids = |flags: &str| sandbox.run(&format!("{RAW} hi --ignore-eos {flags}")).json()["ids"].clone();
    let greedy = ids("-n 16 --temp 0");
    for flag in ["--top-k 1", "--top-p 0", "--min-p 1"] {
        assert_eq!(ids(&format!("-n 16 --temp 5 {flag}")), greedy, "{flag}");
    }
    assert_ne!(ids("-n 16 --temp 5"), ids("-n 16 --temp 5"));

    // Token 40 leads token 41 by about 100, until a penalty falls on it.
    let penalised = |flags: &str| ids(&format!("-n 4 --temp 0 --bias 40=1100,41=1000 {flags}"));
    assert_eq!(penalised("--presence-penalty 150"), json!([40, 41, 40, 40]));
    assert_eq!(penalised("--frequency-penalty 40"), json!([40, 40, 40, 41]));
    assert_eq!(penalised("--repeat-penalty 2 --repeat-last-n 1"), json!([40, 41, 40, 41]));
}

#[test]
fn the_file_piped_input_and_the_argument_join() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "one\n");
    let chat =
        sandbox.call(CHAT, &["-f", "a.txt", "three", "--system", "Be brief.", "--think", "off"], "two\n");
    assert_eq!(
        chat.json()["prompt_ids"],
        ids_of(&sandbox, "system: Be brief.\nuser: one\n\ntwo\n\nthree\nFalse>")
    );
    let raw = sandbox.call(RAW, &["-n", "1", "-f", "a.txt", "three"], "two\n");
    assert_eq!(raw.json()["prompt_ids"], ids_of(&sandbox, "one\ntwo\nthree"));
}

#[test]
fn a_prompt_reads_the_same_however_it_was_saved() {
    let sandbox = Sandbox::new();
    let expected = ids_of(&sandbox, "user: Café\nnoir\n>");
    for saved in as_saved("Café\nnoir\n") {
        sandbox.write("ma requête.txt", &saved);
        assert_eq!(sandbox.call(CHAT, &["-f", "ma requête.txt"], "").json()["prompt_ids"], expected);
        assert_eq!(sandbox.call(CHAT, &[], &saved).json()["prompt_ids"], expected);
    }
}

#[test]
fn a_full_context_is_announced() {
    let outcome = Sandbox::new().run(&format!("{RAW} hi -c 8 --ignore-eos"));
    assert_eq!(outcome.json()["ids"].as_array().unwrap().len(), 6);
    assert!(outcome.stderr.contains("the context of 8 tokens is full"), "{}", outcome.stderr);
}

#[test]
fn a_standard_input_that_stays_open_is_announced_and_still_read() {
    let sandbox = Sandbox::new();
    let mut child = sandbox.command(RAW, &["-n", "1", "two"]).spawn().unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap());
    let mut notice = String::new();
    stderr.read_line(&mut notice).unwrap();
    assert!(notice.starts_with("waiting for standard input to end; if nothing is to come"), "{notice}");

    child.stdin.take().unwrap().write_all(b"one ").unwrap();
    let reply: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(reply["prompt_ids"], ids_of(&sandbox, "one two"));
}
