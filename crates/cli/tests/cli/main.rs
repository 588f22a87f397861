//! The command as scripts call it.

mod decisions;
mod failures;
mod files;
mod measure;
mod run;
mod structured;
mod support;
mod text;
