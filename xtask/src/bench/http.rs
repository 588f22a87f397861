//! `cargo xtask bench --http`: the cost of HTTP streaming and of a JSON Schema constraint, compared with plain
//! decoding.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::Agent;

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

/// A schema with strings, numbers and structure, in a list that is too long for the model to finish.
fn endless_schema() -> Value {
    let properties = json!({
        "name": {"type": "string", "maxLength": 60},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["crew", "guest"]},
    });
    let person = json!({"type": "object", "properties": properties, "required": ["name", "age", "role"], "additionalProperties": false});
    json!({"type": "array", "items": person, "minItems": 1000})
}

/// A running `weftline serve`, which is killed on drop.
struct Server {
    process: Child,
    url: String,
}

impl Server {
    fn start(command: &mut Command) -> Result<Self> {
        let mut server = Self { process: command.stderr(Stdio::piped()).spawn()?, url: String::new() };
        let mut log = String::new();
        let mut stderr = BufReader::new(server.process.stderr.as_mut().context("no stderr")?);
        while stderr.read_line(&mut log)? > 0 && !log.contains("listening on") {}
        let (_, url) = log.split_once("listening on ").with_context(|| format!("serve failed: {log}"))?;
        server.url = url.trim().to_owned();
        Ok(server)
    }

    /// The decode speed that a client sees. Subtracting the time of a one-token reply leaves only the time of
    /// decoding.
    fn speed(&self, request: Value, work: &Workload) -> Result<f64> {
        let time = |tokens, seed| time_completion(&self.url, request.clone(), tokens, seed);
        // The first request is a warm-up.
        time(work.generate + 1, 0)?;
        let mut speeds = Vec::new();
        for seed in 1..=work.repetitions {
            let seconds = time(work.generate + 1, seed)? - time(1, seed)?;
            speeds.push(f64::from(work.generate) / seconds);
        }
        median(speeds).context("nothing was timed")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

/// Streams a completion of exactly `tokens` tokens from the server at `url`, and returns the seconds that it took.
fn time_completion(url: &str, mut request: Value, tokens: u32, seed: u32) -> Result<f64> {
    request["prompt"] = "a".into();
    request["max_tokens"] = tokens.into();
    request["seed"] = seed.into();
    request["stream"] = true.into();
    request["stream_options"] = json!({"include_usage": true});
    let body = request.to_string();
    // The server is local, so a proxy from the environment must not be used. The body of an error explains it.
    let agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();

    let start = Instant::now();
    let response = agent.post(format!("{url}/v1/completions")).content_type("application/json").send(body)?;
    let mut events = String::new();
    response.into_body().into_reader().read_to_string(&mut events)?;
    let seconds = start.elapsed().as_secs_f64();

    let last = events.lines().rfind(|line| line.contains('{')).unwrap_or_default();
    let event: Value = serde_json::from_str(last.trim_start_matches("data:")).unwrap_or_default();
    ensure!(event["usage"]["completion_tokens"] == tokens, "the reply ended with {last}");
    Ok(seconds)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    /// Answers one request on a loopback port with `status` and a chunked `body`. Returns the server's URL.
    fn answer_once(status: &'static str, body: &'static str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            // The request's head has no braces, and its JSON body ends with two.
            let mut request = Vec::new();
            while !request.ends_with(b"}}") {
                let mut byte = [0];
                stream.read_exact(&mut byte).unwrap();
                request.push(byte[0]);
            }
            let head = format!("HTTP/1.1 {status}\r\ntransfer-encoding: chunked\r\n\r\n");
            write!(stream, "{head}{:x}\r\n{body}\r\n0\r\n\r\n", body.len()).unwrap();
        });
        url
    }

    #[test]
    fn only_a_reply_of_the_requested_length_is_timed() {
        let events =
            "data: {\"choices\":[]}\n\ndata: {\"usage\":{\"completion_tokens\":3}}\n\ndata: [DONE]\n\n";
        let time = |status, body, tokens| time_completion(&answer_once(status, body), json!({}), tokens, 0);
        time("200 OK", events, 3).unwrap();
        let too_short = time("200 OK", events, 4).unwrap_err();
        assert!(too_short.to_string().contains("\"completion_tokens\":3"), "{too_short}");
        let refused = time("400 Bad Request", "{\"error\":\"a bad schema\"}", 3).unwrap_err();
        assert!(refused.to_string().contains("a bad schema"), "{refused}");
    }
}
