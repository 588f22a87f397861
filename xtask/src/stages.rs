//! Runs every stage of a task even if one fails, so that one run shows every fault.

use std::time::Instant;

use anyhow::{Result, ensure};

pub type Work<'a> = &'a dyn Fn() -> Result<()>;

/// Ends with a line for each stage, which says how it went and how long it took.
pub fn run<'a>(stages: impl IntoIterator<Item = (&'a str, Work<'a>)>) -> Result<()> {
    let (mut summary, mut failures) = (Vec::new(), Vec::new());
    for (name, work) in stages {
        let start = Instant::now();
        let result = work();
        let verdict = if result.is_ok() { "ok" } else { "FAILED" };
        summary.push(format!("{name:<10}{verdict:<7}{:>5} s", start.elapsed().as_secs()));
        failures.extend(result.err().map(|error| format!("{name}: {error:#}")));
    }
    eprintln!("\n{}", summary.join("\n"));
    ensure!(failures.is_empty(), "{}", failures.join("\n       "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn a_failure_does_not_hide_a_later_one() {
        let stages: [(_, Work); 3] = [("a", &|| bail!("early")), ("b", &|| Ok(())), ("c", &|| bail!("late"))];
        assert_eq!(run(stages).unwrap_err().to_string(), "a: early\n       c: late");
        assert!(run([stages[1]]).is_ok());
    }
}
