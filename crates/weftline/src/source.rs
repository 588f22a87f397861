//! Where a model's files are.

#[cfg(not(target_family = "wasm"))]
use std::path::{Path, PathBuf};

use weftline_engine::Checkpoint;
use weftline_gguf::Gguf;

use crate::Result;

/// A model to open.
///
/// A string is a GGUF file (or any shard of a split one), a Hugging Face folder, or with the feature `hub`
/// a URL or `[hf.co/]owner/repo[:QUANT]`. A path is never looked for on the network. A `Vec<u8>` is a whole
/// GGUF file, and a [`Gguf`] or [`Checkpoint`] can read from anywhere.
#[derive(Debug)]
pub struct ModelSource(Kind);

#[derive(Debug)]
enum Kind {
    #[cfg(not(target_family = "wasm"))]
    Name(std::ffi::OsString),
    #[cfg(not(target_family = "wasm"))]
    Path(PathBuf),
    Read(Box<Result<Checkpoint>>),
}

macro_rules! convert {
    ($variant:ident: $($type:ty),*) => {$(
        #[cfg(not(target_family = "wasm"))]
        impl From<$type> for ModelSource {
            fn from(source: $type) -> Self {
                Self(Kind::$variant(source.into()))
            }
        }
    )*};
}

convert!(Name: &str, &String, String, &std::ffi::OsStr);
convert!(Path: &Path, &PathBuf, PathBuf);

impl From<Checkpoint> for ModelSource {
    fn from(checkpoint: Checkpoint) -> Self {
        Self(Kind::Read(Box::new(Ok(checkpoint))))
    }
}

impl From<Gguf> for ModelSource {
    fn from(gguf: Gguf) -> Self {
        Checkpoint::from_gguf(gguf).into()
    }
}

impl From<Vec<u8>> for ModelSource {
    fn from(file: Vec<u8>) -> Self {
        Self(Kind::Read(Box::new(Gguf::from_bytes(file).map(Checkpoint::from_gguf).map_err(Into::into))))
    }
}

/// Turns names into files.
#[derive(Default)]
pub(crate) struct Finder {
    #[cfg(feature = "hub")]
    pub hub: Option<weftline_hub::Hub>,
    #[cfg(feature = "hub")]
    pub offline: bool,
}

/// A model of which at most the headers have been fetched.
pub(crate) struct Found {
    /// An error only if the server would not give them apart from the rest.
    pub headers: Result<Checkpoint>,
    /// Present if it has yet to be downloaded.
    #[cfg(feature = "hub")]
    pub remote: Option<weftline_hub::RemoteModel>,
}

impl Found {
    pub fn download_bytes(&self) -> Option<u64> {
        #[cfg(feature = "hub")]
        return self.remote.as_ref().map(weftline_hub::RemoteModel::size);
        #[cfg(not(feature = "hub"))]
        None
    }
}

impl Finder {
    /// Stores nothing.
    pub fn find(&self, source: ModelSource) -> Result<Found> {
        let checkpoint = match source.0 {
            #[cfg(feature = "hub")]
            Kind::Name(name) => {
                use weftline_hub::{Hub, Location, Reference};
                let hub = self.hub.clone().unwrap_or_else(Hub::from_env).with_offline(self.offline);
                match hub.locate(&Reference::parse(name)?)? {
                    Location::Local(path) => Checkpoint::open(path)?,
                    Location::Remote(model) => return crate::open::remote::find(model),
                }
            }
            #[cfg(not(any(feature = "hub", target_family = "wasm")))]
            Kind::Name(path) => Checkpoint::open(path)?,
            #[cfg(not(target_family = "wasm"))]
            Kind::Path(path) => Checkpoint::open(path)?,
            Kind::Read(checkpoint) => (*checkpoint)?,
        };
        Ok(Found {
            headers: Ok(checkpoint),
            #[cfg(feature = "hub")]
            remote: None,
        })
    }
}
