//! Reads the HTTP or SOCKS proxy from the environment.

use ureq::Proxy;

use crate::{Error, Result};

/// The first of these variables that is set names the proxy. Downloads use HTTPS, so `HTTPS_PROXY` comes before
/// `ALL_PROXY`, as in curl. ureq's default is the other way round.
const VARIABLES: [&str; 6] =
    ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "http_proxy", "HTTP_PROXY"];

/// The proxy that the environment names, if any. An unusable proxy is an error, so that no request bypasses it.
pub(crate) fn from_env() -> Result<Option<Proxy>> {
    let Some((name, address)) = first_set(&VARIABLES) else { return Ok(None) };
    let exceptions = first_set(&["no_proxy", "NO_PROXY"]).map(|(_, hosts)| hosts).unwrap_or_default();
    // The address may hold a password, so the message leaves it out.
    let reason = "it must be a URL such as http://HOST:PORT or socks5://HOST:PORT".into();
    parse(&address, &exceptions).map(Some).map_err(|_| Error::InvalidSetting { name, reason })
}

/// The name and value of the first variable that is not empty.
fn first_set(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| {
        let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then_some((name, value))
    })
}

/// The proxy at `address`, for all hosts but the comma-separated `exceptions` and their subdomains.
fn parse(address: &str, exceptions: &str) -> Result<Proxy, ureq::Error> {
    // Only ureq's builder takes exceptions, and it takes the address in parts.
    let parts = Proxy::new(address)?;
    let mut proxy = Proxy::builder(parts.protocol()).host(parts.host()).port(parts.port());
    if let Some(username) = parts.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = parts.password() {
        proxy = proxy.password(password);
    }
    for host in exceptions.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build()
}
