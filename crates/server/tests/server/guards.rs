//! Bad and unauthorized requests are refused, before any stream starts.

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

use crate::client::{CHAT, Response, chat};
use crate::rig::{CONTEXT, Rig};

#[test]
fn bad_requests_get_a_status_and_a_code() {
    let rig = Rig::new();
    let saying = |text: &str| json!({"messages": [{"role": "user", "content": text}]});
    let cases = [
        (saying(&"7".repeat(CONTEXT as usize)), "400 context_length_exceeded"),
        (saying("refuse"), "400 template_error"),
        (saying("spin"), "400 template_error"),
        (json!({"messages": []}), "400 invalid_value"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "400 invalid_value"),
        (json!({"json_schema": {"type": "string", "pattern": "(a"}}), "400 invalid_constraint"),
        (json!({"regex": "a", "ignore_eos": true}), "400 invalid_constraint"),
        (json!({"tool_choice": "required"}), "400 invalid_value"),
        (json!({"logit_bias": {"288": 1}}), "400 invalid_value"),
        (json!({"typical_p": 0.5}), "400 unsupported_parameter"),
        (json!({"metadata": (0..64).fold(json!(0), |inner, _| json!([inner]))}), "400 invalid_json"),
    ];
    for (fields, failure) in cases {
        let mut request = chat(fields);
        request["stream"] = true.into();
        assert_eq!(rig.ask(CHAT, &request).failure(), failure);
    }
    let refusal = rig.ask(CHAT, &chat(saying("refuse"))).json();
    assert!(refusal["error"]["message"].as_str().unwrap().contains("No, thank you"), "{refusal}");
    for body in ["", "{", "[]", &"[".repeat(100_000)] {
        assert_eq!(Response::read(rig.send(CHAT, &[], body)).failure(), "400 invalid_json");
    }
    assert_eq!(rig.get("/v2", &[]).failure(), "404 not_found");
    assert_eq!(rig.get("/v1/models/other", &[]).failure(), "404 model_not_found");
    assert_eq!(rig.get("/v1/models/%ff", &[]).failure(), "400 invalid_value");
    assert_eq!(rig.get("/v1/completions", &[]).failure(), "405 method_not_allowed");
    assert_eq!(rig.model.stats().prompt_tokens, 0);
}

#[test]
fn a_body_may_have_a_byte_order_mark_and_crlf_but_no_other_encoding() {
    let rig = Rig::new();
    let question = r#""questions": {"q": {"type": "noul", "instructions": "Hot?"}}"#;
    for (route, fields) in [
        ("POST /tokenize", r#""prompt": "é""#.into()),
        ("POST /v1/systemone", format!(r#""state": "é", {question}"#)),
    ] {
        let send = |body: &[u8]| Response::read(rig.send(route, &[], body));
        let plain = format!("{{{fields}}}");
        let windows = format!("\u{FEFF}{{\r\n{fields}\r\n}}\r\n");
        let [wanted, found] = [&plain, &windows].map(|text| send(text.as_bytes()));
        assert_eq!((wanted.status, found.status), (200, 200), "{}", found.body);
        assert!(["tokens", "answers"].iter().all(|&key| found.json()[key] == wanted.json()[key]));
        for (text, bytes) in [(plain, u16::to_be_bytes as fn(u16) -> [u8; 2]), (windows, u16::to_le_bytes)] {
            let refusal = send(&text.encode_utf16().flat_map(bytes).collect::<Vec<_>>());
            assert!(refusal.failure() == "400 invalid_json" && refusal.body.contains("is UTF-16"));
        }
        assert!(send(b"\"caf\xE9\"").body.contains("not UTF-8 at byte 4"));
    }
}

#[test]
fn the_body_limit_is_exact() {
    let rig = Rig::with(1, |server| server.body_limit(100));
    let of = |length: usize| {
        Response::read(rig.send("POST /tokenize", &[], format!("{:length$}", r#"{"prompt": "a"}"#)))
    };
    assert_eq!(of(100).json()["count"], 1);
    assert_eq!(of(101).failure(), "413 body_too_large");
}

#[test]
fn a_zstd_body_is_held_to_the_limit_once_unpacked() {
    let rig = Rig::with(1, |server| server.body_limit(1000));
    let send = |encoding: &str, body: &[u8]| {
        Response::read(rig.send("POST /tokenize", &[&format!("Content-Encoding: {encoding}")], body))
    };
    let packed = |length: usize| {
        let text = format!("{:length$}", r#"{"prompt": "a"}"#);
        compress_to_vec(text.as_bytes(), CompressionLevel::Fastest)
    };
    assert_eq!(send("zstd", &packed(1000)).json()["count"], 1);
    assert_eq!(send("ZSTD", &packed(1000)).json()["count"], 1);
    let refusal = send("zstd", &packed(1001));
    assert!(refusal.failure() == "413 body_too_large" && refusal.body.contains("unpacks to over 1000"));
    assert_eq!(send("zstd", b"not zstd").failure(), "400 invalid_json");
    assert_eq!(send("br", b"{}").failure(), "415 unsupported_encoding");
    assert_eq!(send("utf-8", br#"{"prompt": "a"}"#).json()["count"], 1);
}

#[test]
fn a_client_that_is_still_sending_gets_the_refusal_of_its_body() {
    let rig = Rig::with(1, |server| server.body_limit(100));
    let refusal = Response::read(rig.send("POST /tokenize", &[], " ".repeat(32 << 20)));
    assert_eq!(refusal.failure(), "413 body_too_large");
}

#[test]
fn only_an_allowed_page_may_read_responses_and_errors() {
    let rig = Rig::with(1, |server| server.api_key("secret").allow_origin("https://app.test"));
    let refusal = rig.get("/v1/models", &["Origin: https://app.test"]);
    assert!(refusal.status == 401 && refusal.head.contains("access-control-allow-origin: https://app.test"));
    let preflight = |origin: &str| {
        let headers = [origin, "Access-Control-Request-Headers: authorization,x-client"];
        Response::read(rig.send("OPTIONS /v1/chat/completions", &headers, ""))
    };
    let allowed = preflight("Origin: https://app.test");
    assert!(
        allowed.head.contains("access-control-allow-headers: authorization,x-client"),
        "{}",
        allowed.head
    );
    let foreign = preflight("Origin: https://other.test");
    assert!(foreign.status == 403 && !foreign.head.contains("access-control"), "{}", foreign.head);
}

#[test]
fn foreign_hosts_and_origins_must_be_allowed() {
    let rig = Rig::with(1, |server| {
        server.allow_host("llm.test").allow_host("port.test:80").allow_origin("https://app.test")
    });
    let allowed = [
        "Host: localhost:1",
        "Host: [::1]:1",
        "Host: LLM.test",
        "Host: port.test:80",
        "Origin: http://127.0.0.1:5173",
        "Origin: https://app.test",
        "Origin: app://obsidian.md",
        "Origin: tauri://app",
        "Origin: vscode-file://vscode-app",
        "Origin: vscode-webview://x",
    ];
    for header in allowed {
        assert_eq!(rig.get("/v1/models", &[header]).json()["data"][0]["id"], "tiny", "{header}");
    }
    for host in ["other.test", "localhost.other.test", "192.0.2.1", "llm.test.other.test", "port.test:81"] {
        assert_eq!(rig.get("/v1/models", &[&format!("Host: {host}")]).failure(), "403 host_not_allowed");
    }
    for origin in [
        "https://other.test",
        "null",
        "file://",
        "https://tauri",
        "http://localhost.other.test",
        "http://app.test",
    ] {
        assert_eq!(
            rig.get("/v1/models", &[&format!("Origin: {origin}")]).failure(),
            "403 origin_not_allowed"
        );
    }
}

#[test]
fn the_servers_own_page_may_call_it_unless_any_host_is_allowed() {
    let own_page = ["Host: llm.test:8080", "Origin: http://llm.test:8080"];
    let rig = Rig::with(1, |server| server.allow_host("llm.test"));
    assert_eq!(rig.get("/v1/models", &own_page).status, 200);
    let other_port = ["Host: llm.test:8080", "Origin: http://llm.test:3000"];
    assert_eq!(rig.get("/v1/models", &other_port).failure(), "403 origin_not_allowed");
    let rig = Rig::with(1, |server| server.allow_host("*"));
    assert_eq!(rig.get("/v1/models", &own_page).failure(), "403 origin_not_allowed");
}

#[test]
fn a_key_guards_all_but_probes_and_preflights() {
    let rig = Rig::with(1, |server| server.api_key("secret"));
    for headers in [&[][..], &["Authorization: Bearer secre"], &["Authorization: Basic secret"]] {
        assert_eq!(rig.get("/v1/models", headers).failure(), "401 invalid_api_key");
        assert_eq!(Response::read(rig.send("POST /tokenize", headers, "{}")).status, 401);
    }
    assert_eq!(rig.get("/v1/models", &["Authorization: Bearer secret"]).status, 200);
    assert_eq!(rig.get("/health", &[]).status, 200);
    assert_eq!(rig.metric("weftline_http_responses_total{status=\"401\"}"), 6.0);
    let preflight =
        Response::read(rig.send("OPTIONS /v1/completions", &["Origin: http://localhost:3000"], ""));
    assert!(
        preflight.status == 204
            && preflight.head.contains("access-control-allow-origin: http://localhost:3000")
    );
}

#[test]
fn only_generation_answers_to_the_name_of_another_model() {
    let rig = Rig::new();
    let questions = json!({"q": {"type": "noul", "instructions": "Hot?"}});
    let ask = |route: &str, request: &Value, model: Value| {
        let mut request = request.clone();
        request["model"] = model;
        rig.ask(route, &request)
    };
    let embedding = json!({"input": "a"});
    let decision = json!({"state": "a", "questions": questions});
    let tokenizing = json!({"prompt": "a"});
    for (route, request) in [
        ("POST /v1/embeddings", &embedding),
        ("POST /v1/systemone", &decision),
        ("POST /tokenize", &tokenizing),
    ] {
        let refusal = ask(route, request, json!("nomic-embed-text"));
        assert_eq!(refusal.failure(), "404 model_not_found");
        assert!(refusal.body.contains("`tiny`"), "{}", refusal.body);
        assert_eq!(ask(route, request, json!("tiny")).status, 200);
        assert_eq!(rig.ask(route, request).status, 200);
    }
    assert_eq!(ask("POST /v1/systemone", &decision, json!("jev-latest")).json()["model"], "tiny");
    assert_eq!(ask("POST /v1/embeddings", &embedding, json!("jev-latest")).status, 404);
    assert_eq!(ask(CHAT, &chat(json!({"max_tokens": 1})), json!("gpt-4")).json()["model"], "tiny");
    assert_eq!(ask("POST /v1/completions", &tokenizing, json!("gpt-4")).json()["model"], "tiny");
}
