//! `cargo xtask bench --http`: what HTTP and a JSON Schema cost, against plain decoding.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Subject;
use super::engines::{Weftline, median, threads};
use super::options::Workload;

pub fn print_table(weftline: &Weftline, subjects: &[Subject], work: &Workload) -> Result<()> {
    ensure!(work.generate > 0, "-n leaves nothing to time");
    let work = Workload { prompt: 0, depth: 0, parallel: 1, ..*work };
    println!("Tokens per second, median of {}: decode {}.\n", work.repetitions, work.generate);
    println!("| Model | Plain | Streamed over HTTP | Cost | With a schema too | Further cost |");
    println!("|---|--:|--:|--:|--:|--:|");
    let mut device = String::new();
    for Subject { label, path, .. } in subjects {
        let speeds = weftline.time(path, &work)?;
        let plain = speeds.decode_tps.context("weftline timed no decoding")?;
        device = speeds.device;

        let mut serve = Command::new(&weftline.program);
        serve.arg("serve").arg(path).args(["--port", "0", "--backend", work.backend.name()]);
        serve.args(threads(&work));
        let server = Server::start(serve.args(weftline.arguments).env_remove("WEFTLINE_API_KEY"))?;
        let http = server.speed(json!({"ignore_eos": true}), &work)?;
        let schema = server.speed(json!({"json_schema": endless_schema()}), &work)?;
        let cost = |speed: f64, before: f64| format!("{:.1}%", 100.0 * (1.0 - speed / before));
        println!(
            "| {label} | {plain:.1} | {http:.1} | {} | {schema:.1} | {} |",
            cost(http, plain),
            cost(schema, http)
        );
    }
    println!("\nWeftline ran on {device}.");
    Ok(())
}

/// Strings, numbers and structure, in a list too long to finish.
fn endless_schema() -> Value {
    let properties = json!({
        "name": {"type": "string", "maxLength": 60},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["crew", "guest"]},
    });
    let person = json!({"type": "object", "properties": properties, "required": ["name", "age", "role"], "additionalProperties": false});
    json!({"type": "array", "items": person, "minItems": 1000})
}

struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(command: &mut Command) -> Result<Self> {
        let mut server = Self { process: command.stderr(Stdio::piped()).spawn()?, address: String::new() };
        let mut said = String::new();
        let mut stderr = BufReader::new(server.process.stderr.as_mut().context("no stderr")?);
        while stderr.read_line(&mut said)? > 0 && !said.contains("listening on") {}
        let (_, address) =
            said.split_once("listening on http://").with_context(|| format!("serve failed: {said}"))?;
        server.address = address.trim().to_owned();
        Ok(server)
    }

    /// As the client sees it. Taking away the time of a one-token reply leaves only decoding.
    fn speed(&self, request: Value, work: &Workload) -> Result<f64> {
        let time = |tokens, seed| self.time(request.clone(), tokens, seed);
        time(work.generate + 1, 0)?;
        let speed = |seed| Ok(f64::from(work.generate) / (time(work.generate + 1, seed)? - time(1, seed)?));
        median((1..=work.repetitions).map(speed).collect::<Result<_>>()?).context("nothing was timed")
    }

    fn time(&self, mut request: Value, tokens: u32, seed: u32) -> Result<f64> {
        request["prompt"] = "a".into();
        request["max_tokens"] = tokens.into();
        request["seed"] = seed.into();
        request["stream"] = true.into();
        request["stream_options"] = json!({"include_usage": true});
        let body = request.to_string();
        let start = Instant::now();
        let mut response = String::new();
        let mut connection = TcpStream::connect(&self.address)?;
        let head = format!("POST /v1/completions HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
        connection.write_all((head + &body).as_bytes())?;
        connection.read_to_string(&mut response)?;
        let seconds = start.elapsed().as_secs_f64();
        let last = response.lines().rfind(|line| line.contains('{')).unwrap_or_default();
        ensure!(last.contains(&format!("\"completion_tokens\":{tokens},")), "the reply ended with {last}");
        Ok(seconds)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}
