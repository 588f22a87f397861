//! Sends HTTP requests: TLS trust, the access token, timeouts, and the meaning of each status.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ureq::ResponseExt;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{PemItem, RootCerts, TlsConfig};

use crate::error::without_query;
use crate::settings::Settings;
use crate::{Error, Result, proxy, retry};

pub(crate) type Response = ureq::http::Response<ureq::Body>;

/// An HTTP client that sends the access token to the hub and to no other host.
#[derive(Clone)]
pub(crate) struct Client {
    agent: ureq::Agent,
    /// The hub's base URL. It ends in `/`, so that a URL with a longer host name or port does not start with
    /// it.
    pub hub: String,
    authorization: Option<String>,
    /// Set once the hub has refused the token and answered the same request without it.
    is_token_invalid: Arc<AtomicBool>,
}

impl Client {
    pub fn new(settings: &Settings) -> Result<Self> {
        let hub = format!("{}/", settings.endpoint.trim_end_matches('/'));
        if !hub.starts_with("https://") && !hub.starts_with("http://") {
            let reason = format!("`{}` must start with https:// or http://", settings.endpoint);
            return Err(Error::InvalidSetting { name: "HF_ENDPOINT", reason });
        }
        let token = settings.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        if token.is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            let reason = "it holds spaces or other characters that no token has".into();
            return Err(Error::InvalidSetting { name: "HF_TOKEN", reason });
        }
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no CMake or assembler")]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(crypto))
            .root_certs(trusted_roots(settings)?);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy::from_env()?)
            .user_agent(concat!("weftline/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::Never)
            .timeout_resolve(Some(Duration::from_secs(10)))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(settings.timeout));
        let authorization = token.map(|token| format!("Bearer {token}"));
        Ok(Self { agent: config.build().into(), hub, authorization, is_token_invalid: Arc::default() })
    }

    /// Sends a GET request and follows redirects. Every status except success and 416 (no such range) is an
    /// error.
    pub fn get(&self, url: &str, headers: &[(&str, &str)]) -> Result<Response> {
        let mut response = self.call(url, headers)?;
        // A redirect drops the token. A redirect that stays on the hub, as that of a renamed repository does,
        // still needs the token.
        let final_url = response.get_uri().to_string();
        let is_refused = matches!(response.status().as_u16(), 401 | 403 | 404);
        if is_refused && final_url != url && self.authorization_for(&final_url).is_some() {
            response = self.call(&final_url, headers)?;
        }
        let status = response.status().as_u16();
        let rate_limited = |wait| Error::RateLimited { url: without_query(url).into(), status, wait };
        match (status, retry::retry_after(&response)) {
            (200 | 206 | 416, _) => Ok(response),
            (429, None) => Err(rate_limited(retry::rate_limit_reset(&response))),
            (429 | 503, Some(wait)) => Err(rate_limited(Some(wait))),
            (408 | 500.., _) => Err(Error::unreachable(url, format!("HTTP {status}"))),
            _ => Err(Error::Status { url: without_query(url).into(), status }),
        }
    }

    fn authorization_for(&self, url: &str) -> Option<&str> {
        if !url.starts_with(&self.hub) || self.is_token_invalid.load(Ordering::Relaxed) {
            return None;
        }
        self.authorization.as_deref()
    }

    /// Sends a GET request, with the token if the request goes to the hub.
    fn call(&self, url: &str, headers: &[(&str, &str)]) -> Result<Response> {
        let authorization = self.authorization_for(url);
        let response = self.send(url, headers, authorization)?;
        let was_redirected = response.get_uri() != url;
        if authorization.is_none() || response.status() != 401 || was_redirected {
            return Ok(response);
        }
        // The hub refuses an expired token even for a public repository.
        let anonymous = self.send(url, headers, None)?;
        if anonymous.status().is_success() {
            tracing::warn!("the hub refused the access token, so requests continue without it");
            self.is_token_invalid.store(true, Ordering::Relaxed);
        }
        Ok(anonymous)
    }

    fn send(&self, url: &str, headers: &[(&str, &str)], authorization: Option<&str>) -> Result<Response> {
        // Lengths, ranges and hashes are of the stored bytes, so they must not be compressed on the way.
        let mut request = self.agent.get(url).header("Accept-Encoding", "identity");
        if let Some(authorization) = authorization {
            request = request.header("Authorization", authorization);
        }
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let response = request.call().map_err(|error| failure(url, error))?;
        // The query of the final URL may hold a signature, so only its host and path are logged.
        tracing::debug!(
            host = response.get_uri().host(),
            path = response.get_uri().path(),
            status = response.status().as_u16(),
            range = header(&response, "content-range"),
            "GET request answered"
        );
        Ok(response)
    }
}

/// Converts an error of the HTTP library. Every failure except an untrusted certificate may be retried.
pub(crate) fn failure(url: &str, error: ureq::Error) -> Error {
    if is_untrusted(&error) {
        Error::bad_response(url, format!("{error} (SSL_CERT_FILE names the certificates to trust)"))
    } else {
        Error::unreachable(url, error)
    }
}

/// Whether the server's certificate could not be verified, which trying again does not change.
fn is_untrusted(error: &ureq::Error) -> bool {
    let tls_error = match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()),
        _ => None,
    };
    // The platform's verifier reports its own failures, such as having no root certificates, as `General`.
    matches!(
        tls_error,
        Some(
            rustls::Error::InvalidCertificate(_)
                | rustls::Error::NoCertificatesPresented
                | rustls::Error::General(_)
        )
    )
}

fn trusted_roots(settings: &Settings) -> Result<RootCerts> {
    let Some(path) = &settings.certificates else { return Ok(RootCerts::PlatformVerifier) };
    let invalid = |why: String| Error::InvalidSetting {
        name: "SSL_CERT_FILE",
        reason: format!("{}: {why}", path.display()),
    };
    let pem = std::fs::read(path).map_err(|error| invalid(error.to_string()))?;
    let certificates: Vec<_> = ureq::tls::parse_pem(&pem)
        .filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        })
        .collect();
    if certificates.is_empty() {
        return Err(invalid("it holds no PEM certificate".into()));
    }
    Ok(RootCerts::new_with_certs(&certificates))
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The ETag or date that identifies this version of a file, in a form that `If-Range` accepts.
pub(crate) fn version(response: &Response) -> Option<&str> {
    header(response, "etag")
        .filter(|tag| !tag.starts_with("W/"))
        .or_else(|| header(response, "last-modified"))
}

/// Where a response's body lies in its file.
#[derive(Clone, Copy)]
pub(crate) struct ContentRange {
    pub start: u64,
    pub file_size: Option<u64>,
}

impl ContentRange {
    /// The range of `response`, or `None` if its body is not part of the file.
    pub fn of(response: &Response) -> Option<Self> {
        match response.status().as_u16() {
            200 => Some(Self { start: 0, file_size: response.body().content_length() }),
            206 => {
                let (range, size) =
                    header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
                Some(Self { start: range.split_once('-')?.0.parse().ok()?, file_size: size.parse().ok() })
            }
            _ => None,
        }
    }
}
