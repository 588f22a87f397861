//! Metrics for Prometheus. Those that gateways and dashboards read have vLLM's names.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::response::Response;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use weftline::Usage;

use crate::pool::ModelReport;
use crate::stage::Stage;

/// The media type of [`Metrics::report`].
pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The name and the help text of a metric that each model has, and the function that reads its value.
type ModelMetric = (&'static str, &'static str, fn(&ModelReport) -> u64);

const MODEL_GAUGES: [ModelMetric; 5] = [
    ("vllm:num_requests_running", "Requests in the batch", |model| model.stats.running as u64),
    (
        "vllm:num_requests_waiting",
        "Requests that wait for a place in the batch or for the model to load",
        |model| (model.stats.waiting + model.waiting_for_load) as u64,
    ),
    ("weftline_device_bytes", "Memory that the backend holds", |model| model.stats.device_bytes),
    ("weftline_prefix_cache_bytes", "Memory that only the prefix cache holds", |model| {
        model.stats.cached_bytes
    }),
    ("weftline_model_loaded", "Whether the model is loaded", |model| model.is_loaded.into()),
];

/// The library adds `_total` to the name of each counter.
const MODEL_COUNTERS: [ModelMetric; 9] = [
    ("vllm:prompt_tokens", "Prompt tokens", |model| model.stats.prompt_tokens),
    ("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache", |model| model.stats.cached_tokens),
    ("vllm:generation_tokens", "Tokens generated", |model| model.stats.generated_tokens),
    ("vllm:num_preemptions", "Times that a request gave way to others", |model| model.stats.preemptions),
    ("vllm:spec_decode_num_drafts", "Rounds of speculation", |model| model.stats.speculation.rounds),
    ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", |model| model.stats.speculation.drafted),
    ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted", |model| model.stats.speculation.accepted),
    ("weftline_speculation_fallbacks", "Times that drafting gave way", |model| {
        model.stats.speculation.fallbacks
    }),
    ("weftline_model_loads", "Times that the model was loaded", |model| model.loads),
];

type ModelLabel = [(&'static str, String); 1];

/// What the server counts itself. The other metrics are read from the models at each scrape.
pub(crate) struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    time_to_first_token: Family<ModelLabel, Histogram>,
    time_per_output_token: Family<ModelLabel, Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            responses: Family::default(),
            // From 1 ms to about 4 minutes, and from 0.5 ms to about 4 seconds.
            time_to_first_token: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 2.0, 19))
            }),
            time_per_output_token: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.0005, 2.0, 14))
            }),
        }
    }

    /// Records the latencies of a finished reply.
    pub fn observe_reply(&self, model_name: &str, usage: &Usage) {
        let label = model_label(model_name);
        if usage.generated_tokens > 0 {
            self.time_to_first_token
                .get_or_create(&label)
                .observe((usage.queued + usage.prefill).as_secs_f64());
        }
        if usage.generated_tokens > 1 {
            let seconds = usage.decode.as_secs_f64() / f64::from(usage.generated_tokens - 1);
            self.time_per_output_token.get_or_create(&label).observe(seconds);
        }
    }

    /// All metrics, in the OpenMetrics text format.
    pub fn report(&self, models: &[ModelReport], compiling: &Stage) -> String {
        let mut registry = Registry::default();
        registry.register("weftline_http_responses", "Responses, by status", self.responses.clone());
        register_grammars(&mut registry, compiling);
        register_gauges(&mut registry, models);
        register_counters(&mut registry, models);
        self.register_histograms(&mut registry, models);

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("writing to a string cannot fail");
        text
    }

    fn register_histograms(&self, registry: &mut Registry, models: &[ModelReport]) {
        // A model that has finished no reply gets empty histograms.
        for model in models {
            drop(self.time_to_first_token.get_or_create(&model_label(&model.name)));
            drop(self.time_per_output_token.get_or_create(&model_label(&model.name)));
        }
        registry.register(
            "vllm:time_to_first_token_seconds",
            "Time from a reply's arrival in the queue to its first token",
            self.time_to_first_token.clone(),
        );
        registry.register(
            "vllm:request_time_per_output_token_seconds",
            "Mean time between the tokens of a reply",
            self.time_per_output_token.clone(),
        );
    }
}

/// Counts each response by its status.
pub(crate) async fn count_response(State(metrics): State<Arc<Metrics>>, response: Response) -> Response {
    metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

/// The library writes a label's value as it is given, so the name is escaped here.
fn model_label(name: &str) -> ModelLabel {
    [("model_name", name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))]
}

fn register_grammars(registry: &mut Registry, compiling: &Stage) {
    let waiting = ConstGauge::new(compiling.waiting() as i64);
    registry.register("weftline_grammars_waiting", "Grammars that wait to be compiled", waiting);
    registry.register(
        "weftline_grammars_compiled",
        "Grammars compiled",
        ConstCounter::new(compiling.admitted()),
    );
    let costly = ConstCounter::new(compiling.retried());
    registry.register("weftline_grammars_costly", "Short grammars compiled among the large ones", costly);
}

fn register_gauges(registry: &mut Registry, models: &[ModelReport]) {
    let cache_usage = Family::<ModelLabel, Gauge<f64, AtomicU64>>::default();
    for ModelReport { name, stats, .. } in models {
        let share = stats.used_bytes as f64 / stats.pool_limit_bytes.max(1) as f64;
        cache_usage.get_or_create(&model_label(name)).set(share);
    }
    let help = "Share of the KV cache that requests hold, from 0 to 1";
    registry.register("vllm:kv_cache_usage_perc", help, cache_usage);

    for (name, help, read) in MODEL_GAUGES {
        let family = Family::<ModelLabel, Gauge>::default();
        for model in models {
            family.get_or_create(&model_label(&model.name)).set(read(model) as i64);
        }
        registry.register(name, help, family);
    }
}

fn register_counters(registry: &mut Registry, models: &[ModelReport]) {
    for (name, help, read) in MODEL_COUNTERS {
        let family = Family::<ModelLabel, Counter>::default();
        for model in models {
            family.get_or_create(&model_label(&model.name)).inc_by(read(model));
        }
        registry.register(name, help, family);
    }
}
