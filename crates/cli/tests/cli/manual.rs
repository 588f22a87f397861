//! Runs the manual's shell commands, with tiny models at the paths of those that it names.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command};

use crate::support::{Outcome, Sandbox, chat_model, tiny};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// How the commands begin that build, install or run another program. `xtask/README.md` says what tests them.
const OTHER_PROGRAMS: [&str; 11] = [
    "cargo ",
    "(cd ",
    "tar ",
    "pip ",
    "uv ",
    "uvx ",
    "python",
    "maturin ",
    "llama-perplexity ",
    "vllm-router ",
    "TYPESAFE_BASE_URL=",
];

/// The name and text of the README, this crate's README and each page under `docs`.
fn pages() -> Vec<(String, String)> {
    let docs = std::fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs
        .chain(["README.md", "crates/cli/README.md"].map(|path| Path::new(ROOT).join(path)))
        .filter(|path| path.extension() == Some("md".as_ref()));
    paths.map(|path| (path.display().to_string(), std::fs::read_to_string(path).unwrap())).collect()
}

/// The contents of the code blocks of `page` that are in `language`.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .collect()
}

/// The commands of a page, without their comments. Those of transcripts come first.
fn commands(page: &str) -> Vec<String> {
    let page = page.replace("\\\n", " ");
    let typed =
        blocks(&page, "console").into_iter().flat_map(str::lines).filter_map(|line| line.strip_prefix("$ "));
    let lines = typed.chain(blocks(&page, "sh").into_iter().flat_map(str::lines));
    let commands = lines.map(|line| line.split_once("# ").map_or(line, |(command, _)| command).trim());
    commands.filter(|command| !command.is_empty()).map(str::to_owned).collect()
}

/// A sandbox with every file that the manual's commands read.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let model = chat_model();
    let names = "model.gguf MODEL SMALLER-MODEL qwen3:4b HuggingFaceTB/SmolLM2-135M-Instruct openbmb/MiniCPM5-2B-GGUF:Q8_0";
    for name in names.split(' ') {
        sandbox.write(name, &model);
    }
    let vision = "../../../../weftline/tests/data/vision";
    for (name, source) in [
        ("openbmb/MiniCPM5-2B-DSpark-GGUF:BF16", "../dspark/draft.gguf"),
        ("sentence-transformers/all-MiniLM-L6-v2", "../tiny-encoders/bert/model.gguf"),
        ("pirate.gguf", "../lora/llama/adapter.gguf"),
        ("photo.jpg", &format!("{vision}/tiny.png")),
        ("photos/a.png", &format!("{vision}/tiny.png")),
    ] {
        sandbox.write(name, std::fs::read(tiny(source)).unwrap());
    }
    for (name, source) in [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "../tiny-encoders/bert-reranker/hf"),
        ("terse", "../lora/llama/peft"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", &format!("{vision}/qwen3vl/hf")),
    ] {
        sandbox.copy_folder(&tiny(source), name);
    }

    let decisions = std::fs::read_to_string(format!("{ROOT}/docs/decisions.md")).unwrap();
    sandbox.write("questions.json", blocks(&decisions, "json")[0]);
    let labels = ["yes,movie", "no,product", "yes,editorial", "no,tweet"];
    let rows: String = (0..24).map(|n| format!("{n},{}\n", labels[n % 4])).collect();
    sandbox.write("examples.csv", format!("{}{rows}", blocks(&decisions, "csv")[0]));
    for name in ["new.csv", "reviews.csv", "essay.txt", "notes/a.txt"] {
        sandbox.write(name, "text\nA lamp\n");
    }
    for name in ["book.txt", "GPL-3"] {
        sandbox.write(name, "0123456789".repeat(320));
    }
    sandbox
}

fn shell(sandbox: &Sandbox, line: &str) -> Command {
    let folder = Path::new(env!("CARGO_BIN_EXE_weftline")).parent().unwrap();
    let mut command = sandbox.program("sh");
    command.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
    // A `run` that would chat on a terminal takes this for its prompt.
    command.args(["-c", line]).stdin(File::open(sandbox.path("essay.txt")).unwrap());
    command
}

/// A running `weftline serve`, on a free port in place of the manual's.
struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(sandbox: &Sandbox, line: &str) -> Self {
        let mut words: Vec<&str> = line.trim_end_matches('&').split_whitespace().collect();
        if let Some(flag) = words.iter().position(|&word| word == "--port") {
            words.drain(flag..flag + 2);
        }
        let process = shell(sandbox, &format!("exec {} --port 0", words.join(" "))).spawn().unwrap();
        let mut server = Self { process, address: String::new() };
        let mut log = Vec::new();
        for said in BufReader::new(server.process.stderr.as_mut().unwrap()).lines().map(Result::unwrap) {
            if let Some(address) = said.strip_prefix("listening on http://") {
                server.address = address.to_owned();
                break;
            }
            log.push(said);
        }
        assert!(!server.address.is_empty(), "{line}: {log:?}");
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.kill());
        drop(self.process.wait());
    }
}

fn needs_gpu(line: &str) -> bool {
    ["--device", "--backend gpu", "weftline check"].iter().any(|part| line.contains(part))
}

/// Runs the commands that need a GPU, or the others, and returns their number.
fn run_commands(on_gpu: bool) -> usize {
    let mut count = 0;
    for (name, page) in pages() {
        let sandbox = sandbox();
        let mut server = None;
        for line in commands(&page) {
            if OTHER_PROGRAMS.iter().any(|start| line.starts_with(start)) || needs_gpu(&line) != on_gpu {
                continue;
            }
            count += 1;
            // A machine may have only one GPU, and a software one takes long over every case of `check`.
            let mut line = line.replace("--device 0,1", "--device 0").replace("--device 1", "--device 0");
            line = line.replace("weftline check", "weftline check --only norm");
            if line.starts_with("weftline serve") {
                server = Some(Server::start(&sandbox, &line));
                continue;
            }
            if let Some(arguments) = line.strip_prefix("curl ") {
                let address = &server.as_ref().expect("the page starts a server first").address;
                let arguments =
                    arguments.replace("127.0.0.1:8080", address).replace("localhost:8080", address);
                assert!(arguments.contains(address), "{name}: `{line}` is not for the page's server");
                line = format!("curl --fail-with-body --noproxy '*' {arguments}");
            } else {
                assert!(
                    line.starts_with("weftline ") || line.contains("| weftline "),
                    "{name}: what runs `{line}`?"
                );
            }
            let outcome = Outcome::from(shell(&sandbox, &line).output().unwrap());
            assert_eq!(outcome.status, 0, "{name}: {line}\n{}{}", outcome.stdout, outcome.stderr);
        }
    }
    count
}

#[test]
fn the_manuals_commands_succeed() {
    assert!(run_commands(false) >= 30);
}

#[test]
#[ignore = "slow"]
fn slow_the_manuals_commands_for_a_gpu_succeed() {
    assert!(run_commands(true) >= 4);
}

#[test]
fn the_manuals_request_is_answered() {
    let decisions = std::fs::read_to_string(format!("{ROOT}/docs/decisions.md")).unwrap();
    let request =
        blocks(&decisions, "json").into_iter().find(|block| block.starts_with(r#"{"state""#)).unwrap();
    let response = sandbox().call("ask model.gguf", &[], request).json();
    assert_eq!(response["answers"].as_object().unwrap().len(), 3);
}
