//! Access control: the host that a request names, the web page that it comes from, and its API key.

use std::net::IpAddr;

use axum::http::Uri;
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::uri::Authority;
use sha2::{Digest, Sha256};
use weftline::protocol::{ApiError, Protocol};

/// The schemes of the web views in Electron, Tauri and VS Code, which no page in a browser can have. Ollama allows
/// these too. It also allows `file://`, which a downloaded page may have.
const APP_SCHEMES: [&str; 4] = ["app://", "tauri://", "vscode-file://", "vscode-webview://"];

/// Decides which requests the server answers.
#[derive(Debug, Default)]
pub(crate) struct Guard {
    /// The allowed origins beside this machine's own. `*` stands for any.
    pub origins: Vec<String>,
    /// The allowed host names beside this machine's own. `*` stands for any.
    pub hosts: Vec<String>,
    /// Whether the server listens beyond this machine.
    pub is_public: bool,
    /// The SHA-256 of the API key. The time that comparing digests takes says nothing about the key.
    key_digest: Option<[u8; 32]>,
}

impl Guard {
    pub fn set_key(&mut self, key: &str) {
        self.key_digest = Some(Sha256::digest(key).into());
    }

    /// Refuses a request whose `Host` or `Origin` is not allowed.
    pub fn check_host_and_origin(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        for host in headers.get_all(header::HOST) {
            if !self.allows_host(host) {
                let message = format!("the host {host:?} is not allowed; see --allow-host");
                return Err(ApiError::new(403, "host_not_allowed", message));
            }
        }
        if let Some(origin) = headers.get(header::ORIGIN)
            && !self.allows_origin(origin)
            && !self.is_own_page(origin, headers)
        {
            let message = format!("the origin {origin:?} is not allowed; see --allow-origin");
            return Err(ApiError::new(403, "origin_not_allowed", message));
        }
        Ok(())
    }

    /// Whether web pages from `origin` may use the server.
    pub fn allows_origin(&self, origin: &HeaderValue) -> bool {
        let is_own = Uri::try_from(origin.as_bytes()).is_ok_and(|uri| uri.host().is_some_and(is_local));
        let is_app = APP_SCHEMES.iter().any(|scheme| origin.as_bytes().starts_with(scheme.as_bytes()));
        is_own || is_app || origin.to_str().is_ok_and(|origin| is_listed(&self.origins, origin))
    }

    /// Refuses a request to a route of `protocol` unless it has the API key where the clients of any of `all_protocols`
    /// put it. Protocols share routes such as `/v1/models`, and some clients can send either header.
    pub fn check_key(
        &self,
        protocol: &Protocol,
        all_protocols: &[&Protocol],
        headers: &HeaderMap,
    ) -> Result<(), ApiError> {
        let Some(digest) = self.key_digest else { return Ok(()) };
        let mut given_keys = all_protocols.iter().filter_map(|protocol| given_key(protocol, headers));
        if given_keys.any(|key| Sha256::digest(key)[..] == digest) {
            return Ok(());
        }
        let message = format!("send the API key as `{}: {}KEY`", protocol.key_header, protocol.key_prefix);
        Err(ApiError::new(401, "invalid_api_key", message))
    }

    /// Whether a request whose `Host` is allowed comes from a page that this server served, such as its chat page.
    /// If any host is allowed, a page from elsewhere could pass for that by DNS rebinding.
    fn is_own_page(&self, origin: &HeaderValue, headers: &HeaderMap) -> bool {
        let Ok(origin) = Uri::try_from(origin.as_bytes()) else { return false };
        let (Some(page), Some(host)) = (origin.authority(), headers.get(header::HOST)) else { return false };
        let allows_any_host = self.hosts.iter().any(|entry| entry == "*");
        !allows_any_host && page.as_str().as_bytes().eq_ignore_ascii_case(host.as_bytes())
    }

    /// This check prevents DNS rebinding. A web page can point a name of its own at this machine, but it cannot
    /// do that with an IP address.
    fn allows_host(&self, host: &HeaderValue) -> bool {
        let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
        let name = authority.host();
        let is_named = is_listed(&self.hosts, name) || is_listed(&self.hosts, authority.as_str());
        is_named || is_local(name) || (self.is_public && ip_address(name).is_some())
    }
}

fn given_key<'a>(protocol: &Protocol, headers: &'a HeaderMap) -> Option<&'a str> {
    let value = headers.get(protocol.key_header)?.to_str().ok()?;
    let (prefix, key) = value.split_at_checked(protocol.key_prefix.len())?;
    if prefix.eq_ignore_ascii_case(protocol.key_prefix) { Some(key) } else { None }
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn is_local(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || ip_address(host).is_some_and(|address| address.is_loopback())
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}
