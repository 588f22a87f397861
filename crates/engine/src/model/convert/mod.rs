//! Conversion and quantization: writes a checkpoint as one GGUF file.

mod mix;
mod partial;

use std::borrow::Cow;
use std::io::{self, BufWriter};
use std::ops::ControlFlow;
use std::path::Path;

use candle_core::quantized::{GgmlDType, QTensor};
use futures_lite::future::block_on;
use tempfile::NamedTempFile;
use weftline_gguf::{Error, Format, Metadata, Quantization, Writer, shard_paths};

use super::weight_loader::{chunks, requantize};
use super::{Blueprint, BuildOptions, Checkpoint, ModelError, Result};

/// Writes a supported model to `path` as a GGUF file that llama.cpp also loads. The file appears only
/// once it is whole. `progress` gets the bytes done and their total, and may cancel.
///
/// If `path` exists, or is created during the conversion, that file is left alone and the result is
/// [`ModelError::Exists`]. Weights that are already quantized are dequantized and quantized again, which adds
/// to their error.
pub fn convert(
    checkpoint: &Checkpoint,
    path: impl AsRef<Path>,
    quantization: Quantization,
    progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<()> {
    let path = path.as_ref();
    if path.symlink_metadata().is_ok() && !path.is_dir() {
        return Err(ModelError::Exists(path.into()));
    }
    match write_partial(checkpoint, path, quantization, progress)?.persist_noclobber(path) {
        Ok(_) => Ok(()),
        Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => {
            Err(ModelError::Exists(path.into()))
        }
        Err(failure) => Err(ModelError::Write { path: path.into(), cause: failure.error }),
    }
}

/// Like [`convert`], but a file at `path` is replaced, once the new one is whole.
pub fn convert_replacing(
    checkpoint: &Checkpoint,
    path: impl AsRef<Path>,
    quantization: Quantization,
    progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<()> {
    let path = path.as_ref();
    match write_partial(checkpoint, path, quantization, progress)?.persist(path) {
        Ok(_) => Ok(()),
        Err(failure) => Err(ModelError::Write { path: path.into(), cause: failure.error }),
    }
}

/// Writes the whole model to a temporary file in the folder of `path`.
fn write_partial(
    checkpoint: &Checkpoint,
    path: &Path,
    quantization: Quantization,
    mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<NamedTempFile> {
    let unwritable = |cause| ModelError::Write { path: path.into(), cause };
    let writing = |error| if let Error::Io(cause) = error { unwritable(cause) } else { error.into() };
    if path.is_dir() {
        return Err(unwritable(io::ErrorKind::IsADirectory.into()));
    }
    // A file with a shard's name could not be opened by itself, and might replace a shard of its own source.
    if shard_paths(path).len() > 1 {
        let cause = "that names one part of a split model; leave out the `-0000N-of-0000M`";
        return Err(unwritable(io::Error::new(io::ErrorKind::InvalidInput, cause)));
    }
    let metadata = metadata(checkpoint, quantization)?;
    let formats = mix::formats(checkpoint, quantization)?;
    let tensors = || checkpoint.tensors().iter().zip(formats.iter().copied());

    let partial = partial::beside(path).map_err(unwritable)?;
    let table = tensors().map(|(tensor, format)| (tensor.name.as_str(), format, tensor.dims.clone()));
    let mut writer = Writer::new(BufWriter::new(partial.as_file()), &metadata, table).map_err(writing)?;

    let total: u64 =
        tensors().map(|(tensor, format)| format.bytes_for(tensor.columns()) * tensor.rows()).sum();
    tracing::debug!(?quantization, tensors = formats.len(), bytes = total, "converting the model");
    let mut done = 0;
    for (index, (tensor, format)) in tensors().enumerate() {
        if tensor.bytes == 0 {
            continue;
        }
        let stored = tensor.supported_format()?;
        for rows in chunks(tensor.rows(), Format::F32.bytes_for(tensor.columns())) {
            progress(done, total).continue_value().ok_or(ModelError::Cancelled)?;
            let mut bytes = block_on(checkpoint.read_rows(index, rows))?;
            if stored != format {
                bytes =
                    Cow::Owned(requantize(&bytes, stored, |values| quantize(&tensor.name, values, format))?);
            }
            writer.write(&bytes).map_err(writing)?;
            done += bytes.len() as u64;
        }
    }
    progress(done, total).continue_value().ok_or(ModelError::Cancelled)?;
    writer.finish().map_err(writing)?;
    partial.as_file().sync_all().map_err(unwritable)?;
    Ok(partial)
}

/// The metadata of the converted file.
fn metadata(checkpoint: &Checkpoint, quantization: Quantization) -> Result<Metadata> {
    // Planning refuses a model that cannot be run, and whose conversion therefore could not be checked.
    let vocabulary = Blueprint::new(checkpoint, &BuildOptions::default())?.vocabulary();
    let mut metadata = Metadata::new();
    for (key, value) in checkpoint.metadata().iter() {
        // The new file is not split, and has the default alignment.
        if !key.starts_with("split.") && key != "general.alignment" {
            metadata.insert(key, value.clone());
        }
    }
    if let Some(safetensors) = checkpoint.as_safetensors() {
        safetensors.tokenizer_files()?.write_gguf(vocabulary as usize, &mut metadata)?;
    }
    metadata.insert("general.file_type", quantization.file_type());
    metadata.insert("general.quantization_version", 2_u32);
    Ok(metadata)
}

/// Quantizes some `values` of the tensor named `tensor`. candle does the formats that `weftline-gguf` cannot
/// write.
fn quantize(tensor: &str, values: &[f32], format: Format) -> Result<Vec<u8>> {
    let error = |problem| Error::Tensor { tensor: tensor.into(), problem };
    // Every format that is written holds its values or their scales in F16.
    if let Some(value) = values.iter().find(|value| value.is_nan() || value.abs() > half::f16::MAX.to_f32()) {
        return Err(
            error(format!("holds {value}, which {format} cannot store; run the model as it is")).into()
        );
    }
    let dtype = match format {
        Format::Q5_0 => GgmlDType::Q5_0,
        Format::Q5_1 => GgmlDType::Q5_1,
        Format::Q4_K => GgmlDType::Q4K,
        Format::Q5_K => GgmlDType::Q5K,
        Format::Q6_K => GgmlDType::Q6K,
        _ => return Ok(format.encode(values)?),
    };
    let encoded = candle_core::Tensor::from_slice(values, values.len(), &candle_core::Device::Cpu)
        .and_then(|values| Ok(QTensor::quantize(&values, dtype)?.data()?.into_owned()));
    Ok(encoded.map_err(|cause| error(format!("could not be encoded as {format}: {cause}")))?)
}
