//! The hub client against a mock server on the loopback interface.

mod cache;
mod choice;
mod download;
mod listings;
mod mock;
mod processes;
mod references;
mod safety;
mod urls;
