//! Times llama.cpp, through `llama-bench` and `llama-batched-bench`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Speeds, measure, median, sizes, threads};
use crate::bench::options::{Backend, Workload};

/// Times llama.cpp with flash attention on.
pub fn time(llama_bench: &Path, model: &Path, work: &Workload) -> Result<Speeds> {
    let name = format!("llama-batched-bench{}", std::env::consts::EXE_SUFFIX);
    let mut command =
        Command::new(if work.parallel > 1 { llama_bench.with_file_name(name) } else { llama_bench.into() });
    command.arg("-m").arg(model).args(["-fa", "1"]).args(threads(work));
    match work.backend {
        Backend::Gpu => command.args(["-ngl", "999"]),
        // Even with no layers offloaded, a GPU would still take the large matmuls of prefill.
        Backend::Cpu => command.args(["-ngl", "0", "-dev", "none"]),
    };
    if work.parallel == 1 {
        command.args(sizes(work)).args(["-o", "jsonl"]);
        return measure(&mut command, work, |lines| read_llama_bench(lines, work.backend));
    }
    // `llama-batched-bench` has no depth, so its prompt stands in for that. It has no repetitions either, so the
    // same batch size is listed once for each run.
    let depth = work.depth.max(1);
    let runs = vec![work.parallel.to_string(); work.repetitions as usize + 1].join(",");
    let context =
        u64::from(work.parallel) * (u64::from(depth) + u64::from(work.generate)).next_multiple_of(256);
    command.args(["-npp", &depth.to_string(), "-ntg", &work.generate.to_string(), "-npl", &runs]);
    measure(command.args(["-c", &context.to_string(), "--output-format", "jsonl"]), work, read_batched_bench)
}

fn read_llama_bench(lines: &str, backend: Backend) -> Result<Speeds> {
    #[derive(Deserialize)]
    struct Test {
        build_commit: String,
        backends: String,
        cpu_info: String,
        gpu_info: String,
        n_gen: u32,
        samples_ts: Vec<f64>,
    }
    let mut speeds = Speeds::default();
    for test in json_lines::<Test>(lines)? {
        let device = if backend == Backend::Gpu { &test.gpu_info } else { &test.cpu_info };
        ensure!(backend == Backend::Cpu || !device.is_empty(), "llama-bench found no GPU and ran on the CPU");
        speeds.device = format!("{} ({}, commit {})", device.trim(), test.backends, test.build_commit);
        let part = if test.n_gen == 0 { &mut speeds.prefill_tps } else { &mut speeds.decode_tps };
        *part = median(test.samples_ts);
    }
    Ok(speeds)
}

fn read_batched_bench(lines: &str) -> Result<Speeds> {
    #[derive(Deserialize)]
    struct Run {
        speed_tg: f64,
    }
    let after_warm_up = json_lines::<Run>(lines)?.iter().skip(1).map(|run| run.speed_tg).collect();
    Ok(Speeds {
        device: "the device that llama-batched-bench chose".into(),
        decode_tps: median(after_warm_up),
        ..Speeds::default()
    })
}

fn json_lines<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    let lines = text.lines().filter(|line| line.starts_with('{'));
    lines
        .map(|line| serde_json::from_str(line).with_context(|| format!("llama.cpp printed {line:?}")))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn llama_bench_gives_medians_and_must_have_used_the_gpu() {
        let line = |n_gen: u32, samples: &[f64]| {
            json!({"build_commit": "abc", "backends": "CPU", "cpu_info": "Zen", "gpu_info": "",
                   "n_gen": n_gen, "avg_ts": 1.0, "samples_ts": samples})
        };
        let lines =
            format!("a log line\n{}\n{}\n", line(0, &[2.0, 900.0, 800.0]), line(8, &[1.0, 70.0, 50.0, 60.0]));
        let speeds = read_llama_bench(&lines, Backend::Cpu).unwrap();
        assert_eq!((speeds.prefill_tps, speeds.decode_tps), (Some(800.0), Some(55.0)));
        assert!(read_llama_bench(&lines, Backend::Gpu).is_err());
    }

    #[test]
    fn the_first_batched_run_is_a_warm_up() {
        let lines = [1.0, 30.0, 10.0, 20.0].map(|speed| json!({"speed_tg": speed}).to_string());
        assert_eq!(read_batched_bench(&lines.join("\n")).unwrap().decode_tps, Some(20.0));
        assert_eq!(read_batched_bench(&lines[0]).unwrap().decode_tps, None);
    }
}
