//! Progress bars and notes about long waits, on standard error.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use weftline::LoadProgress;

use crate::output;

const BYTES_TEMPLATE: &str =
    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}  {decimal_bytes_per_sec}  {eta}";
const COUNT_TEMPLATE: &str = "{msg} {wide_bar} {pos}/{len}  {eta}";

/// Work that ends sooner than this shows no bar.
const BAR_DELAY: Duration = Duration::from_millis(300);

/// A wait for another program gets its explanation after this long.
const SILENT_WAIT: Duration = Duration::from_secs(1);

/// Calls `wait`, which may block on another program, and shows `message` if that takes over a second.
pub fn explain_wait<T>(message: &str, wait: impl FnOnce() -> T) -> T {
    let (waiting, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            if ended.recv_timeout(SILENT_WAIT) == Err(RecvTimeoutError::Timeout) {
                output::note(message);
            }
        });
        let _waiting = waiting;
        wait()
    })
}

/// A progress bar that shows one stage after another. It appears only on a terminal, and vanishes when dropped.
#[derive(Default)]
pub struct Bar(Option<Stage>);

struct Stage {
    label: &'static str,
    began: Instant,
    bar: Option<ProgressBar>,
}

impl Bar {
    /// Shows how far opening a model has come.
    pub fn opening(&mut self, progress: LoadProgress) {
        match progress {
            LoadProgress::Download { done, total, waiting, .. } => self.download(done, total, waiting),
            LoadProgress::Upload { done, total, .. } => self.bytes("loading", done, total),
            _ => {}
        }
    }

    /// Shows how far a download has come, and lets it go on.
    pub fn hub(&mut self, progress: weftline_hub::Progress) -> ControlFlow<()> {
        self.download(progress.done, progress.total, progress.waiting);
        ControlFlow::Continue(())
    }

    /// Shows a download. If standard error is not a terminal, one line explains the wait.
    fn download(&mut self, done: u64, total: u64, waiting: bool) {
        let label = if waiting { "waiting for another download of" } else { "downloading" };
        if !self.is_at(label) && !io::stderr().is_terminal() {
            output::note(format_args!("{label} {}", output::size(total)));
        }
        self.bytes(label, done, total);
    }

    /// Shows how many bytes are done.
    pub fn bytes(&mut self, label: &'static str, done: u64, total: u64) {
        self.show(label, BYTES_TEMPLATE, done, total);
    }

    /// Shows how many items are done.
    pub fn count(&mut self, label: &'static str, done: usize, total: usize) {
        self.show(label, COUNT_TEMPLATE, done as u64, total as u64);
    }

    /// Takes the bar off the screen.
    pub fn clear(&mut self) {
        self.0 = None;
    }

    fn is_at(&self, label: &str) -> bool {
        self.0.as_ref().is_some_and(|stage| stage.label == label)
    }

    fn show(&mut self, label: &'static str, template: &str, done: u64, total: u64) {
        if !self.is_at(label) {
            self.clear();
        }
        let stage = self.0.get_or_insert_with(|| Stage { label, began: Instant::now(), bar: None });
        if stage.began.elapsed() >= BAR_DELAY {
            let bar = stage.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template(template).expect("the templates are valid");
                let bar = ProgressBar::new(total).with_style(style).with_message(label).with_position(done);
                // Progress from before the bar appeared, as in a resumed download, must not count towards the
                // speed.
                bar.reset_eta();
                bar
            });
            bar.set_length(total);
            bar.set_position(done);
        }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
