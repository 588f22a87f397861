//! `weftline scan`: finds the windows of a long text that answer yes to a question.

use std::path::PathBuf;

use anyhow::Result;
use weftline::decide::{self, ScanRequest};

use crate::deciding::{self, DecisionLoadFlags, ProfileFlag};
use crate::load::ModelName;
use crate::progress::Bar;
use crate::{input, output};

/// How many characters of each matching window are shown.
const EXCERPT_CHARS: usize = 60;

/// Find the windows of a long text that answer yes to a question
#[derive(clap::Args)]
#[command(after_help = "\
Prints each window at or over the threshold, with its bytes in the file. --json prints every window.

Examples:
  weftline scan model.gguf \"Does this part mention a refund?\" contract.txt")]
pub struct Scan {
    #[command(flatten)]
    model: ModelName,
    /// A yes/no question
    question: String,
    /// The text; - is standard input
    file: PathBuf,
    /// Tokens in each window [default: 512, or what the context leaves]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Tokens that a window shares with the next [default: 128, or half a window if that is less]
    #[arg(long, value_name = "N")]
    overlap: Option<usize>,
    /// The lowest probability that counts as a match
    #[arg(long, value_name = "P", default_value_t = 0.5)]
    threshold: f64,
    /// Print {"windows", "max", "matches", "usage"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    profile: ProfileFlag,
    #[command(flatten)]
    load: DecisionLoadFlags,
}

impl Scan {
    pub fn run(self) -> Result<()> {
        let profile = self.profile.read()?;
        let (text, saved) = input::file_text_and_bytes(&self.file)?;
        let mut request = ScanRequest::new(text, self.question);
        request.window = self.window;
        request.overlap = self.overlap;
        request.threshold = self.threshold;
        let decider = self.load.open(&self.model)?.decider().profile(profile);
        let mut bar = Bar::default();
        let scanning =
            decider.scan_with_progress(&request, move |done, total| bar.count("scanning", done, total));
        let mut scan = decide::wait(scanning)?;
        for warning in &scan.warnings {
            deciding::warn(warning);
        }

        let excerpt = |window: &decide::Window| {
            let start: String = request.state[window.start..window.end].chars().take(EXCERPT_CHARS).collect();
            output::one_line(&start)
        };
        let excerpts: Vec<String> = scan.matches.iter().map(excerpt).collect();
        let windows = scan.windows.iter_mut().chain(&mut scan.matches);
        input::to_file_offsets(
            windows.flat_map(|window| [&mut window.start, &mut window.end]).collect(),
            &request.state,
            &saved,
        );
        if self.json {
            return output::json(&scan);
        }
        let matches = scan.matches.len();
        let windows = scan.windows.len();
        output::note(format_args!("{matches} of {windows} windows match; the highest is {:.3}", scan.max));
        output::table(scan.matches.iter().zip(excerpts).map(|(window, excerpt)| {
            [format!("{:.3}", window.probability), format!("{}..{}", window.start, window.end), excerpt]
        }))
    }
}
