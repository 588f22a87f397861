//! Asks one yes/no question of each sliding window of a long text.

use std::ops::Range;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use weftline_tokenize::Markers;

use crate::ask::{LOW_LABEL_MASS, low_mass};
use crate::error::refuse;
use crate::json::{self, from_json, read_object, required};
use crate::plan::Plan;
use crate::{Decider, Error, Question, Result, Usage, probe};

const DEFAULT_WINDOW: usize = 512;
const DEFAULT_OVERLAP: usize = 128;
const DEFAULT_THRESHOLD: f64 = 0.5;
/// Tokens that are left free in the context, since a window may take a few more tokens in its prompt than in
/// the text.
const SLACK: usize = 8;

/// A long text and what to look for in it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScanRequest {
    /// The text to scan.
    pub state: String,
    /// A yes/no question, which is answered from logits.
    pub question: String,
    /// The number of tokens in a window. The default is 512, or what the context leaves.
    pub window: Option<usize>,
    /// The number of tokens that a window shares with the next. The default is 128, or half a window if that is
    /// less.
    pub overlap: Option<usize>,
    /// The lowest probability that counts as a match. The default is 0.5.
    pub threshold: f64,
}

/// What a scan found.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scan {
    /// Every window, in order.
    pub windows: Vec<Window>,
    /// The highest probability of any window, or 0 for an empty text.
    pub max: f64,
    /// The windows at or over the threshold.
    pub matches: Vec<Window>,
    /// The tokens that the scan evaluated.
    pub usage: Usage,
    /// Reasons to doubt the result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A window of the text, and the answer for that window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Window {
    /// The offset of the window's first byte.
    pub start: usize,
    /// The offset just past the window's last byte.
    pub end: usize,
    /// The probability of yes.
    pub probability: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScanRequestJson {
    state: Option<Value>,
    question: Option<String>,
    window: Option<usize>,
    overlap: Option<usize>,
    threshold: Option<f64>,
}

impl ScanRequest {
    /// A scan with the default windows and threshold.
    pub fn new(state: impl Into<String>, question: impl Into<String>) -> Self {
        Self {
            state: state.into(),
            question: question.into(),
            window: None,
            overlap: None,
            threshold: DEFAULT_THRESHOLD,
        }
    }

    /// Reads a scan request from parsed JSON, whose keys are the names of this struct's fields.
    pub fn from_value(value: Value) -> Result<Self> {
        let json: ScanRequestJson = read_object(value, "")?;
        Ok(Self {
            state: json::text(&required(json.state, "state", "the text to scan")?),
            question: required(json.question, "question", "a yes/no question")?,
            window: json.window,
            overlap: json.overlap,
            threshold: json.threshold.unwrap_or(DEFAULT_THRESHOLD),
        })
    }
}

from_json!(ScanRequest);

impl Decider {
    /// Asks a question of each window of a text, several in each batch.
    pub async fn scan(&self, request: &ScanRequest) -> Result<Scan> {
        self.scan_with_progress(request, |_, _| ()).await
    }

    /// Like [`scan`](Self::scan), but calls `progress` with the number of finished windows and their total.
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
        let plan = &Plan { id: "scan", question, format: self.profile.0.scan(), logits: true, head: None };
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
        let room = context.saturating_sub(tokens + SLACK);
        if room == 0 {
            return refuse(
                "question",
                format!("takes {tokens} tokens of a context of {context}; shorten it"),
            );
        }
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
            if window.probability >= request.threshold {
                scan.matches.push(window);
            }
            scan.max = scan.max.max(window.probability);
            scan.usage.input_tokens += tokens;
            label_mass += answer.label_mass.unwrap_or(0.0);
            progress(scan.windows.len(), total);
        }
        if label_mass < LOW_LABEL_MASS * total as f64 {
            scan.warnings.push(low_mass("question"));
        }
        Ok(scan)
    }

    /// Byte ranges that cover the text, each of at most `room` tokens.
    fn windows(&self, request: &ScanRequest, room: usize) -> Result<Vec<Range<usize>>> {
        let window = request.window.unwrap_or(DEFAULT_WINDOW.min(room));
        if !(1..=room).contains(&window) {
            let problem =
                format!("must be from 1 to the {room} tokens that the context leaves, not {window}");
            return refuse("window", problem);
        }
        let overlap = request.overlap.unwrap_or(DEFAULT_OVERLAP.min(window / 2));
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
