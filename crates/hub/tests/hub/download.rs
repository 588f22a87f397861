//! Downloads that break off, are cancelled, or meet a server that misbehaves.

use std::fs;
use std::ops::ControlFlow;

use weftline_hub::Error;

use crate::mock::{Fault, Mock, SIZE, assert_holds, content, reference, resolve, sha256};

const FILE: &str = "m-Q4_K_M.gguf";
const HALF: &str = "bytes=150000-";

/// The byte ranges that a download requested on its way to the correct file.
fn ranges_despite(faults: &[Fault]) -> Vec<String> {
    let mock = Mock::new(&[FILE]);
    mock.fail(faults);
    assert_holds(&resolve(&mock.hub(), "o/r").unwrap(), &content(FILE));
    assert_eq!(fs::read_dir(mock.folder().join("blobs")).unwrap().count(), 1, "scraps were left");
    mock.ranges()
}

#[test]
fn a_dropped_connection_resumes_for_as_long_as_it_gains() {
    assert_eq!(ranges_despite(&[Fault::DropAtHalf]), ["", HALF]);
    assert_eq!(ranges_despite(&vec![Fault::DropAtHalf; 6]).len(), 7);
    assert_eq!(ranges_despite(&[Fault::DropAtHalf, Fault::Status(429)]), ["", HALF, HALF]);
}

#[test]
fn a_whole_answer_to_a_range_replaces_the_first_half() {
    assert_eq!(ranges_despite(&[Fault::DropAtHalf, Fault::IgnoreRange]), ["", HALF]);
}

#[test]
fn a_shifted_or_refused_range_is_not_appended() {
    for fault in [Fault::ShiftRange(7), Fault::ShiftRange(-7), Fault::Status(416)] {
        assert_eq!(ranges_despite(&[Fault::DropAtHalf, fault]), ["", HALF, ""]);
    }
}

#[test]
fn a_range_of_another_version_is_not_appended() {
    let faults = [Fault::DropAtHalf, Fault::Replace(content("other")), Fault::Replace(content(FILE))];
    assert_eq!(ranges_despite(&faults), ["", HALF, ""]);
}

#[test]
fn wrong_bytes_never_get_a_name_under_either_hash() {
    for names in [&[FILE][..], &["config.json", "model.safetensors"]] {
        let mock = Mock::new(names);
        mock.fail(&[Fault::FlipByte, Fault::FlipByte]);
        assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::Corrupt { file, .. }) if file == names[0]));
        assert_eq!(fs::read_dir(mock.folder().join("blobs")).unwrap().count(), 0);
        assert!(!mock.folder().join("snapshots").exists());
        resolve(&mock.hub(), "o/r").unwrap();
    }
}

#[test]
fn what_an_earlier_run_left_is_used_only_if_right() {
    let right = content(FILE);
    for (left, ranges) in [
        (right[..SIZE / 2].to_vec(), &[HALF][..]),
        (right.clone(), &[]),
        (vec![0; SIZE / 2], &[HALF, ""]),
        (vec![0; SIZE + 1], &[""]),
    ] {
        let mock = Mock::new(&[FILE]);
        fs::create_dir_all(mock.folder().join("blobs")).unwrap();
        fs::write(mock.folder().join(format!("blobs/{}.incomplete", sha256(&right))), left).unwrap();
        assert_holds(&resolve(&mock.hub(), "o/r").unwrap(), &right);
        assert_eq!(mock.ranges(), ranges);
    }
}

#[test]
fn a_cancelled_download_is_invisible_and_resumes() {
    let mock = Mock::new(&["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]);
    let mut last = 0;
    let cancelled = mock.hub().resolve(&reference("o/r"), |progress| {
        last = progress.done as usize;
        if last > SIZE { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert!(matches!(cancelled, Err(Error::Cancelled)));
    assert!(mock.hub().list().unwrap().is_empty());
    assert!(matches!(resolve(&mock.hub().with_offline(true), "o/r"), Err(Error::Offline { .. })));

    let mut seen = Vec::new();
    let first = mock.remote("o/r").unwrap().download(|progress| {
        seen.push((progress.done, progress.total));
        ControlFlow::Continue(())
    });
    assert_holds(&first.unwrap().with_file_name("m-00002-of-00002.gguf"), &content("m-00002-of-00002.gguf"));
    assert_eq!(mock.ranges(), ["", "", &format!("bytes={}-", last - SIZE)]);
    assert!(seen.is_sorted() && seen.last() == Some(&(2 * SIZE as u64, 2 * SIZE as u64)), "{seen:?}");
}

#[test]
fn a_server_that_keeps_failing_ends_in_an_error() {
    let mock = Mock::new(&[FILE]);
    mock.fail(&vec![Fault::Status(503); 4]);
    let error = resolve(&mock.hub(), "o/r").unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }) && error.to_string().contains("503"), "{error}");
    mock.fail(&[Fault::Status(403)]);
    assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::AccessDenied { .. })));
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let mock = Mock::new(&[FILE]);
    fs::write(mock.hub().cache(), "a file in the folder's place").unwrap();
    let error = resolve(&mock.hub(), "o/r").unwrap_err();
    assert!(matches!(&error, Error::Io { path, .. } if path.starts_with(mock.hub().cache())), "{error}");
}

#[test]
fn ranges_are_read_without_downloading() {
    let mock = Mock::new(&[FILE]);
    let model = mock.remote("o/r").unwrap();
    let file = &model.files()[0];
    let mut buffer = [0; 100];
    for faults in [&[][..], &[Fault::IgnoreRange], &[Fault::DropAtHalf], &[Fault::ShiftRange(-3)]] {
        mock.fail(faults);
        buffer.fill(0);
        file.read_at(1000, &mut buffer).unwrap();
        assert_eq!(buffer, content(FILE)[1000..1100]);
    }
    mock.fail(&[Fault::ShiftRange(3)]);
    assert!(matches!(file.read_at(1000, &mut buffer), Err(Error::BadResponse { .. })));
    assert!(matches!(file.read_at(SIZE as u64 - 99, &mut buffer), Err(Error::OutOfRange { .. })));
    assert!(!mock.hub().cache().exists());
}
