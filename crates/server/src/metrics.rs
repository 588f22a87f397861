//! Prometheus's text format. What gateways read has vLLM's names.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use crate::app::App;

/// How many responses have had each status.
#[derive(Default)]
pub(crate) struct Responses(Mutex<BTreeMap<u16, u64>>);

impl Responses {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u16, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) async fn count(State(responses): State<Arc<Responses>>, response: Response) -> Response {
    *responses.lock().entry(response.status().as_u16()).or_default() += 1;
    response
}

pub(crate) async fn report(State((app, responses)): State<(Arc<App>, Arc<Responses>)>) -> impl IntoResponse {
    let stats = app.api.model().stats();
    let drafts = stats.speculation;
    let usage = stats.used_bytes as f64 / stats.pool_limit_bytes.max(1) as f64;
    let series = [
        ("vllm:num_requests_running", "Requests in the batch.", stats.running as f64),
        ("vllm:num_requests_waiting", "Requests that wait for a place in it.", stats.waiting as f64),
        ("vllm:kv_cache_usage_perc", "Share of the cache that requests hold, from 0 to 1.", usage),
        ("vllm:prompt_tokens_total", "Prompt tokens.", stats.prompt_tokens as f64),
        ("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.", stats.cached_tokens as f64),
        ("vllm:generation_tokens_total", "Tokens generated.", stats.generated_tokens as f64),
        ("vllm:num_preemptions_total", "Times that a request gave way to others.", stats.preemptions as f64),
        ("vllm:spec_decode_num_drafts_total", "Rounds of speculation.", drafts.rounds as f64),
        ("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted.", drafts.drafted as f64),
        ("vllm:spec_decode_num_accepted_tokens_total", "Drafted tokens accepted.", drafts.accepted as f64),
        ("weftline_speculation_fallbacks_total", "Times that drafting gave way.", drafts.fallbacks as f64),
        ("weftline_grammars_waiting", "Grammars that wait to be compiled.", app.compiling.waiting() as f64),
        ("weftline_grammars_compiled_total", "Grammars compiled.", app.compiling.admitted() as f64),
        ("weftline_device_bytes", "Memory that the backend holds.", stats.device_bytes as f64),
        (
            "weftline_prefix_cache_bytes",
            "Memory that only the prefix cache holds.",
            stats.cached_bytes as f64,
        ),
    ];
    let name = app.api.name().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let mut text = String::new();
    for (metric, help, value) in series {
        text += &format!("{}{metric}{{model_name=\"{name}\"}} {value}\n", heading(metric, help));
    }
    text += &heading("weftline_http_responses_total", "Responses, by status.");
    for (status, count) in responses.lock().iter() {
        text += &format!("weftline_http_responses_total{{status=\"{status}\"}} {count}\n");
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

fn heading(metric: &str, help: &str) -> String {
    let kind = if metric.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP {metric} {help}\n# TYPE {metric} {kind}\n")
}
