#![doc = include_str!("../README.md")]

mod app;
mod connections;
mod decisions;
mod guard;
mod json;
mod metrics;
mod routes;
mod server;

pub use server::Server;
