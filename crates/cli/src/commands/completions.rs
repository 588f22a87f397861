//! `weftline completions`: prints a shell completion script.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Arguments, output};

/// Print a script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weftline completions bash > ~/.local/share/bash-completion/completions/weftline
  weftline completions zsh > ~/.zfunc/_weftline
  weftline completions fish > ~/.config/fish/completions/weftline.fish
  weftline completions powershell >> $PROFILE")]
pub struct Completions {
    /// The shell to complete in
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        // The generator panics if a write fails, as one to a closed pipe does.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "weftline", &mut script);
        output::text(String::from_utf8(script)?)
    }
}
