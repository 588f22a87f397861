//! Who may ask: the host that a request names, the page that it comes from, and its key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use weftline::openai::ApiError;

use crate::failure::Failure;

/// Probes and scrapers have no key.
const OPEN_PATHS: [&str; 2] = ["/health", "/metrics"];

#[derive(Debug, Default)]
pub(crate) struct Guard {
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    /// Whether the server listens beyond this machine.
    pub is_public: bool,
    /// Comparing digests takes a time that says nothing about the key.
    key_digest: Option<[u8; 32]>,
}

impl Guard {
    pub fn set_key(&mut self, key: &str) {
        self.key_digest = Some(Sha256::digest(key).into());
    }

    /// A page can point a name of its own at this machine, but not an address.
    fn check_host(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let is_allowed = |host: &&HeaderValue| {
            let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
            let name = authority.host();
            let is_named = is_listed(&self.hosts, name) || is_listed(&self.hosts, authority.as_str());
            is_named || is_local(name) || (self.is_public && address(name).is_some())
        };
        let Some(host) = headers.get_all(header::HOST).iter().find(|host| !is_allowed(host)) else {
            return Ok(());
        };
        Err(ApiError::new(
            403,
            "host_not_allowed",
            format!("the host {host:?} is not allowed; see --allow-host"),
        ))
    }

    fn check_origin(&self, origin: &HeaderValue) -> Result<(), ApiError> {
        let is_own = Uri::try_from(origin.as_bytes()).is_ok_and(|uri| uri.host().is_some_and(is_local));
        if is_own || origin.to_str().is_ok_and(|origin| is_listed(&self.origins, origin)) {
            return Ok(());
        }
        let message = format!("the origin {origin:?} is not allowed; see --allow-origin");
        Err(ApiError::new(403, "origin_not_allowed", message))
    }

    fn check_key(&self, request: &Request) -> Result<(), ApiError> {
        let Some(digest) = self.key_digest.filter(|_| !OPEN_PATHS.contains(&request.uri().path())) else {
            return Ok(());
        };
        let given = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|given| given.to_str().ok()?.split_once(' '));
        match given {
            Some((scheme, key))
                if scheme.eq_ignore_ascii_case("bearer") && Sha256::digest(key)[..] == digest =>
            {
                Ok(())
            }
            _ => {
                Err(ApiError::new(401, "invalid_api_key", "send the API key as `Authorization: Bearer KEY`"))
            }
        }
    }
}

fn address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn is_local(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || address(host).is_some_and(|address| address.is_loopback())
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}

/// Stands before every route, and tells browsers what an allowed page may do.
pub(crate) async fn admit(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    guard.check_host(request.headers())?;
    let origin = request.headers().get(header::ORIGIN).cloned();
    origin.iter().try_for_each(|origin| guard.check_origin(origin))?;

    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let headers = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST")),
            (
                header::ACCESS_CONTROL_ALLOW_HEADERS,
                asked.unwrap_or(HeaderValue::from_static("authorization")),
            ),
        ];
        (StatusCode::NO_CONTENT, headers).into_response()
    } else {
        match guard.check_key(&request) {
            Ok(()) => next.run(request).await,
            Err(refusal) => Failure::from(refusal).into_response(),
        }
    };
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    response.headers_mut().extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    Ok(response)
}
