//! Downloads in another process, which is killed or runs out of disk.

use std::ops::ControlFlow;

use weftline_hub::{Error, Hub};
use weftline_testkit::child;

use crate::mock::{Mock, assert_holds, content, reference, resolve};

const FILE: &str = "m-Q4_K_M.gguf";

fn describe(mock: &Mock) -> String {
    format!("{} {}", mock.url, mock.hub().cache().display())
}

/// In the child, the hub that the parent described.
fn parents_hub() -> Option<Hub> {
    let argument = child::argument()?;
    let (url, cache) = argument.split_once(' ')?;
    Some(Hub::new(cache).with_endpoint(url))
}

#[track_caller]
fn assert_invisible_and_resumed(mock: &Mock) {
    assert!(mock.hub().list().unwrap().is_empty());
    assert!(matches!(resolve(&mock.hub().with_offline(true), "o/r"), Err(Error::Offline { .. })));
    assert_holds(&resolve(&mock.hub(), "o/r").unwrap(), &content(FILE));
    let ranges = mock.ranges();
    assert!(ranges.len() == 2 && ranges[1].starts_with("bytes="), "{ranges:?}");
    assert_eq!(mock.folder().join("blobs").read_dir().unwrap().count(), 1, "scraps were left");
}

#[test]
fn a_killed_download_frees_its_lock_and_is_resumed() {
    if let Some(hub) = parents_hub() {
        let stall = |done| if done > 0 { child::await_death() } else { ControlFlow::Continue(()) };
        hub.resolve(&reference("o/r"), |progress| stall(progress.done)).unwrap();
        return;
    }
    let mock = Mock::new(&[FILE]);
    mock.fail(&[crate::mock::Fault::DropAtHalf]);
    child::kill_midway(&describe(&mock), || {
        let second = mock.hub().resolve(&reference("o/r"), |progress| {
            if progress.waiting { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        assert!(matches!(second, Err(Error::Cancelled)), "a second pull should wait for the first");
    });
    assert_invisible_and_resumed(&mock);
}

#[test]
#[cfg(unix)]
fn a_full_disk_is_named_and_the_next_run_resumes() {
    if let Some(hub) = parents_hub() {
        let message = resolve(&hub, "o/r").unwrap_err().to_string();
        return assert!(message.contains(".incomplete") && message.contains("check free space"), "{message}");
    }
    let mock = Mock::new(&[FILE]);
    child::with_full_disk(&describe(&mock), 100_000);
    assert_invisible_and_resumed(&mock);
}
