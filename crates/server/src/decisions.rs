//! `/v1/systemone` and `/v1/embeddings`.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{FromRequest, Request, State};
use axum::http::header;
use serde_json::{Value, json};
use weftline::decide::{self, EmbedRequest};
use weftline::openai::ApiError;

use crate::app::App;
use crate::json::{Failure, Json, receive, text};

pub(crate) async fn ask(State(app): State<Arc<App>>, body: Body) -> Result<Json, Failure> {
    let limit = app.body_limit;
    let request =
        app.clone().prepare(move |_| decide::Request::from_json(&body.text(limit)?).map_err(refusal)).await?;
    let mut response = apart(app.decider.ask(&request)).await.map_err(refusal)?;
    response.model = app.api.name().to_owned();
    Ok(Json(json!(response)))
}

pub(crate) async fn embed(State(app): State<Arc<App>>, Json(body): Json) -> Result<Json, Failure> {
    let request = EmbedRequest::from_value(body).map_err(refusal)?;
    let mut embeddings = apart(app.decider.embed(&request)).await.map_err(refusal)?;
    embeddings.model = app.api.name().to_owned();
    Ok(Json(embeddings.to_openai(request.base64)))
}

/// The model as System One clients list it. Its date is the day that the server started.
pub(crate) fn listing(app: &App) -> Value {
    let started = jiff::Timestamp::try_from(SystemTime::UNIX_EPOCH + Duration::from_secs(app.started));
    let date = started.unwrap_or_default().strftime("%Y-%m-%d").to_string();
    json!({"name": app.api.name(), "description": "A local model, served by Weftline", "release_date": date})
}

/// Polls `work`, which tokenizes as it goes, where it holds up no stream. Dropping this still cancels it.
async fn apart<T>(work: impl Future<Output = T>) -> T {
    let can_block =
        tokio::runtime::Handle::current().runtime_flavor() == tokio::runtime::RuntimeFlavor::MultiThread;
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| match can_block {
        true => tokio::task::block_in_place(|| work.as_mut().poll(context)),
        false => work.as_mut().poll(context),
    })
    .await
}

fn refusal(error: decide::Error) -> ApiError {
    weftline::Error::from(error).into()
}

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
    fn text(self, limit: usize) -> Result<String, ApiError> {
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
