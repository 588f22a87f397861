//! Recognises the kinds of file that get saved as `.gguf` by mistake, so that the error can name the remedy.

use encoding_rs::Encoding;

use crate::header::MAGIC;

/// How many bytes at the start of a file are examined.
const SAMPLE_BYTES: usize = 256;

/// Describes a file that begins with `bytes` and lacks GGUF's magic number.
pub(crate) fn identify(bytes: &[u8]) -> &'static str {
    let bom_length = Encoding::for_bom(bytes).map_or(0, |(_, length)| length);
    let text = bytes[bom_length..bytes.len().min(SAMPLE_BYTES)].trim_ascii_start();
    match bytes {
        [] => "it is empty; download it again",
        _ if MAGIC.starts_with(bytes) => "it is cut short; download it again",
        _ if text.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer; run `git lfs pull`",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it is a safetensors file; name the folder that holds it",
        _ if text.starts_with(b"<") => {
            "it is an HTML page; download from a `resolve` link, not a `blob` link"
        }
        _ if text.starts_with(b"{") => "it is JSON, perhaps a server's error message; download it again",
        [b'P', b'K', ..] => "it is a zip archive or a PyTorch checkpoint; use a GGUF or safetensors model",
        [b'l', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] => {
            "it is in the retired GGML format; use a GGUF build of the model"
        }
        _ => "it does not begin with `GGUF`",
    }
}
