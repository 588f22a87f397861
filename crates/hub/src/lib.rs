#![doc = include_str!("../README.md")]

mod cache;
mod error;
mod http;
mod hub;
mod inventory;
mod listing;
mod names;
mod partial;
mod reference;
mod remote;
mod remove;
mod safe;
mod select;
mod settings;
mod transfer;

pub use error::Error;
pub use hub::{Hub, Location};
pub use inventory::CachedModel;
pub use reference::Reference;
pub use remote::{Progress, RemoteFile, RemoteModel};
pub use select::Format;

type Result<T, E = Error> = std::result::Result<T, E>;
