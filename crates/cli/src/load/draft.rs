//! The flags for speculative decoding.

use std::ffi::OsString;

use clap::ValueEnum;
use weftline::{Builder, Speculate};

use crate::commands::Usage;

/// Where draft tokens come from, and when they are used.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Speculation")]
pub struct DraftFlags {
    /// A DSpark draft or a small model with the same tokens, named as MODEL is; or lookup, to draft from the text so far
    #[arg(long, value_name = "MODEL|lookup")]
    draft: Option<OsString>,
    /// When to use the draft
    #[arg(long, value_enum, value_name = "WHEN", default_value_t = SpeculateFlag::Auto)]
    speculate: SpeculateFlag,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SpeculateFlag {
    /// While that is faster
    Auto,
    /// Whenever a reply runs alone
    On,
    /// Never; the draft is not loaded
    Off,
}

impl DraftFlags {
    pub fn is_given(&self) -> bool {
        self.draft.is_some()
    }

    pub fn apply(&self, builder: Builder) -> Result<Builder, Usage> {
        let builder = builder.speculate(match self.speculate {
            SpeculateFlag::Auto => Speculate::Auto,
            SpeculateFlag::On => Speculate::On,
            SpeculateFlag::Off => Speculate::Off,
        });
        match self.draft.as_deref() {
            Some(name) if name == "lookup" => Ok(builder.draft_lookup()),
            Some(name) => Ok(builder.draft_model(name)),
            None if self.speculate == SpeculateFlag::On => {
                Err(Usage("--speculate on needs a draft; add --draft".into()))
            }
            None => Ok(builder),
        }
    }
}
