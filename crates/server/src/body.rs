//! A request's bytes, within the limits on size and time.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::header;
use futures_lite::StreamExt;
use weftline::openai::ApiError;

use crate::app::App;
use crate::failure::Failure;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// A request's bytes as they were sent. They stay text until parsed, so that a repeated option is noticed.
pub(crate) struct Body {
    bytes: Vec<u8>,
    is_zstd: bool,
}

impl FromRequest<Arc<App>> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Failure> {
        let [kind, encoding] = [header::CONTENT_TYPE, header::CONTENT_ENCODING].map(|name| {
            request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase())
        });
        let bytes = receive(request, app.body_limit).await?;
        if kind.is_some_and(|kind| kind.starts_with("multipart/")) {
            return Err(ApiError::unsupported("assets", ": images cannot be read; send text only").into());
        }
        match encoding.as_deref() {
            None | Some("identity") => Ok(Self { bytes, is_zstd: false }),
            Some("zstd") => Ok(Self { bytes, is_zstd: true }),
            Some(other) => {
                let message = format!("the Content-Encoding `{other}` is not supported; use zstd or none");
                Err(ApiError::new(415, "unsupported_encoding", message).into())
            }
        }
    }
}

impl Body {
    /// The text, which `limit` bounds after decompression too.
    pub fn text(self, limit: usize) -> Result<String, ApiError> {
        let invalid =
            |cause: String| ApiError::new(400, "invalid_json", format!("the body is not valid {cause}"));
        let (mut bytes, mut frames) = (Vec::new(), if self.is_zstd { &self.bytes[..] } else { &[] });
        while !frames.is_empty() {
            let decoder = ruzstd::decoding::StreamingDecoder::new(&mut frames);
            let decoder = decoder.map_err(|error| invalid(format!("zstd: {error}")))?;
            let room = ((limit - bytes.len()) as u64).saturating_add(1);
            decoder.take(room).read_to_end(&mut bytes).map_err(|error| invalid(format!("zstd: {error}")))?;
            if bytes.len() > limit {
                let message =
                    format!("the body unpacks to over {limit} bytes; shorten it or raise the limit");
                return Err(ApiError::new(413, "body_too_large", message));
            }
        }
        text(if self.is_zstd { &bytes } else { &self.bytes }).map(str::to_owned)
    }
}

/// A body as text. JSON is UTF-8, and a parser may skip the byte order mark that Windows puts first.
pub(crate) fn text(bytes: &[u8]) -> Result<&str, ApiError> {
    let refuse = |cause| ApiError::new(400, "invalid_json", format!("the body is {cause}; send it as UTF-8"));
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [_, 0, ..] | [0, _, ..] = bytes {
        return Err(refuse("UTF-16".into()));
    }
    let text = str::from_utf8(bytes)
        .map_err(|error| refuse(format!("not UTF-8 at byte {}", error.valid_up_to())))?;
    Ok(text.trim_start_matches('\u{FEFF}'))
}

pub(crate) async fn receive(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let late =
        |_| ApiError::new(408, "body_timeout", format!("the body took over {BODY_TIMEOUT:?} to arrive"));
    tokio::time::timeout(BODY_TIMEOUT, read(request, limit)).await.map_err(late)?
}

/// Reads a long body to its end too, keeping none of it: a client that is still sending misses the refusal.
async fn read(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let (mut stream, mut bytes, mut length) = (request.into_body().into_data_stream(), Vec::new(), 0_usize);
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
