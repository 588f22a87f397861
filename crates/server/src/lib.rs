#![doc = include_str!("../README.md")]

mod app;
mod body;
mod connections;
mod decisions;
mod guard;
mod handlers;
mod layers;
mod metrics;
mod response;
mod routes;
mod server;
mod stage;

pub use server::Server;
