//! A request's body, within the limits on size, time and the shape of its JSON.

use std::io::Read;
use std::time::Duration;

use axum::extract::{FromRef, FromRequest, Request};
use axum::http::header;
use futures_lite::StreamExt;
use serde_json::Value;
use weftline::openai::ApiError;

use crate::failure::Failure;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_NESTING: usize = 64;
/// The most lists and objects in a body. Once parsed, each takes hundreds of bytes, however short it was.
const MAX_CONTAINERS: usize = 250_000;
const UNSUPPORTED_ENCODINGS: [&str; 4] = ["gzip", "deflate", "br", "compress"];

/// The most bytes in a body, before and after decompression.
#[derive(Clone, Copy)]
pub(crate) struct BodyLimit(pub usize);

/// A request's bytes as they were sent. Decoding them keeps a thread busy, so it waits for the reading stage.
pub(crate) struct Body {
    bytes: Vec<u8>,
    is_zstd: bool,
    limit: usize,
    /// Whether the client calls it a form with several parts, as System One clients do when they send images.
    pub is_multipart: bool,
}

impl<S: Send + Sync> FromRequest<S> for Body
where
    BodyLimit: FromRef<S>,
{
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self, Failure> {
        let BodyLimit(limit) = BodyLimit::from_ref(state);
        let [content_type, encoding] = [header::CONTENT_TYPE, header::CONTENT_ENCODING].map(|name| {
            let value = request.headers().get(name).and_then(|value| value.to_str().ok());
            value.unwrap_or_default().to_lowercase()
        });
        let late =
            |_| ApiError::new(408, "body_timeout", format!("the body took over {BODY_TIMEOUT:?} to arrive"));
        let bytes = tokio::time::timeout(BODY_TIMEOUT, read(request, limit)).await.map_err(late)??;
        if UNSUPPORTED_ENCODINGS.contains(&encoding.as_str()) {
            let message = format!("the Content-Encoding `{encoding}` is not supported; use zstd or none");
            return Err(ApiError::new(415, "unsupported_encoding", message).into());
        }
        Ok(Self {
            bytes,
            is_zstd: encoding == "zstd",
            limit,
            is_multipart: content_type.starts_with("multipart/"),
        })
    }
}

impl Body {
    /// The most bytes that its text can have.
    pub fn max_len(&self) -> usize {
        if self.is_zstd { self.limit } else { self.bytes.len() }
    }

    /// Its JSON, parsed.
    pub fn json(self) -> Result<Value, ApiError> {
        serde_json::from_str(&self.json_text()?)
            .map_err(|error| invalid(format!("is not valid JSON: {error}")))
    }

    /// Its JSON as text, for a parser that notices repeated keys.
    pub fn json_text(self) -> Result<String, ApiError> {
        let bytes = if self.is_zstd { decompress(&self.bytes, self.limit)? } else { self.bytes };
        let text = decode(&bytes)?;
        check_shape(text)?;
        Ok(text.to_owned())
    }
}

fn invalid(fault: String) -> ApiError {
    ApiError::new(400, "invalid_json", format!("the body {fault}"))
}

fn decompress(mut frames: &[u8], limit: usize) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while !frames.is_empty() {
        let decoder = ruzstd::decoding::StreamingDecoder::new(&mut frames);
        let decoder = decoder.map_err(|error| invalid(format!("is not valid zstd: {error}")))?;
        let room = ((limit - bytes.len()) as u64).saturating_add(1);
        decoder
            .take(room)
            .read_to_end(&mut bytes)
            .map_err(|error| invalid(format!("is not valid zstd: {error}")))?;
        if bytes.len() > limit {
            let message = format!("the body unpacks to over {limit} bytes; shorten it or raise the limit");
            return Err(ApiError::new(413, "body_too_large", message));
        }
    }
    Ok(bytes)
}

/// A body as text. JSON is UTF-8, and a parser may skip the byte order mark that Windows puts first.
fn decode(bytes: &[u8]) -> Result<&str, ApiError> {
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [_, 0, ..] | [0, _, ..] = bytes {
        return Err(invalid("is UTF-16; send it as UTF-8".into()));
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        invalid(format!("is not UTF-8 at byte {}; send it as UTF-8", error.valid_up_to()))
    })?;
    Ok(text.trim_start_matches('\u{FEFF}'))
}

/// Holds JSON text to the limits on nesting and on lists and objects, before any memory is spent on it.
fn check_shape(json: &str) -> Result<(), ApiError> {
    let mut depth: usize = 0;
    let mut containers = 0;
    let mut is_in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => {
                bytes.next();
            }
            _ if is_in_string => {}
            b'[' | b'{' => {
                depth += 1;
                containers += 1;
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_NESTING {
            return Err(invalid(format!("is nested more than {MAX_NESTING} deep; flatten it")));
        }
    }
    if containers > MAX_CONTAINERS {
        return Err(invalid(format!("has more than {MAX_CONTAINERS} lists and objects; shorten it")));
    }
    Ok(())
}

/// Reads a long body to its end too, keeping none of it: a client that is still sending misses the refusal.
async fn read(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let mut stream = request.into_body().into_data_stream();
    let mut bytes = Vec::new();
    let mut length = 0_usize;
    let broken = |error| ApiError::new(400, "invalid_json", format!("the body broke off: {error}"));
    while let Some(chunk) = stream.try_next().await.map_err(broken)? {
        length = length.saturating_add(chunk.len());
        if length <= limit {
            bytes.extend_from_slice(&chunk);
        }
    }
    let message =
        || format!("the body has {length} bytes, and the limit is {limit}; shorten it or raise the limit");
    (length <= limit).then_some(bytes).ok_or_else(|| ApiError::new(413, "body_too_large", message()))
}
