use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::header::{Header, read_exactly};
use crate::{Error, Metadata, Result, Source, TensorInfo};

/// An open GGUF model: one file, or all the shards of a split one.
pub struct Gguf {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
    by_name: HashMap<String, usize>,
    shards: Vec<Box<dyn Source>>,
}

impl Gguf {
    /// Opens the file at `path`. Given any shard of a split model, it opens them all.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        // Enough for the header of any published model, so that it is parsed once.
        const FIRST_READ: u64 = 16 << 20;
        let paths = shard_paths(path.as_ref());
        let open = |shard: &PathBuf| {
            if paths.len() > 1 && !shard.exists() {
                return Err(Error::MissingShard(shard.clone()));
            }
            let file = crate::LocalFile::open(shard)?;
            let header = futures_lite::future::block_on(Header::fetch(&file, FIRST_READ));
            let in_shard = |error| Error::Open { path: shard.clone(), cause: std::io::Error::other(error) };
            let header = if paths.len() > 1 { header.map_err(in_shard)? } else { header? };
            Ok((header, Box::new(file) as Box<dyn Source>))
        };
        Self::join(paths.iter().map(open).collect::<Result<_>>()?)
    }

    /// Reads a whole file that is in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::join(vec![(Header::parse(&bytes, bytes.size())?, Box::new(bytes))])
    }

    /// Reads only the headers of a model's files, given in any order.
    pub async fn from_sources(sources: Vec<Box<dyn Source>>) -> Result<Self> {
        const FIRST_FETCH: u64 = 1 << 20;
        let mut shards = Vec::new();
        for source in sources {
            shards.push((Header::fetch(&*source, FIRST_FETCH).await?, source));
        }
        Self::join(shards)
    }

    fn join(mut shards: Vec<(Header, Box<dyn Source>)>) -> Result<Self> {
        let given = shards.len() as u32;
        let number = |header: &Header| header.metadata.get::<u32>("split.no").ok().flatten().unwrap_or(0);
        shards.sort_by_key(|(header, _)| number(header));

        let mut model =
            Self { metadata: Metadata::new(), tensors: vec![], by_name: HashMap::new(), shards: vec![] };
        for (index, (header, source)) in shards.into_iter().enumerate() {
            let count = header.metadata.get::<u32>("split.count")?.unwrap_or(1).max(1);
            if count != given {
                return Err(Error::Shards(format!(
                    "it has {count} files, named like NAME-00001-of-{count:05}.gguf, but {given} were found"
                )));
            }
            if number(&header) as usize != index {
                return Err(Error::Shards(format!("file {} of {count} is not among them", index + 1)));
            }
            for tensor in header.tensors {
                if model.by_name.insert(tensor.name.clone(), model.tensors.len()).is_some() {
                    return Err(tensor.error("appears twice".into()));
                }
                model.tensors.push(TensorInfo { shard: index, ..tensor });
            }
            if index == 0 {
                model.metadata = header.metadata;
            }
            model.shards.push(source);
        }
        match model.metadata.get::<u64>("split.tensors.count")? {
            _ if given == 0 => Err(Error::Shards("no file was given".into())),
            Some(count) if given > 1 && count != model.tensors.len() as u64 => Err(Error::Shards(format!(
                "they should hold {count} tensors, but hold {}",
                model.tensors.len()
            ))),
            _ => Ok(model),
        }
    }

    /// The keys and values of the header.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the order of the files.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// The stored bytes of some rows of one of this model's tensors.
    pub async fn read_rows(&self, tensor: &TensorInfo, rows: Range<u64>) -> Result<Cow<'_, [u8]>> {
        let (shard, bytes) = self.locate(tensor, rows)?;
        read_exactly(shard, bytes).await
    }

    fn locate(&self, tensor: &TensorInfo, rows: Range<u64>) -> Result<(&dyn Source, Range<u64>)> {
        if self.tensor(&tensor.name) != Some(tensor) {
            return Err(tensor.error("belongs to another file".into()));
        }
        if rows.start > rows.end || rows.end > tensor.rows() {
            return Err(tensor.error(format!("has {} rows, so not rows {rows:?}", tensor.rows())));
        }
        let stride = tensor.row_bytes()?;
        let bytes = tensor.offset + rows.start * stride..tensor.offset + rows.end * stride;
        Ok((&*self.shards[tensor.shard], bytes))
    }
}

impl std::fmt::Debug for Gguf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Gguf({} tensors in {} files)", self.tensors.len(), self.shards.len())
    }
}

/// All the files of the model that `path` belongs to: every `NAME-0000I-of-0000N.gguf`, or else just `path`.
pub fn shard_paths(path: &Path) -> Vec<PathBuf> {
    let siblings = || {
        let (rest, count) = path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, index) = rest.rsplit_once('-')?;
        let five_digits = |text: &str| text.parse::<u32>().ok().filter(|_| text.len() == 5);
        let all = 1..=five_digits(count)?;
        let name = |index| path.with_file_name(format!("{stem}-{index:05}-of-{count}.gguf"));
        all.contains(&five_digits(index)?).then(|| all.map(name).collect())
    };
    siblings().unwrap_or_else(|| vec![path.into()])
}
