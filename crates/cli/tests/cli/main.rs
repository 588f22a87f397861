//! The command as scripts call it.

mod contexts;
mod conversion;
mod decisions;
mod drafts;
mod environment;
mod failures;
mod files;
mod measure;
mod run;
mod structured;
mod support;
mod text;
