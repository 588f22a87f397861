//! Metrics for Prometheus. Those that gateways and dashboards read have vLLM's names.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use weftline::{Stats, Usage};

use crate::stage::Stage;

/// The media type of [`Metrics::report`].
pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the server counts itself. The other metrics are read from the model at each scrape.
pub(crate) struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    time_to_first_token: Histogram,
    time_per_output_token: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            responses: Family::default(),
            // From 1 ms to about 4 minutes, and from 0.5 ms to about 4 seconds.
            time_to_first_token: Histogram::new(exponential_buckets(0.001, 2.0, 19)),
            time_per_output_token: Histogram::new(exponential_buckets(0.0005, 2.0, 14)),
        }
    }

    /// Records the latencies of a finished reply.
    pub fn observe_reply(&self, usage: &Usage) {
        if usage.generated_tokens > 0 {
            self.time_to_first_token.observe((usage.queued + usage.prefill).as_secs_f64());
        }
        if usage.generated_tokens > 1 {
            self.time_per_output_token
                .observe(usage.decode.as_secs_f64() / f64::from(usage.generated_tokens - 1));
        }
    }

    /// All metrics, in the OpenMetrics text format.
    pub fn report(&self, model_name: &str, stats: &Stats, compiling: &Stage) -> String {
        let mut registry = Registry::default();
        registry.register("weftline_http_responses", "Responses, by status", self.responses.clone());

        // The library writes a label's value as it is given.
        let model_name = model_name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let of_model = registry.sub_registry_with_label(("model_name".into(), model_name.into()));
        register_gauges(of_model, stats, compiling);
        register_counters(of_model, stats, compiling);
        of_model.register(
            "vllm:time_to_first_token_seconds",
            "Time from a reply's arrival in the queue to its first token",
            self.time_to_first_token.clone(),
        );
        of_model.register(
            "vllm:request_time_per_output_token_seconds",
            "Mean time between the tokens of a reply",
            self.time_per_output_token.clone(),
        );

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("writing to a string cannot fail");
        text
    }
}

/// Counts each response by its status.
pub(crate) async fn count_response(State(metrics): State<Arc<Metrics>>, response: Response) -> Response {
    metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

fn register_gauges(registry: &mut Registry, stats: &Stats, compiling: &Stage) {
    let cache_usage = stats.used_bytes as f64 / stats.pool_limit_bytes.max(1) as f64;
    let help = "Share of the KV cache that requests hold, from 0 to 1";
    registry.register("vllm:kv_cache_usage_perc", help, ConstGauge::new(cache_usage));
    let gauges = [
        ("vllm:num_requests_running", "Requests in the batch", stats.running as i64),
        ("vllm:num_requests_waiting", "Requests that wait for a place in the batch", stats.waiting as i64),
        ("weftline_grammars_waiting", "Grammars that wait to be compiled", compiling.waiting() as i64),
        ("weftline_device_bytes", "Memory that the backend holds", stats.device_bytes as i64),
        ("weftline_prefix_cache_bytes", "Memory that only the prefix cache holds", stats.cached_bytes as i64),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value));
    }
}

/// The library adds `_total` to the name of each counter.
fn register_counters(registry: &mut Registry, stats: &Stats, compiling: &Stage) {
    let speculation = stats.speculation;
    let counters: [(&str, &str, u64); 10] = [
        ("vllm:prompt_tokens", "Prompt tokens", stats.prompt_tokens),
        ("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache", stats.cached_tokens),
        ("vllm:generation_tokens", "Tokens generated", stats.generated_tokens),
        ("vllm:num_preemptions", "Times that a request gave way to others", stats.preemptions),
        ("vllm:spec_decode_num_drafts", "Rounds of speculation", speculation.rounds),
        ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", speculation.drafted),
        ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens accepted", speculation.accepted),
        ("weftline_speculation_fallbacks", "Times that drafting gave way", speculation.fallbacks),
        ("weftline_grammars_compiled", "Grammars compiled", compiling.admitted()),
        ("weftline_grammars_costly", "Short grammars compiled among the large ones", compiling.retried()),
    ];
    for (name, help, value) in counters {
        registry.register(name, help, ConstCounter::new(value));
    }
}
