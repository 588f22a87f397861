//! Runs the current test again in a child process, where it can be killed or run out of disk.
//!
//! Such a test begins by asking for its [`argument`], and acts as the child if there is one.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const ARGUMENT: &str = "WEFTLINE_TEST_CHILD";
const READY: &str = "ready to be killed";

/// The argument that the parent passed, if this process is the child.
pub fn argument() -> Option<String> {
    std::env::var(ARGUMENT).ok()
}

/// In the child, waits to be killed.
pub fn await_death() -> ! {
    println!("{READY}");
    // The read returns only if the parent is gone.
    let _ = std::io::stdin().read_line(&mut String::new());
    std::process::exit(1)
}

/// Runs the child until it calls [`await_death`], calls `meanwhile`, and kills it.
pub fn kill_midway(argument: &str, meanwhile: impl FnOnce()) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut child = as_child(&mut command, argument).stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let is_ready = lines.any(|line| line.unwrap().ends_with(READY));
    meanwhile();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(is_ready, "the child ended by itself");
}

/// Runs the child with a file size limit of `bytes`, beyond which every write fails, and asserts that the child
/// passes.
#[cfg(unix)]
pub fn with_full_disk(argument: &str, bytes: u64) {
    let script = format!(r#"trap '' XFSZ; ulimit -f {}; exec "$0" "$@""#, bytes / 512);
    let mut command = Command::new("sh");
    command.args(["-c", &script]).arg(std::env::current_exe().unwrap());
    let output = as_child(&mut command, argument).output().unwrap();
    let [report, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && report.contains("1 passed"), "{report}{errors}");
}

fn as_child<'a>(command: &'a mut Command, argument: &str) -> &'a mut Command {
    let thread = std::thread::current();
    let test = thread.name().expect("the harness names a test's thread after it");
    command.args(["--exact", test, "--nocapture"]).env(ARGUMENT, argument).stdout(Stdio::piped())
}
