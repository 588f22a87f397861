//! Full queues, clients that leave, draining and a lost device.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;

use crate::client::{CHAT, Response, chat};
use crate::rig::{Rig, wait_until};

/// Starts a reply that would take many minutes, until the delay is taken away.
fn start_slow(rig: &Rig, stream: bool, tokens: u32) -> TcpStream {
    rig.controls().delay = Duration::from_millis(200);
    rig.send(CHAT, &[], chat(json!({"stream": stream, "max_tokens": tokens})).to_string())
}

fn wait_for_load(rig: &Rig, running: f64, waiting: f64) {
    wait_until(|| {
        rig.metric("vllm:num_requests_running") == running
            && rig.metric("vllm:num_requests_waiting") == waiting
    });
}

#[test]
fn a_full_queue_refuses_and_leaving_frees_it() {
    let rig = Rig::with(2, |server| server);
    assert_eq!(rig.ask(CHAT, &chat(json!({"n": 3}))).failure(), "400 invalid_value", "it can never fit");
    for stream in [true, false] {
        let running = start_slow(&rig, stream, 4000);
        wait_for_load(&rig, 1.0, 0.0);
        let waiting = start_slow(&rig, stream, 4000);
        wait_for_load(&rig, 1.0, 1.0);
        let usage = rig.metric("vllm:kv_cache_usage_perc");
        assert!(usage > 0.0 && usage <= 1.0, "{usage}");
        let refused = rig.ask(CHAT, &chat(json!({"stream": stream})));
        assert!(refused.failure() == "429 queue_full" && refused.head.contains("retry-after: 1"));

        drop(waiting);
        wait_for_load(&rig, 1.0, 0.0);
        drop(running);
        wait_for_load(&rig, 0.0, 0.0);
        assert_eq!(rig.metric("vllm:kv_cache_usage_perc"), 0.0);
    }
    rig.controls().delay = Duration::ZERO;
    rig.script("Whole");
    assert_eq!(rig.ask(CHAT, &chat(json!({}))).json()["choices"][0]["message"]["content"], "Whole");
}

#[test]
fn leaving_during_the_prompt_frees_its_place_before_any_token() {
    let rig = Rig::new();
    rig.controls().delay = Duration::from_secs(1);
    let request = chat(json!({"messages": [{"role": "user", "content": "7".repeat(4000)}]}));
    let reading = rig.send(CHAT, &[], request.to_string());
    wait_for_load(&rig, 1.0, 0.0);
    drop(reading);
    wait_for_load(&rig, 0.0, 0.0);
    assert_eq!(rig.metric("vllm:generation_tokens_total"), 0.0);
    rig.controls().delay = Duration::ZERO;
    rig.script("Whole");
    assert_eq!(rig.ask(CHAT, &chat(json!({}))).json()["choices"][0]["message"]["content"], "Whole");
}

#[test]
fn headers_that_never_end_lose_their_connection_but_a_slow_reply_does_not() {
    let rig = Rig::with(1, |server| server.header_timeout(Duration::from_secs(1)));
    let reply = start_slow(&rig, false, 400);
    for sent in ["", "GET /health HTTP/1.1\r\nHost: local"] {
        let mut connection = TcpStream::connect(rig.address).unwrap();
        connection.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        connection.write_all(sent.as_bytes()).unwrap();
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    }
    rig.controls().delay = Duration::ZERO;
    assert_eq!(Response::read(reply).json()["usage"]["completion_tokens"], 400);
}

#[test]
fn stopping_finishes_open_requests_and_takes_no_new_ones() {
    let mut rig = Rig::new();
    let open = start_slow(&rig, false, 400);
    wait_for_load(&rig, 1.0, 0.0);
    rig.stop();
    wait_until(|| TcpStream::connect(rig.address).is_err());
    rig.controls().delay = Duration::ZERO;
    assert_eq!(Response::read(open).json()["usage"]["completion_tokens"], 400);
    rig.join().unwrap();
}

#[test]
fn draining_gives_up_at_its_timeout() {
    let mut rig = Rig::with(1, |server| server.drain_timeout(Duration::from_millis(10)));
    let _open = start_slow(&rig, true, 4000);
    wait_for_load(&rig, 1.0, 0.0);
    rig.stop();
    assert_eq!(rig.join().unwrap_err().kind(), std::io::ErrorKind::TimedOut);
}

#[test]
fn a_lost_device_ends_streams_and_turns_health_red() {
    let rig = Rig::new();
    assert_eq!(rig.get("/health", &[]).status, 200);
    let open = start_slow(&rig, true, 4000);
    wait_for_load(&rig, 1.0, 0.0);
    rig.controls().is_lost = true;
    assert_eq!(Response::read(open).chunks().last().unwrap()["error"]["code"], "device_lost");
    wait_until(|| rig.get("/health", &[]).status != 200);
    assert_eq!(rig.get("/health", &[]).failure(), "503 device_lost");
    assert_eq!(rig.ask(CHAT, &chat(json!({"stream": true}))).failure(), "503 device_lost");
}
