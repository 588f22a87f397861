//! A Hugging Face safetensors checkpoint, presented as the GGUF file that it would convert to.

mod config;
mod files;
mod generation;
mod sentence_transformers;
mod tensors;

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;

use safetensors::Dtype;
use weftline_gguf::{Format, Metadata, Source};
use weftline_tokenize::TokenizerFiles;

use self::config::ModelConfig;
use self::files::{OpenFile, Shard, read_text};
use self::tensors::{GgufTensor, TensorTransform};
use super::{ModelError, Result, Tensor};

/// Where a tensor's bytes come from.
enum TensorSource {
    /// A tensor in a safetensors file. `format` is its stored format, if that is supported.
    Stored { shard: usize, offset: u64, format: Option<Format>, transform: TensorTransform },
    /// A tensor that GGUF stores but `transformers` computes from the configuration.
    Computed(Vec<u8>),
}

pub struct SafetensorsCheckpoint {
    pub metadata: Metadata,
    shards: Vec<Box<dyn Source>>,
    /// The source of each tensor, in the order of the tensors.
    sources: Vec<TensorSource>,
    config: String,
    generation_config: Option<String>,
    tokenizer: Option<String>,
    tokenizer_config: Option<String>,
}

impl SafetensorsCheckpoint {
    /// Reads the configuration and the headers. `open` opens a file of the checkpoint by name.
    pub async fn read(mut open: impl OpenFile) -> Result<(Self, Vec<Tensor>)> {
        let missing = || ModelError::MissingFile("config.json".into());
        let text = read_text(&mut open, "config.json").await?.ok_or_else(missing)?;
        let config = ModelConfig::parse(&text)?;
        let mut checkpoint = Self {
            metadata: config.metadata()?,
            shards: Vec::new(),
            sources: Vec::new(),
            config: text,
            generation_config: read_text(&mut open, "generation_config.json").await?,
            tokenizer: read_text(&mut open, "tokenizer.json").await?,
            tokenizer_config: read_text(&mut open, "tokenizer_config.json").await?,
        };
        generation::add_sampling(checkpoint.generation_config.as_deref(), &mut checkpoint.metadata)?;
        generation::add_templates(
            &mut open,
            checkpoint.tokenizer_config.as_deref(),
            &mut checkpoint.metadata,
        )
        .await?;
        sentence_transformers::add_pipeline(&mut open, config.architecture, &mut checkpoint.metadata).await?;

        let mut tensors = Vec::new();
        for shard in files::read_shards(&mut open).await? {
            checkpoint.add_shard(shard, &config, &mut tensors)?;
        }
        if let Some(divisors) = config.rope_divisors()? {
            let dims = vec![divisors.len() as u64];
            tensors.push(Tensor::new("rope_freqs.weight".into(), dims, "F32".into(), Some(Format::F32)));
            checkpoint.sources.push(TensorSource::Computed(Format::F32.encode(&divisors)?));
        }

        let mut names = HashSet::new();
        if let Some(twice) = tensors.iter().find(|tensor| !names.insert(tensor.name.as_str())) {
            let tensor = twice.name.clone();
            let problem = "appears twice".into();
            return Err(weftline_gguf::Error::Tensor { tensor, problem }.into());
        }
        if config.has_untied_lm_head() && !names.contains("output.weight") {
            return Err(ModelError::MissingTensor("lm_head.weight".into()));
        }
        Ok((checkpoint, tensors))
    }

    fn add_shard(&mut self, shard: Shard, config: &ModelConfig, tensors: &mut Vec<Tensor>) -> Result<()> {
        let mut stored: Vec<_> = shard.header.tensors().into_iter().collect();
        stored.sort_by_key(|(_, info)| info.data_offsets);
        for (name, info) in stored {
            let Some(GgufTensor { name, dims, transform }) = tensors::translate(&name, &info.shape, config)?
            else {
                continue;
            };
            let format = match info.dtype {
                Dtype::F32 => Some(Format::F32),
                Dtype::F16 => Some(Format::F16),
                Dtype::BF16 => Some(Format::BF16),
                _ => None,
            };
            let presented = format.map(|format| if transform.to_f32 { Format::F32 } else { format });
            let type_name = presented.map_or_else(|| info.dtype.to_string(), |format| format.to_string());
            tensors.push(Tensor::new(name, dims, type_name, presented));
            let offset = shard.data_start + info.data_offsets.0 as u64;
            self.sources.push(TensorSource::Stored { shard: self.shards.len(), offset, format, transform });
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
        match &self.sources[index] {
            TensorSource::Computed(bytes) => Ok(bytes.into()),
            TensorSource::Stored { shard, offset, format, transform } => {
                let format = match format {
                    Some(format) => *format,
                    None => tensor.supported_format()?,
                };
                let stored_rows = transform.stored_rows(rows.clone());
                let row_bytes = format.bytes_for(tensor.columns());
                let bytes = offset + stored_rows.start * row_bytes..offset + stored_rows.end * row_bytes;
                let stored = files::read(&*self.shards[*shard], bytes).await?;
                transform.apply(stored, format, tensor.columns(), rows)
            }
        }
    }
}
