use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use weftline_gguf::{Format, Gguf, Metadata, Source, TensorInfo};
use weftline_sampling::Settings;
use weftline_tokenize::Tokenizer;

use super::folder::Folder;
use super::{ModelError, Result};

/// One tensor of a checkpoint, under its GGUF name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// Such as `blk.0.attn_q.weight`.
    pub name: String,
    /// The shape, fastest axis first: `[in, out]` for a matrix.
    pub dims: Vec<u64>,
    /// The name of its type, supported or not.
    pub type_name: String,
    /// Its type, if that is supported.
    pub format: Option<Format>,
    /// Its size; 0 if its type is not supported.
    pub bytes: u64,
}

impl Tensor {
    pub(super) fn new(name: String, dims: Vec<u64>, type_name: String, format: Option<Format>) -> Self {
        let bytes = format.map_or(0, |format| format.bytes_for(dims.iter().product()));
        Self { name, dims, type_name, format, bytes }
    }

    pub(super) fn columns(&self) -> u64 {
        self.dims.first().copied().unwrap_or(1)
    }

    pub(super) fn rows(&self) -> u64 {
        self.dims.iter().skip(1).product()
    }

    pub(super) fn supported_format(&self) -> Result<Format> {
        let refusal =
            || weftline_gguf::Error::TensorType { tensor: self.name.clone(), name: self.type_name.clone() };
        Ok(self.format.ok_or_else(refusal)?)
    }

    pub(super) fn wrong_shape(&self, expected: String) -> ModelError {
        ModelError::TensorShape { tensor: self.name.clone(), found: self.dims.clone(), expected }
    }
}

enum Store {
    Gguf(Gguf),
    Folder(Folder),
}

/// A model's files, of which only the headers have been read. A Hugging Face folder looks like the
/// GGUF file that it would convert to.
pub struct Checkpoint {
    store: Store,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
}

impl Checkpoint {
    /// Opens a GGUF file, any shard of a split one, or a Hugging Face folder of safetensors.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn open(path: impl AsRef<std::path::Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.is_dir() {
            return Ok(Self::from_gguf(Gguf::open(path)?));
        }
        let open = |name: &str| -> Result<Option<Box<dyn Source>>> {
            let file = path.join(name);
            Ok(if file.exists() { Some(Box::new(weftline_gguf::LocalFile::open(file)?)) } else { None })
        };
        let (folder, tensors) = futures_lite::future::block_on(Folder::read(open))?;
        Ok(Self::new(Store::Folder(folder), tensors))
    }

    /// Takes a GGUF model from any source.
    pub fn from_gguf(gguf: Gguf) -> Self {
        let describe = |info: &TensorInfo| {
            Tensor::new(info.name().into(), info.dims().into(), info.type_name(), info.format().ok())
        };
        let tensors = gguf.tensors().iter().map(describe).collect();
        Self::new(Store::Gguf(gguf), tensors)
    }

    /// Takes the files of a Hugging Face folder from any source, by their names in the folder,
    /// such as `config.json` and `1_Pooling/config.json`.
    pub async fn from_files(files: impl IntoIterator<Item = (String, Box<dyn Source>)>) -> Result<Self> {
        let mut files: HashMap<_, _> = files.into_iter().collect();
        let (folder, tensors) = Folder::read(|name| Ok(files.remove(name))).await?;
        Ok(Self::new(Store::Folder(folder), tensors))
    }

    fn new(store: Store, tensors: Vec<Tensor>) -> Self {
        let by_name =
            tensors.iter().enumerate().map(|(index, tensor)| (tensor.name.clone(), index)).collect();
        Self { store, tensors, by_name }
    }

    /// The keys and values of the header. A folder's tokenizer is not among them.
    pub fn metadata(&self) -> &Metadata {
        match &self.store {
            Store::Gguf(gguf) => gguf.metadata(),
            Store::Folder(folder) => &folder.metadata,
        }
    }

    /// Every tensor.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Builds the model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(match &self.store {
            Store::Gguf(gguf) => Tokenizer::from_gguf(gguf.metadata())?,
            Store::Folder(folder) => Tokenizer::from_files(&folder.tokenizer_files()?)?,
        })
    }

    /// The source of the model's chat template, if it has one.
    pub fn chat_template(&self) -> Option<&str> {
        self.metadata().get("tokenizer.chat_template").ok().flatten()
    }

    /// The settings that the model's makers recommend, and the usual ones where they are silent.
    pub fn sampling_defaults(&self) -> Settings {
        let number = |key| self.metadata().get::<f32>(&format!("general.sampling.{key}")).ok().flatten();
        let mut settings = Settings::default();
        // These keys are llama.cpp's, where a value beyond the range means the range's end.
        settings.temperature = number("temp").map_or(settings.temperature, |value| value.max(0.0));
        settings.top_p = number("top_p").map_or(settings.top_p, |value| value.clamp(0.0, 1.0));
        settings.min_p = number("min_p").map_or(settings.min_p, |value| value.clamp(0.0, 1.0));
        settings.repeat_penalty = number("penalty_repeat").unwrap_or(settings.repeat_penalty);
        // A negative top-k means the whole vocabulary, as 0 does here.
        settings.top_k = number("top_k").map_or(settings.top_k, |k| k as u32);
        // A negative window means the whole context.
        let last_n = number("penalty_last_n").map(|n| if n < 0.0 { u32::MAX } else { n as u32 });
        settings.repeat_last_n = last_n.unwrap_or(settings.repeat_last_n);
        settings
    }

    #[cfg(feature = "convert")]
    pub(super) fn folder(&self) -> Option<&Folder> {
        if let Store::Folder(folder) = &self.store { Some(folder) } else { None }
    }

    /// The place of a tensor in [`tensors`](Self::tensors).
    pub(super) fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub(super) async fn read_rows(&self, tensor: usize, rows: Range<u64>) -> Result<Cow<'_, [u8]>> {
        match &self.store {
            Store::Gguf(gguf) => Ok(gguf.read_rows(&gguf.tensors()[tensor], rows).await?),
            Store::Folder(folder) => folder.read_rows(tensor, &self.tensors[tensor], rows).await,
        }
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({} tensors)", self.tensors.len())
    }
}
