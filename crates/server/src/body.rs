//! A request's body, within the limits on size, time and the shape of its JSON.
//!
//! [`receive`] buffers the bytes as they were sent. `tower-http` then wraps them in a zstd decoder and a limit on
//! the decoded size, which do nothing until [`RequestBody`] is read. So a compressed request that waits for the
//! reading stage holds only its compressed bytes.

use std::error::Error;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use futures_lite::{StreamExt, future};
use http_body_util::LengthLimitError;
use serde_json::Value;
use weftline::protocol::ApiError;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_NESTING: usize = 64;
/// The most lists and objects in a body. Once parsed, each takes hundreds of bytes, however short it was.
const MAX_CONTAINERS: usize = 250_000;
/// Any other `Content-Encoding` is ignored, since some clients put a character set there.
const UNSUPPORTED_ENCODINGS: [&str; 4] = ["gzip", "deflate", "br", "compress"];

/// Waits for the whole body of `request`, and returns the request with that body in memory.
pub(crate) async fn receive(request: Request, limit: usize) -> Result<Request, ApiError> {
    let (mut head, body) = request.into_parts();
    let Ok(bytes) = tokio::time::timeout(BODY_TIMEOUT, read_to_end(body, limit)).await else {
        return Err(ApiError::new(
            408,
            "body_timeout",
            format!("the body took over {BODY_TIMEOUT:?} to arrive"),
        ));
    };
    let bytes = bytes?;

    let encoding = lowercase_header(&head.headers, header::CONTENT_ENCODING);
    if UNSUPPORTED_ENCODINGS.contains(&encoding.as_str()) {
        let message = format!("the Content-Encoding `{encoding}` is not supported; use zstd or none");
        return Err(ApiError::new(415, "unsupported_encoding", message));
    }
    // `tower-http` knows an encoding only in lower case, and takes a plain body's size from `Content-Length`.
    if encoding == "zstd" {
        head.headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("zstd"));
    }
    head.headers.insert(header::CONTENT_LENGTH, bytes.len().into());
    Ok(Request::from_parts(head, bytes.into()))
}

/// Reads a body that exceeds `limit` to its end too, but keeps no more of it. `tower-http`'s limit would answer
/// at once and close the connection, and a client that is still sending would miss the refusal.
async fn read_to_end(body: Body, limit: usize) -> Result<Vec<u8>, ApiError> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut length: usize = 0;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| invalid(format!("broke off: {error}")))?;
        length = length.saturating_add(chunk.len());
        if length <= limit {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > limit {
        return Err(too_large(format!("has {length} bytes, and the limit is {limit}")));
    }
    Ok(bytes)
}

/// A body that has been received but not decoded. Decoding keeps a thread busy, so it belongs in the reading stage.
pub(crate) struct RequestBody {
    body: Body,
    /// Whether the client calls the body a form with several parts, as System One clients do with images.
    pub is_multipart: bool,
}

impl RequestBody {
    /// The body of a request that has been through [`receive`].
    pub fn of(request: Request) -> Self {
        let is_multipart =
            lowercase_header(request.headers(), header::CONTENT_TYPE).starts_with("multipart/");
        Self { body: request.into_body(), is_multipart }
    }

    /// The most bytes that the decoded body can have. For a compressed body this is the server's limit.
    pub fn max_len(&self) -> usize {
        self.body.size_hint().upper().map_or(usize::MAX, |bytes| bytes as usize)
    }

    /// The body's JSON as text, within the limits on its shape.
    pub fn json_text(self) -> Result<String, ApiError> {
        let limit = self.max_len();
        // The bytes are already in memory, so this call never waits for the client.
        let bytes = match future::block_on(axum::body::to_bytes(self.body, usize::MAX)) {
            Ok(bytes) => bytes,
            Err(error) if is_length_limit(&error) => {
                return Err(too_large(format!("unpacks to over {limit} bytes")));
            }
            Err(error) => return Err(invalid(format!("is not valid zstd: {error}"))),
        };
        let mut text = decode_utf8(&bytes)?;
        check_shape(&text)?;
        weftline::protocol::replace_lone_surrogates(&mut text);
        Ok(text)
    }
}

/// Parses the text that [`RequestBody::json_text`] gave.
pub(crate) fn parse(json: &str) -> Result<Value, ApiError> {
    serde_json::from_str(json).map_err(|error| invalid(format!("is not valid JSON: {error}")))
}

fn lowercase_header(headers: &HeaderMap, name: HeaderName) -> String {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_lowercase()
}

fn is_length_limit(error: &(dyn Error + 'static)) -> bool {
    error.is::<LengthLimitError>() || error.source().is_some_and(is_length_limit)
}

fn invalid(fault: String) -> ApiError {
    ApiError::new(400, "invalid_json", format!("the body {fault}"))
}

fn too_large(fault: String) -> ApiError {
    ApiError::new(413, "body_too_large", format!("the body {fault}; shorten it or raise the limit"))
}

/// A body as text. JSON must be UTF-8, and a parser may skip the byte order mark that Windows puts first.
fn decode_utf8(bytes: &[u8]) -> Result<String, ApiError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // JSON begins with an ASCII character, so UTF-16 without a byte order mark has a zero in its first two bytes.
    if encoding != encoding_rs::UTF_8 || bytes.iter().take(2).any(|&byte| byte == 0) {
        return Err(invalid("is UTF-16; send it as UTF-8".into()));
    }
    if is_malformed {
        let offset = encoding_rs::Encoding::utf8_valid_up_to(bytes);
        return Err(invalid(format!("is not UTF-8 at byte {offset}; send it as UTF-8")));
    }
    Ok(text.into_owned())
}

/// Checks the limits on nesting and on lists and objects, before any memory is spent on parsing `json`.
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
