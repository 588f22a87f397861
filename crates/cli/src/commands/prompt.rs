//! `weftline prompt`: renders a chat request through the model's chat template.

use anyhow::{Context, Result, bail};
use weftline::openai::read_chat;
use weftline::protocol::CompletionInput;
use weftline::{ChatRequest, Error};
use weftline_chat::ToolChoice;

use crate::load::{ModelName, TemplateFlag};
use crate::{input, output};

/// Turn an OpenAI chat request on standard input into the text that the chat template renders
#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  echo '{"messages": [{"role": "user", "content": "Hi"}]}' | weftline prompt model.gguf
  weftline prompt model.gguf --chat-template-file other.jinja --date 2030-03-04 < request.json"#)]
pub struct Prompt {
    #[command(flatten)]
    model: ModelName,
    #[command(flatten)]
    template: TemplateFlag,
    /// The day that the template sees as today
    #[arg(long, value_name = "YYYY-MM-DD")]
    date: Option<String>,
}

impl Prompt {
    pub fn run(self) -> Result<()> {
        let builder = self.template.apply(self.model.builder())?;
        let inspection = self.model.inspect(builder)?;
        let mut template = match inspection.template() {
            Err(Error::NoTemplate) => {
                bail!("the model has no chat template; give one with --chat-template-file")
            }
            template => template?,
        };
        if let Some(date) = &self.date {
            template = template.date(date)?;
        }
        let request = read(&input::stdin_text()?)?;
        let rendered = template.render(&request)?;
        // Rendering needs no tokenizer, so one that is not supported only skips this comparison.
        if let Ok(tokenizer) = inspection.tokenizer() {
            match template.turn(&request, None, &tokenizer) {
                Ok(turn) if turn.prompt.text() == rendered.text() => {}
                Ok(_) => output::note(
                    "`run` and `serve` give the model another prompt, which includes what this template drops",
                ),
                Err(error) => {
                    let cause = output::one_line(&error.to_string());
                    output::note(format_args!("`run` and `serve` would refuse this request: {cause}"));
                }
            }
        }
        output::text(rendered.text())
    }
}

/// Reads a request as the server does.
fn read(text: &str) -> Result<ChatRequest> {
    let body = serde_json::from_str(text).context("the request is not JSON")?;
    let CompletionInput::Chat(mut chat) = read_chat(body)?.input else {
        bail!("the request has no `messages`")
    };
    if chat.tool_choice == ToolChoice::None {
        chat.tools.clear();
    }
    Ok(chat)
}
