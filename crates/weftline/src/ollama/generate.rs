//! Reads a request to `/api/generate`.

use serde::Deserialize;
use serde_json::Value;

use super::context;
use super::encoder::{ResponseEncoder, Shape};
use super::keep_alive::KeepAlive;
use super::request::read_shared_fields;
use crate::protocol::{ApiError, CompletionInput, Job, JsonRequest, ServedModel, TextOrIds};
use crate::{ChatRequest, Message, Role};

#[derive(Default, Deserialize)]
#[serde(default)]
struct GenerateFields {
    prompt: String,
    suffix: String,
    system: String,
    /// A Go template to use in place of the model's.
    template: String,
    raw: bool,
}

pub(super) fn answer(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&["context"])?;
    json.refuse_unless("images", "[]")?;
    let keep_alive = KeepAlive::read(&mut json)?;
    let fields: GenerateFields = json.take()?;
    if fields.prompt.is_empty() && fields.suffix.is_empty() {
        let encoder = ResponseEncoder::new(Shape::Generate { history: None }, served.name());
        return Ok(keep_alive.apply(Job::Respond(encoder.empty_response(keep_alive.done_reason()))));
    }

    let history = match json.take_value("context") {
        Some(numbers) => context::decode(numbers)?,
        None => Vec::new(),
    };
    let suffix = Some(fields.suffix.clone()).filter(|suffix| !suffix.is_empty());
    let input = read_input(served, fields, history)?;
    let history = match &input {
        CompletionInput::Chat(chat) => Some(chat.messages.clone()),
        CompletionInput::Prompts { .. } => None,
    };
    let mut request = read_shared_fields(input, json)?;
    request.suffix = suffix;
    let encoder = ResponseEncoder::new(Shape::Generate { history }, served.name());
    let prepared = served.prepare(request, Box::new(encoder))?;
    Ok(keep_alive.apply(Job::Generate(Box::new(prepared))))
}

/// The prompt as the user's next message after `history`, or as a plain text where no chat template applies.
fn read_input(
    served: &ServedModel,
    fields: GenerateFields,
    mut history: Vec<Message>,
) -> Result<CompletionInput, ApiError> {
    let is_raw = match fields.template.replace(' ', "").as_str() {
        "" => fields.raw,
        "{{.Prompt}}" => true,
        _ => return Err(ApiError::unsupported("template", "; format the prompt yourself, and set `raw`")),
    };
    let is_conversation = !fields.system.is_empty() || !history.is_empty();
    if is_raw && (is_conversation || !fields.suffix.is_empty()) {
        return Err(ApiError::invalid("raw", "a raw prompt takes no `system`, `context` or `suffix`"));
    }
    let is_base_model = served.model().template().is_err();
    if is_raw || !fields.suffix.is_empty() || (is_base_model && !is_conversation) {
        return Ok(CompletionInput::Prompts { prompts: vec![TextOrIds::Text(fields.prompt)], echo: false });
    }

    if !fields.system.is_empty() {
        history.retain(|message| message.role != Role::System);
        history.insert(0, Message::system(fields.system));
    }
    history.push(Message::user(fields.prompt));
    Ok(CompletionInput::Chat(ChatRequest::new(history)))
}
