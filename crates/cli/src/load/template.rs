//! The flag that replaces a model's chat template.

use std::path::PathBuf;

use anyhow::{Result, bail};
use weftline::Builder;

use crate::input;

/// Which chat template is used.
#[derive(clap::Args)]
pub struct TemplateFlag {
    /// Use this Jinja template in place of the model's own
    #[arg(long, value_name = "FILE")]
    pub chat_template_file: Option<PathBuf>,
}

impl TemplateFlag {
    pub fn apply(&self, builder: Builder) -> Result<Builder> {
        Ok(match self.read()? {
            Some(source) => builder.chat_template(source),
            None => builder,
        })
    }

    /// The template's source, if the flag is given.
    pub fn read(&self) -> Result<Option<String>> {
        let Some(path) = &self.chat_template_file else { return Ok(None) };
        let text = input::file_text(path)?;
        if text.trim().is_empty() {
            bail!("{} is empty; put a Jinja chat template in it", path.display());
        }
        Ok(Some(text))
    }
}
