//! `cargo xtask bench --draft`: the cost of one round of speculative decoding, measured in plain decode steps.

use std::path::Path;

use anyhow::{Result, ensure};

use super::Subject;
use super::engines::Weftline;
use super::options::Workload;

pub fn print_table(weftline: &Weftline, subjects: &[Subject], draft: &Path, work: &Workload) -> Result<()> {
    ensure!(work.generate > 0, "-n leaves nothing to time");
    let work = Workload { prompt: 0, ..*work };
    println!("Median of {}: decode {}, depth {}.\n", work.repetitions, work.generate, work.depth);
    println!("| Model | Step, ms | Round, ms | Steps a round | Tokens a round |");
    println!("|---|--:|--:|--:|--:|");
    let mut device = String::new();
    for Subject { label, path, .. } in subjects {
        let rounds = weftline.time_rounds(path, draft, &work)?;
        let step = rounds.step_ms;
        let round = rounds.round_ms;
        let tokens = rounds.tokens_per_round;
        println!("| {label} | {step:.3} | {round:.3} | {:.2} | {tokens:.2} |", round / step);
        device = rounds.device;
    }
    println!("\nWeftline ran on {device}.\n");
    Ok(())
}
