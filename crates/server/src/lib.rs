#![doc = include_str!("../README.md")]

mod app;
mod body;
mod catalog;
mod connections;
mod decisions;
mod generation;
mod guard;
mod handlers;
mod layers;
mod metrics;
mod page;
mod pool;
mod request_log;
mod response;
mod routes;
mod selection;
mod server;
mod stage;

pub use catalog::{Catalog, StoredModel};
pub use server::Server;
