//! Tests of the rules that let kernels trust their shapes and indices, and of operator fusion.

mod caches;
mod checker;
mod fusion;
mod shapes;
mod speculation;

#[track_caller]
fn assert_refused<T>(result: weftline_kernels::Result<T>, part: &str) {
    let message = result.err().unwrap_or_else(|| panic!("nothing failed with `{part}`")).to_string();
    assert!(message.contains(part), "`{part}` is not in: {message}");
}
