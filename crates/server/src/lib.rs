#![doc = include_str!("../README.md")]

mod app;
mod body;
mod connections;
mod decisions;
mod failure;
mod guard;
mod json;
mod metrics;
mod routes;
mod server;
mod stage;

pub use server::Server;
