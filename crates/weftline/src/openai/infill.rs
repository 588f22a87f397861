//! llama.cpp's `/infill`, with which editors ask a code model to fill in the middle.

use serde::Deserialize;
use serde_json::{Value, json};

use super::PROTOCOL;
use super::request::read_shared_fields;
use crate::Part;
use crate::protocol::{
    ApiError, CompletionEvent, CompletionInput, CompletionRequest, ContextFile, Encoder, FinishReason,
    FinishedChoice, Framing, Handler, Job, JsonRequest, Protocol, Route, ServedModel, TextOrIds, TotalUsage,
};

/// The table with which a server serves `/infill`. Unlike OpenAI's streams, its streams end with no `[DONE]`.
pub static INFILL_PROTOCOL: Protocol = Protocol {
    routes: &[Route { path: "/infill", handler: Handler::Post(infill) }],
    framing: Framing { end: "", ..PROTOCOL.framing },
    ..PROTOCOL
};

#[derive(Deserialize)]
struct InfillFields {
    input_prefix: Option<String>,
    input_suffix: Option<String>,
    #[serde(default)]
    input_extra: Vec<ExtraFile>,
    /// The text between `input_prefix` and the cursor.
    #[serde(default)]
    prompt: String,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `text`")]
struct ExtraFile {
    filename: Option<String>,
    text: String,
}

fn infill(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&["logit_bias"])?;
    json.refuse_unless("n", "1")?;
    let fields: InfillFields = json.take()?;
    let prefix = fields.input_prefix.ok_or_else(|| ApiError::missing("input_prefix"))?;
    let suffix = fields.input_suffix.ok_or_else(|| ApiError::missing("input_suffix"))?;

    let prompts = vec![TextOrIds::Text(prefix + &fields.prompt)];
    let mut request = CompletionRequest::new(CompletionInput::Prompts { prompts, echo: false });
    request.suffix = Some(suffix);
    for file in fields.input_extra {
        request.context_files.push(ContextFile { name: file.filename.unwrap_or_default(), text: file.text });
    }
    let mut request = read_shared_fields(request, json)?;
    request.stream_usage = true;

    let encoder = InfillEncoder { model_name: served.name().to_owned(), reason: FinishReason::Eos };
    Ok(Job::Generate(Box::new(served.prepare(request, Box::new(encoder))?)))
}

#[derive(Debug)]
struct InfillEncoder {
    model_name: String,
    /// Why a streamed reply ended, which the last chunk tells together with the usage.
    reason: FinishReason,
}

impl Encoder for InfillEncoder {
    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value> {
        let mut chunks = Vec::new();
        match event {
            CompletionEvent::Started { .. } => {}
            CompletionEvent::Delta { parts, .. } => {
                for part in parts {
                    if let Part::Text(text) = part {
                        chunks.push(json!({"content": text, "stop": false}));
                    }
                }
            }
            CompletionEvent::Finished { reason, .. } => self.reason = reason,
            CompletionEvent::Usage(usage) => chunks.push(self.final_object("", &self.reason, usage)),
        }
        chunks
    }

    fn response(&self, choices: Vec<FinishedChoice>, usage: TotalUsage) -> Value {
        self.final_object(choices[0].message.text(), &choices[0].reason, usage)
    }
}

impl InfillEncoder {
    /// A whole response, or the last chunk of a stream.
    fn final_object(&self, content: &str, reason: &FinishReason, usage: TotalUsage) -> Value {
        let (stop_type, stopping_word) = match reason {
            FinishReason::StopString(text) => ("word", text.as_str()),
            FinishReason::Length => ("limit", ""),
            _ => ("eos", ""),
        };
        json!({
            "content": content,
            "stop": true,
            "stop_type": stop_type,
            "stopping_word": stopping_word,
            "truncated": false,
            "model": self.model_name,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": usage.generated_tokens,
        })
    }
}
