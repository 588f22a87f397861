//! Sets `cfg(has_test_data)` if `WEFTLINE_TEST_DATA` names a folder, since a test can only be ignored at compile time.

fn main() {
    println!("cargo::rerun-if-env-changed=WEFTLINE_TEST_DATA");
    println!("cargo::rustc-check-cfg=cfg(has_test_data)");
    if std::env::var_os("WEFTLINE_TEST_DATA").is_some_and(|folder| !folder.is_empty()) {
        println!("cargo::rustc-cfg=has_test_data");
    }
}
