//! Fuzzing and fault injection for the tests of several crates. Linking this crate installs its counting allocator.

pub mod child;
mod data;
mod file_server;
mod memory;
pub mod mutate;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use data::outside_data;
pub use fastrand::Rng;
pub use file_server::serve;
pub use memory::{capped, peak_bytes};

/// How many times more cases run under `WEFTLINE_TEST_FULL=1`.
const FULL: u64 = 20;

/// Runs `case` under the memory cap with each of `count` seeds, or only with `WEFTLINE_TEST_SEED`.
///
/// A case returns whether its input was accepted. Both results must be common; otherwise the mutations are either
/// too mild to reach the checks or too wild to pass them.
pub fn fuzz(count: u64, mut case: impl FnMut(&mut Rng) -> bool) {
    let mut run = |seed| {
        let outcome = catch_unwind(AssertUnwindSafe(|| capped(|| case(&mut Rng::with_seed(seed)))));
        outcome.unwrap_or_else(|_| panic!("repeat this case with WEFTLINE_TEST_SEED={seed}"))
    };
    if let Ok(seed) = std::env::var("WEFTLINE_TEST_SEED") {
        run(seed.parse().expect("WEFTLINE_TEST_SEED is a number"));
        return;
    }
    let count = if is_full() { FULL * count } else { count };
    let accepted = (0..count).filter(|&seed| run(seed)).count() as u64;
    let summary = format!("{accepted} of {count} cases were accepted");
    assert!(accepted.min(count - accepted) > count / 50, "{summary}");
    println!("{summary}");
}

/// Asserts that `attempt` fails within the memory cap, with a message that holds `part`.
#[track_caller]
pub fn assert_refused<T, E: ToString>(part: &str, attempt: impl FnOnce() -> Result<T, E>) {
    let Err(error) = capped(attempt) else { panic!("nothing failed with `{part}`") };
    let message = error.to_string();
    assert!(message.contains(part), "`{part}` is not in: {message:.500}");
}

/// Whether the slow tests are wanted.
pub fn is_full() -> bool {
    std::env::var("WEFTLINE_TEST_FULL").is_ok_and(|value| value == "1")
}
