use anyhow::{Context, Result, bail};
use weftline::{ChatRequest, Error};
use weftline_chat::ToolChoice;
use weftline_chat::openai::{Input, Request};

use crate::load::{ModelName, TemplateFlag};
use crate::{input, output};

/// Turn an OpenAI chat request on standard input into the exact prompt text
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
        let mut template = match self.model.inspect(builder)?.template() {
            Err(Error::NoTemplate) => {
                bail!("the model has no chat template; give one with --chat-template-file")
            }
            template => template?,
        };
        if let Some(date) = &self.date {
            template = template.date(date)?;
        }
        output::text(template.render(&read(&input::stdin_text()?)?)?.text())
    }
}

/// Reads a request as the server does.
fn read(text: &str) -> Result<ChatRequest> {
    let body = serde_json::from_str(text).context("the request is not JSON")?;
    let Input::Chat(mut chat) = Request::chat(body)?.input else { bail!("the request has no `messages`") };
    if chat.tool_choice == ToolChoice::None {
        chat.tools.clear();
    }
    Ok(chat)
}
