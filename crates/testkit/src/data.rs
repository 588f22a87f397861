//! Tests over files that are not distributed with Weftline, such as published chat templates.

use std::path::PathBuf;

/// The folder `name` in `WEFTLINE_TEST_DATA`. Call it from a test inside [`needs_test_data!`](crate::needs_test_data).
pub fn outside_data(name: &str) -> PathBuf {
    let root = std::env::var_os("WEFTLINE_TEST_DATA").expect("WEFTLINE_TEST_DATA is not set");
    let folder = PathBuf::from(root).join(name);
    assert!(folder.is_dir(), "WEFTLINE_TEST_DATA has no folder {}", folder.display());
    folder
}

/// Wraps tests that run if `WEFTLINE_TEST_DATA` is set, and show as ignored otherwise.
#[cfg(has_test_data)]
#[macro_export]
macro_rules! needs_test_data {
    ($($test:item)*) => { $($test)* };
}

/// Wraps tests that run if `WEFTLINE_TEST_DATA` is set, and show as ignored otherwise.
#[cfg(not(has_test_data))]
#[macro_export]
macro_rules! needs_test_data {
    ($($test:item)*) => { $(#[ignore = "needs WEFTLINE_TEST_DATA"] $test)* };
}
