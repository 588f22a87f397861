//! The hub client against a mock server on the loopback interface.

mod cache;
mod choice;
mod download;
mod environment;
mod listings;
#[cfg(target_os = "linux")]
mod lockless;
mod mock;
mod processes;
mod rate_limits;
mod references;
#[cfg(unix)]
mod released;
mod safety;
mod urls;
