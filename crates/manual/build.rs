//! Writes a test for each Rust example of the manual, which `examples.rs` includes.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

const ROOT: &str = "../..";
/// The pages outside `docs`. The examples of the other crates' READMEs need no download, and run as doc tests.
const READMES: [&str; 3] = ["README.md", "crates/weftline/README.md", "crates/server/README.md"];
/// How an example of a server gets its socket. The test gives it one on a free port instead.
const BIND: &str = r#"std::net::TcpListener::bind("127.0.0.1:8080")?"#;

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new(ROOT);
    let mut pages = Vec::from(READMES.map(String::from));
    for entry in root.join("docs").read_dir()? {
        pages.push(format!("docs/{}", entry?.file_name().display()));
    }
    let mut tests = String::new();
    for page in pages.iter().filter(|page| page.ends_with(".md")) {
        for (line, code) in examples(&fs::read_to_string(root.join(page))?) {
            let name = page.to_lowercase().replace(['/', '.', '-'], "_");
            tests += &test(&format!("{name}_line_{line}"), &code);
        }
    }
    assert!(!tests.is_empty(), "the manual has no Rust example");
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("examples.rs"), tests)?;
    for path in READMES.into_iter().chain(["docs"]) {
        println!("cargo::rerun-if-changed={ROOT}/{path}");
    }
    Ok(())
}

/// The line number and the code of each Rust block of `page`, without the lines that rustdoc hides.
fn examples(page: &str) -> Vec<(usize, String)> {
    let mut examples = Vec::new();
    for (index, line) in page.lines().enumerate() {
        if line.starts_with("```rust") {
            let block = page.lines().skip(index + 1).take_while(|&line| line != "```");
            let shown: Vec<&str> = block.filter(|line| !line.starts_with("# ")).collect();
            examples.push((index + 1, shown.join("\n")));
        }
    }
    examples
}

fn test(name: &str, code: &str) -> String {
    let body = if code.contains(BIND) {
        format!("run_server(|socket| {{\n{}\nOk(())\n}});", code.replace(BIND, "socket"))
    } else {
        format!("run(async {{\n{code}\nOk(())\n}});")
    };
    format!("#[test]\nfn {name}() {{\n{body}\n}}\n\n")
}
