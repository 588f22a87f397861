//! A Hugging Face folder, presented as the GGUF file that it would convert to.

mod config;
mod embedding;
mod files;
mod layout;
mod settings;

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;

use safetensors::Dtype;
use weftline_gguf::{Format, Metadata, Source};
use weftline_tokenize::TokenizerFiles;

use self::config::Config;
use self::files::{Open, Shard, read_text};
use self::layout::Layout;
use super::{ModelError, Result, Tensor};

/// Where a tensor's bytes come from.
enum Origin {
    Stored { shard: usize, offset: u64, format: Option<Format>, layout: Layout },
    Computed(Vec<u8>),
}

pub struct Folder {
    pub metadata: Metadata,
    shards: Vec<Box<dyn Source>>,
    /// One for each tensor.
    origins: Vec<Origin>,
    config: String,
    generation_config: Option<String>,
    tokenizer: Option<String>,
    tokenizer_config: Option<String>,
}

impl Folder {
    /// Reads the configuration and the headers. `open` gives the named file if the folder has it.
    pub async fn read(mut open: impl Open) -> Result<(Self, Vec<Tensor>)> {
        let missing = || ModelError::MissingFile("config.json".into());
        let text = read_text(&mut open, "config.json").await?.ok_or_else(missing)?;
        let config = Config::parse(&text)?;
        let mut folder = Self {
            metadata: config.metadata()?,
            shards: Vec::new(),
            origins: Vec::new(),
            config: text,
            generation_config: read_text(&mut open, "generation_config.json").await?,
            tokenizer: read_text(&mut open, "tokenizer.json").await?,
            tokenizer_config: read_text(&mut open, "tokenizer_config.json").await?,
        };
        settings::add_sampling(folder.generation_config.as_deref(), &mut folder.metadata)?;
        settings::add_templates(&mut open, folder.tokenizer_config.as_deref(), &mut folder.metadata).await?;
        embedding::add_pipeline(&mut open, config.architecture, &mut folder.metadata).await?;

        let mut tensors = Vec::new();
        for shard in files::read_shards(&mut open).await? {
            folder.add_shard(shard, &config, &mut tensors)?;
        }
        if let Some(divisors) = config.rope_divisors()? {
            let dims = vec![divisors.len() as u64];
            tensors.push(Tensor::new("rope_freqs.weight".into(), dims, "F32".into(), Some(Format::F32)));
            folder.origins.push(Origin::Computed(Format::F32.encode(&divisors)?));
        }

        let mut names = HashSet::new();
        if let Some(twice) = tensors.iter().find(|tensor| !names.insert(tensor.name.as_str())) {
            let tensor = twice.name.clone();
            let problem = "appears twice".into();
            return Err(weftline_gguf::Error::Tensor { tensor, problem }.into());
        }
        if config.has_own_head() && !names.contains("output.weight") {
            return Err(ModelError::MissingTensor("lm_head.weight".into()));
        }
        Ok((folder, tensors))
    }

    fn add_shard(&mut self, shard: Shard, config: &Config, tensors: &mut Vec<Tensor>) -> Result<()> {
        let mut stored: Vec<_> = shard.header.tensors().into_iter().collect();
        stored.sort_by_key(|(_, info)| info.data_offsets);
        for (name, info) in stored {
            let Some((name, dims, layout)) = layout::translate(&name, &info.shape, config)? else { continue };
            let format = match info.dtype {
                Dtype::F32 => Some(Format::F32),
                Dtype::F16 => Some(Format::F16),
                Dtype::BF16 => Some(Format::BF16),
                _ => None,
            };
            let presented = format.map(|format| if layout.widens { Format::F32 } else { format });
            let type_name = presented.map_or_else(|| info.dtype.to_string(), |format| format.to_string());
            tensors.push(Tensor::new(name, dims, type_name, presented));
            let offset = shard.data_start + info.data_offsets.0 as u64;
            self.origins.push(Origin::Stored { shard: self.shards.len(), offset, format, layout });
        }
        self.shards.push(shard.source);
        Ok(())
    }

    pub fn tokenizer_files(&self) -> Result<TokenizerFiles<'_>> {
        let missing = || ModelError::MissingFile("tokenizer.json".into());
        Ok(TokenizerFiles::new(self.tokenizer.as_deref().ok_or_else(missing)?)
            .tokenizer_config(self.tokenizer_config.as_deref())
            .generation_config(self.generation_config.as_deref())
            .model_config(self.config.as_str()))
    }

    pub async fn read_rows(&self, index: usize, tensor: &Tensor, rows: Range<u64>) -> Result<Cow<'_, [u8]>> {
        match &self.origins[index] {
            Origin::Computed(bytes) => Ok(bytes.into()),
            Origin::Stored { shard, offset, format, layout } => {
                let format = format.map_or_else(|| tensor.supported_format(), Ok)?;
                let span = layout.span(rows.clone());
                let stored =
                    files::read(&*self.shards[*shard], bytes_of(*offset, format, tensor, span)).await?;
                layout.arrange(stored, format, tensor.columns(), rows)
            }
        }
    }
}

fn bytes_of(offset: u64, format: Format, tensor: &Tensor, rows: Range<u64>) -> Range<u64> {
    let row_bytes = format.bytes_for(tensor.columns());
    offset + rows.start * row_bytes..offset + rows.end * row_bytes
}
