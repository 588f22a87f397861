//! A cache on a file system that has no file locks.
#![allow(unsafe_code, reason = "these tests replace the C library's `flock`")]

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::ControlFlow;

use weftline_hub::Error;

use crate::mock::{Fault, Mock, SIZE, assert_holds, content, reference, resolve};

const FILE: &str = "m.gguf";

thread_local! {
    /// The error with which `flock` fails on this thread.
    static FLOCK_ERROR: Cell<Option<c_int>> = const { Cell::new(None) };
}

/// The standard library links to this function in place of the C library's.
#[unsafe(no_mangle)]
extern "C" fn flock(descriptor: c_int, operation: c_int) -> c_int {
    if let Some(error) = FLOCK_ERROR.get() {
        // SAFETY: the pointer is to this thread's `errno`.
        unsafe { *libc::__errno_location() = error };
        return -1;
    }
    // SAFETY: the system call takes two integers and touches no memory.
    unsafe { libc::syscall(libc::SYS_flock, descriptor, operation) as c_int }
}

fn blob_names(mock: &Mock) -> Vec<String> {
    let files = mock.folder().join("blobs").read_dir().unwrap();
    files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_download_is_verified_resumed_and_removed_without_locks() {
    for error in [libc::ENOSYS, libc::ENOLCK, libc::EOPNOTSUPP] {
        FLOCK_ERROR.set(Some(error));
        let mock = Mock::new(&[FILE]);
        mock.fail(&[Fault::FlipByte, Fault::FlipByte]);
        assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::Corrupt { .. })));
        assert_eq!(blob_names(&mock), [""; 0]);

        mock.fail(&[Fault::DropAtHalf, Fault::Status(404)]);
        assert!(matches!(resolve(&mock.hub(), "o/r"), Err(Error::Status { status: 404, .. })));
        assert!(blob_names(&mock).iter().any(|name| name.ends_with("-stopped.incomplete")));
        assert_holds(&resolve(&mock.hub(), "o/r").unwrap(), &content(FILE));
        assert_eq!(mock.ranges().last().unwrap(), &format!("bytes={}-", SIZE / 2));
        assert_eq!(blob_names(&mock).len(), 1, "scraps were left");

        assert!(mock.hub().remove(&reference("o/r")).unwrap() >= SIZE as u64);
    }
}

#[test]
fn two_downloads_at_once_both_end_with_the_right_file() {
    FLOCK_ERROR.set(Some(libc::ENOSYS));
    let mock = Mock::new(&[FILE]);
    mock.fail(&[Fault::DropAtHalf]);
    let mut second = None;
    let first = mock.hub().resolve(&reference("o/r"), |progress| {
        if progress.done > 0 && second.is_none() {
            second = Some(resolve(&mock.hub(), "o/r").unwrap());
        }
        ControlFlow::Continue(())
    });
    let path = first.unwrap();
    assert_holds(&path, &content(FILE));
    assert_eq!(second, Some(path));
    assert_eq!(blob_names(&mock).len(), 1, "scraps were left");
}
