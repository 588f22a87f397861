//! Writes `tracing` events to standard error: a server's log, and whatever `WEFTLINE_LOG` asks for.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::commands::Usage;

const VARIABLE: &str = "WEFTLINE_LOG";
/// What a server logs unless the variable is set.
const SERVER_DEFAULT: &str = "weftline=warn,weftline_server=info";
const MAX_QUEUED_LINES: usize = 4096;
/// How long a server that has stopped waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts logging. The variable holds a level such as `info`, or a list such as `warn,weftline_engine=debug`.
/// Keep the result until the command has ended.
pub fn init(is_server: bool) -> Result<Option<Flush>> {
    let setting = match std::env::var_os(VARIABLE) {
        Some(setting) if !setting.is_empty() => setting,
        _ if is_server => SERVER_DEFAULT.into(),
        _ => return Ok(None),
    };
    let targets: Targets = setting.to_string_lossy().parse().map_err(|cause| {
        Usage(format!("{VARIABLE}: {cause}; use a level such as info, or a list such as warn,weftline=debug"))
    })?;
    let registry = tracing_subscriber::registry().with(targets);
    if !is_server {
        registry.with(tracing_subscriber::fmt::layer().with_writer(io::stderr)).init();
        return Ok(None);
    }
    let queue = Arc::new(LineQueue::start()?);
    registry.with(tracing_subscriber::fmt::layer().with_writer(queue.clone())).init();
    Ok(Some(Flush(queue)))
}

/// Lines on their way to standard error. A program that starts a server may never read that pipe, and a full pipe
/// must not hold up requests. So one thread writes the lines, and those that find the queue full are dropped.
struct LineQueue(SyncSender<Queued>);

enum Queued {
    Line(Vec<u8>),
    /// A channel that is closed once all earlier lines have been written.
    Marker(Sender<()>),
}

impl LineQueue {
    fn start() -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_LINES);
        thread::Builder::new().name("log".into()).spawn(move || {
            for queued in receiver {
                match queued {
                    Queued::Line(line) => drop(io::stderr().write_all(&line)),
                    Queued::Marker(marker) => drop(marker),
                }
            }
        })?;
        Ok(Self(sender))
    }
}

impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        drop(self.0.try_send(Queued::Line(line.to_vec())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping this waits for the queued lines to be written.
pub struct Flush(Arc<LineQueue>);

impl Drop for Flush {
    fn drop(&mut self) {
        let LineQueue(queue) = &*self.0;
        let (marker, written) = mpsc::channel();
        drop(queue.try_send(Queued::Marker(marker)));
        let _closed_or_late = written.recv_timeout(FLUSH_TIMEOUT);
    }
}
