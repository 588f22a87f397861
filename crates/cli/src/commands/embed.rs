//! `weftline embed`: prints an embedding for each document.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::value::RawValue;
use weftline::decide::{self, EmbedRequest, Error, Pooling};

use crate::deciding::{self, DecisionLoadFlags};
use crate::documents::{Document, DocumentFlags, Inputs, SomeFailed};
use crate::load::ModelName;
use crate::output;
use crate::progress::Bar;

/// How many documents are under way at once.
const MAX_IN_FLIGHT: usize = 16;

/// Print an embedding (pooled hidden states) for each document
#[derive(clap::Args)]
#[command(after_help = "\
Prints {\"id\", \"embedding\", \"tokens\"} for each document, in order. The exit status is 3 if some failed.

Examples:
  weftline embed model.gguf notes/
  echo 'A lamp in pieces' | weftline embed model.gguf -")]
pub struct Embed {
    #[command(flatten)]
    model: ModelName,
    /// JSON Lines, CSV or text files, or folders of texts
    #[arg(default_value = "-")]
    input: Vec<PathBuf>,
    #[command(flatten)]
    documents: DocumentFlags,
    /// How hidden states become one vector [default: as the model's files say, else last]
    #[arg(long, value_enum)]
    pooling: Option<PoolingFlag>,
    /// Do not scale each vector to length 1
    #[arg(long)]
    no_normalize: bool,
    /// Accepted for uniformity: the output is always JSON
    #[arg(long, hide = true)]
    json: bool,
    #[command(flatten)]
    load: DecisionLoadFlags,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum PoolingFlag {
    /// The hidden state of the last token
    Last,
    /// The mean of all hidden states
    Mean,
    /// The hidden state of the first token (CLS pooling)
    First,
    /// The largest value in each dimension
    Max,
    /// The mean in which the nth token has the weight n
    WeightedMean,
    /// The sum of all hidden states, divided by the square root of their number
    MeanSqrtLen,
}

#[derive(Serialize)]
struct Line<'a> {
    id: &'a RawValue,
    embedding: &'a [f32],
    tokens: usize,
}

#[derive(Serialize)]
struct ErrorLine<'a> {
    id: &'a RawValue,
    error: String,
}

impl Embed {
    pub fn run(self) -> Result<()> {
        let documents = self.documents.read(&Inputs::list(&self.input)?, &[])?;
        let decider = self.load.open(&self.model)?.decider();
        // The outer error fails one document, and the inner error ends the command.
        let embed = async |document: &Document| {
            // An editor's final newline would be the last token of every file.
            let mut request = EmbedRequest::new([document.text.clone()?.trim_end_matches('\n')]);
            request.pooling = self.pooling.map(|pool| match pool {
                PoolingFlag::Last => Pooling::Last,
                PoolingFlag::Mean => Pooling::Mean,
                PoolingFlag::First => Pooling::First,
                PoolingFlag::Max => Pooling::Max,
                PoolingFlag::WeightedMean => Pooling::WeightedMean,
                PoolingFlag::MeanSqrtLen => Pooling::MeanSqrtLen,
            });
            request.normalize = Some(!self.no_normalize);
            match decider.embed(&request).await {
                Err(Error::TooLong { tokens, context, .. }) => Err(format!(
                    "{} has {tokens} tokens, but the context holds {context}; split it or raise --ctx-size",
                    document.place
                )),
                Err(Error::FarTooLong { context, .. }) => Err(format!(
                    "{} has far more tokens than the {context} that the context holds; split it or raise --ctx-size",
                    document.place
                )),
                // An unsupported pooling would fail every document, so it ends the command.
                Err(error) if matches!(&error, Error::Field { field, .. } if field == "pooling") => {
                    Ok(Err(error))
                }
                Err(error) if deciding::affects_one_document(&error) => {
                    Err(format!("{}: {error}", document.place))
                }
                outcome => Ok(outcome),
            }
        };
        let outcomes = std::pin::pin!(stream::iter(&documents).map(embed).buffered(MAX_IN_FLIGHT));
        let mut bar = Bar::default();
        let mut failed = 0;
        let total = documents.len();
        let mut outcomes = outcomes.enumerate();
        while let Some((index, outcome)) = decide::wait(outcomes.next()) {
            let id = &documents[index].id;
            failed += usize::from(outcome.is_err());
            match outcome {
                Ok(embedded) => {
                    let embedded = embedded?;
                    output::json(&Line { id, embedding: &embedded.vectors[0], tokens: embedded.tokens })?;
                }
                Err(error) => output::json(&ErrorLine { id, error })?,
            }
            bar.count("embedding", index + 1, total);
        }
        if failed == 0 { Ok(()) } else { Err(SomeFailed { failed, total }.into()) }
    }
}
