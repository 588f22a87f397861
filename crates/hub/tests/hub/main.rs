//! The hub client against a mock server on the loopback interface.

mod cache;
mod choice;
mod download;
mod mock;
mod references;
mod safety;
mod urls;
