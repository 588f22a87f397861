//! `weftline fit`: trains a classification head for each question.

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use weftline::decide::{self, Error, Example, FitReport, Head, Named, Quality, Questions};

use super::Usage;
use crate::deciding::{self, DecisionLoadFlags, ProfileFlag};
use crate::documents::{Document, DocumentFlags, Inputs};
use crate::load::ModelName;
use crate::progress::Bar;
use crate::questions::QuestionFlags;
use crate::{output, overwrite};

/// Train a head (a small classifier over hidden states) for each question from labelled examples
#[derive(clap::Args)]
#[command(after_help = "\
Each example has its text and, for each question, a column or key named after the question's id. A quarter
of them is held out, to compare the head with the logits method.

Examples:
  weftline fit model.gguf --questions questions.json examples.csv --output heads
  weftline ask model.gguf --questions questions.json new.csv --heads heads
  weftline fit model.gguf --question \"Is this spam?\" mail.xlsx --label-column Junk --output heads")]
pub struct Fit {
    #[command(flatten)]
    model: ModelName,
    /// JSON Lines, CSV or .xlsx files with a few hundred labelled examples
    #[arg(required = true)]
    examples: Vec<PathBuf>,
    #[command(flatten)]
    questions: QuestionFlags,
    /// The folder to write ID.bin into, for each question
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace heads of the same names in that folder
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    documents: DocumentFlags,
    /// The column or key of a question's labels; may be repeated, and one question needs no ID [default: the
    /// question's id, else label]
    #[arg(long, value_name = "[ID=]NAME")]
    label_column: Vec<String>,
    /// Cut the middle out of an example that has more tokens than this
    #[arg(long, value_name = "TOKENS")]
    clip: Option<NonZero<usize>>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    profile: ProfileFlag,
    #[command(flatten)]
    load: DecisionLoadFlags,
}

impl Fit {
    pub fn run(self) -> Result<()> {
        let profile = self.profile.read()?;
        let (questions, _) = self.questions.read()?;
        let inputs = Inputs::list(&self.examples)?;
        self.check_output(&questions, &inputs)?;
        let columns = self.label_columns(&questions)?;
        let labels: Vec<&str> = columns.iter().flat_map(|(_, names)| names).copied().collect();
        let documents = self.documents.read(&inputs, &labels)?;
        for (_, names) in &columns {
            check_labelled(&documents, names)?;
        }
        let texts = documents.iter().map(|document| document.text.as_deref());
        let texts: Vec<&str> =
            texts.collect::<Result<_, _>>().map_err(|fault| anyhow!("{fault}; mend or remove it"))?;
        std::fs::create_dir_all(&self.output)
            .with_context(|| format!("cannot make {}", self.output.display()))?;
        let model = self.load.open(&self.model)?;

        let mut examples = Vec::new();
        for (document, text) in documents.iter().zip(texts) {
            let mut example = match self.clip {
                Some(budget) => Example::new(decide::clip(text, budget.get(), model.tokenizer()).0),
                None => Example::new(text),
            };
            for (id, names) in &columns {
                if let Some(label) = label(document, names) {
                    example = example.label(*id, label.clone());
                }
            }
            examples.push(example);
        }
        let decider = model.decider().profile(profile);
        let mut bar = Bar::default();
        let fitting =
            decider.fit(&questions, &examples, move |done, total| bar.count("reading", done, total));
        let fitted = decide::wait(fitting).map_err(|error| match error {
            Error::Example { index, cause } => {
                anyhow::Error::new(*cause).context(documents[index].place.clone())
            }
            other => other.into(),
        })?;

        for (id, fitted) in fitted.iter() {
            let path = self.head_path(id)?;
            // Fitting takes long enough for a file to appear meanwhile.
            overwrite::check_replaceable(&path, self.force)?;
            output::file(&path, &fitted.head.to_bytes(), self.force || path.exists())
                .with_context(|| format!("cannot write {}", path.display()))?;
            output::note(format_args!("wrote {}", path.display()));
            let FitReport { head, logits, majority, .. } = &fitted.report;
            if head.accuracy <= logits.map_or(*majority, |logits| logits.accuracy.max(*majority)) {
                deciding::warn(&format!("{id}: the logits or the commonest label do as well as the head"));
            }
        }
        let reports: Named<_> = fitted.iter().map(|(id, fitted)| (id, &fitted.report)).collect();
        if self.json { output::json(&reports) } else { print_reports(&reports) }
    }

    fn head_path(&self, id: &str) -> Result<PathBuf> {
        match Head::file_name(id) {
            Some(name) => Ok(self.output.join(name)),
            None => bail!("the id {id:?} cannot be the name of a head's file; rename the question"),
        }
    }

    /// Refuses to write a head that would lose a file. The folder's other files do not matter.
    fn check_output(&self, questions: &Questions, inputs: &Inputs) -> Result<()> {
        let mut sources = self.load.files(&self.model);
        sources.extend(self.questions.file());
        sources.extend(self.profile.file());
        sources.extend(inputs.paths());
        overwrite::check_not_input(&self.output, &sources)?;
        if self.output.exists() && !self.output.is_dir() {
            bail!(
                "{} is a file, which --force never replaces with a folder; choose another --output",
                self.output.display()
            );
        }
        for (id, _) in questions.iter() {
            let path = self.head_path(id)?;
            overwrite::check_not_input(&path, &sources)?;
            overwrite::check_replaceable(&path, self.force)?;
        }
        Ok(())
    }

    /// Each question's id and the columns that may hold its labels.
    fn label_columns<'a>(&'a self, questions: &'a Questions) -> Result<Vec<(&'a str, Vec<&'a str>)>> {
        let mut columns: Vec<_> = questions.iter().map(|(id, _)| (id, vec![id])).collect();
        if let [(_, names)] = &mut columns[..] {
            names.push("label");
        }
        for given in &self.label_column {
            let pair = columns.iter().enumerate().find_map(|(index, (id, _))| {
                let name = given.strip_prefix(id)?.strip_prefix('=')?;
                Some((index, name))
            });
            let (index, name) = match pair {
                Some(pair) => pair,
                None if columns.len() == 1 => (0, given.as_str()),
                None => bail!(Usage(format!(
                    "--label-column `{given}` names no question; write ID=NAME, as in `{}={given}`",
                    columns[0].0
                ))),
            };
            columns[index].1 = vec![name];
        }
        Ok(columns)
    }
}

/// Fails if no example has one of the label `columns`, and warns if some have none.
fn check_labelled(documents: &[Document], columns: &[&str]) -> Result<()> {
    let wanted = columns[0];
    let unlabelled: Vec<_> = documents.iter().filter(|document| label(document, columns).is_none()).collect();
    let count = unlabelled.len();
    if count == documents.len() {
        let found: Vec<&str> = documents[0].columns().collect();
        bail!(
            "no example has a column or key `{wanted}`; choose --label-column from {found:?}, or add the labels"
        );
    }
    if let Some(first) = unlabelled.first() {
        deciding::warn(&format!(
            "{count} examples have no column or key `{wanted}`, the first at {}",
            first.place
        ));
    }
    Ok(())
}

fn label<'a>(document: &'a Document, columns: &[&str]) -> Option<&'a Value> {
    columns.iter().find_map(|column| document.field(column))
}

fn print_reports(reports: &Named<&FitReport>) -> Result<()> {
    let header =
        ["question", "method", "held out", "accuracy", "calibration error", "Brier"].map(String::from);
    let rows = reports.iter().flat_map(|(id, report)| {
        let row = |method: &str, accuracy: f64, quality: Option<Quality>| {
            let figure = |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.3}"));
            let error = figure(quality.map(|q| q.calibration_error));
            let brier = figure(quality.map(|q| q.brier));
            [
                id.into(),
                method.into(),
                report.held_out.to_string(),
                format!("{:.1}%", 100.0 * accuracy),
                error,
                brier,
            ]
        };
        let mut rows = vec![row("head", report.head.accuracy, Some(report.head))];
        rows.extend(report.logits.map(|logits| row("logits", logits.accuracy, Some(logits))));
        rows.push(row("commonest label", report.majority, None));
        rows
    });
    output::table([header].into_iter().chain(rows))
}
