//! One yes/no question over the windows of a long text.

use std::ops::Range;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use weftline_tokenize::Markers;

use crate::ask::{LOW_LABEL_MASS, Plan, low_mass};
use crate::error::refuse;
use crate::json::{self, Fields, from_json};
use crate::{Decider, Error, Question, Result, Usage, probe};

const WINDOW: usize = 512;
const OVERLAP: usize = 128;
/// A window may take a few more tokens in its prompt than it had in the text.
const SLACK: usize = 8;

/// A long text and what to look for in it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScanRequest {
    /// The text.
    pub state: String,
    /// A yes/no question, which is read by logits.
    pub question: String,
    /// Tokens in a window. By default 512, or what the context leaves.
    pub window: Option<usize>,
    /// Tokens that a window shares with the next. By default 128, or half a window if that is less.
    pub overlap: Option<usize>,
    /// The least probability of a match; 0.5 by default.
    pub threshold: f64,
}

/// What a scan found.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scan {
    /// Every window, in order.
    pub windows: Vec<Window>,
    /// The highest probability; 0 for an empty text.
    pub max: f64,
    /// The windows at or over the threshold.
    pub matches: Vec<Window>,
    /// What it cost.
    pub usage: Usage,
    /// Reasons to doubt it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A part of the text, and its answer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Window {
    /// Its first byte.
    pub start: usize,
    /// The byte after its last.
    pub end: usize,
    /// The probability of yes.
    pub probability: f64,
}

impl ScanRequest {
    /// A scan with the default windows and threshold.
    pub fn new(state: impl Into<String>, question: impl Into<String>) -> Self {
        Self { state: state.into(), question: question.into(), window: None, overlap: None, threshold: 0.5 }
    }

    /// Checks parsed JSON, whose keys are the names of the fields.
    pub fn from_value(value: Value) -> Result<Self> {
        let mut fields = Fields::new(value, "", &["state", "question", "window", "overlap", "threshold"])?;
        Ok(Self {
            state: json::text(&fields.required("state", "the text to scan")?),
            question: fields.required("question", "a yes/no question")?,
            window: fields.optional("window", "a number of tokens")?,
            overlap: fields.optional("overlap", "a number of tokens")?,
            threshold: fields.optional("threshold", "a probability")?.unwrap_or(0.5),
        })
    }
}

from_json!(ScanRequest);

impl Decider {
    /// Asks a question of each window of a text, several in each batch.
    pub async fn scan(&self, request: &ScanRequest) -> Result<Scan> {
        self.scan_with_progress(request, |_, _| ()).await
    }

    /// Scans, and tells `progress` how many windows are done and how many there are.
    pub async fn scan_with_progress(
        &self,
        request: &ScanRequest,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Scan> {
        if request.question.trim().is_empty() {
            return refuse("question", "is empty; ask a yes/no question");
        }
        if !(0.0..=1.0).contains(&request.threshold) {
            return refuse("threshold", format!("must be from 0 to 1, not {}", request.threshold));
        }
        let question = &Question::yes_no(&*request.question);
        let plan = &Plan { id: "scan", question, layout: self.profile.0.scan(), logits: true, head: None };
        let tokens = match self.probe(plan, "") {
            Err(Error::TooLong { tokens, .. }) => tokens,
            Err(Error::FarTooLong { context, .. }) => {
                return refuse(
                    "question",
                    format!("takes more than the context of {context} tokens; shorten it"),
                );
            }
            bare => bare?.length(),
        };
        let context = self.engine.context() as usize;
        let room @ 1.. = context.saturating_sub(tokens + SLACK) else {
            return refuse(
                "question",
                format!("takes {tokens} tokens of a context of {context}; shorten it"),
            );
        };
        let ranges = self.windows(request, room)?;

        let total = ranges.len();
        let mut scan = Scan::default();
        let mut label_mass = 0.0;
        let share = self.share_queue(total);
        let ask = |range: Range<usize>| async move {
            let probes = [self.probe(plan, &request.state[range.clone()])?];
            let (readings, tokens) = probe::read(self, &probes, share).await?;
            Result::<_>::Ok((range, plan.answer(&probes[0], &readings[0]), tokens))
        };
        let mut answers = stream::iter(ranges).map(ask).buffered(share.states);
        while let Some(answered) = answers.next().await {
            let (Range { start, end }, answer, tokens) = answered?;
            let window = Window { start, end, probability: answer.probabilities()[0] };
            scan.windows.push(window);
            scan.matches.extend((window.probability >= request.threshold).then_some(window));
            scan.max = scan.max.max(window.probability);
            scan.usage.input_tokens += tokens;
            label_mass += answer.label_mass.unwrap_or(0.0);
            progress(scan.windows.len(), total);
        }
        scan.warnings.extend((label_mass < LOW_LABEL_MASS * total as f64).then(|| low_mass("question")));
        Ok(scan)
    }

    /// Byte ranges that cover the text, each of at most `room` tokens.
    fn windows(&self, request: &ScanRequest, room: usize) -> Result<Vec<Range<usize>>> {
        let window = request.window.unwrap_or(WINDOW.min(room));
        if !(1..=room).contains(&window) {
            let problem =
                format!("must be from 1 to the {room} tokens that the context leaves, not {window}");
            return refuse("window", problem);
        }
        let overlap = request.overlap.unwrap_or(OVERLAP.min(window / 2));
        if overlap >= window {
            return refuse(
                "overlap",
                format!("must be less than the window of {window} tokens, not {overlap}"),
            );
        }
        let offsets = self.tokenizer.encode_with(&request.state, Markers::Nowhere).offsets;
        let mut ranges = Vec::new();
        for first in (0..offsets.len()).step_by(window - overlap) {
            let end = offsets.len().min(first + window);
            ranges.push(offsets[first].start..offsets[end - 1].end);
            if end == offsets.len() {
                break;
            }
        }
        Ok(ranges)
    }
}
