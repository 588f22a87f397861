//! The variables for proxies and the token. Each case runs in a child process, with an environment of its own.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use weftline_hub::Hub;

use crate::mock::{Mock, read_request, resolve};

const CHILD: &str = "WEFTLINE_TEST_DOWNLOADS";
const DOWNLOADED: &str = "the model was downloaded";

/// Runs `test`. In the child that [`download_with`] starts, it downloads the model instead.
fn as_parent(test: impl FnOnce()) {
    if std::env::var_os(CHILD).is_none() {
        return test();
    }
    match resolve(&Hub::from_env(), "o/r") {
        Ok(_) => println!("{DOWNLOADED}"),
        Err(error) => println!("{error}"),
    }
}

/// Downloads from `mock` into an empty cache under `variables`, and returns what the child printed.
fn download_with(mock: &Mock, variables: &[(&str, &str)]) -> String {
    let cache = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    for (name, _) in std::env::vars() {
        if name.starts_with("HF_") || name.to_lowercase().ends_with("_proxy") {
            command.env_remove(name);
        }
    }
    command.env(CHILD, "1").env("HF_ENDPOINT", &mock.url);
    command.env("HF_HOME", mock.home.path()).env("HF_HUB_CACHE", cache.path());
    mock.state().requests.clear();
    String::from_utf8(command.envs(variables.iter().copied()).output().unwrap().stdout).unwrap()
}

/// A proxy that speaks HTTP and SOCKS5, and relays every connection to one mock.
struct Proxy {
    address: String,
    connections: Arc<AtomicUsize>,
}

impl Proxy {
    fn to(mock: &Mock) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), connections: Arc::default() };
        let connections = proxy.connections.clone();
        let target = mock.url.trim_start_matches("http://").to_owned();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::SeqCst);
                drop(relay(client, &target));
            }
        });
        proxy
    }

    /// The connections since the last call.
    fn take_count(&self) -> usize {
        self.connections.swap(0, Ordering::SeqCst)
    }
}

fn relay(mut client: TcpStream, target: &str) -> io::Result<()> {
    let mut first = [0];
    client.peek(&mut first)?;
    if first == [5] {
        // A SOCKS5 greeting with one method, and then a request for an IPv4 address.
        client.read_exact(&mut [0; 3])?;
        client.write_all(&[5, 0])?;
        client.read_exact(&mut [0; 10])?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    } else if first == *b"C" {
        read_request(&client);
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    let request = read_request(&client);
    let path = request.path.trim_start_matches(&format!("http://{target}"));
    let mut server = TcpStream::connect(target)?;
    server.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes())?;
    io::copy(&mut server, &mut client)?;
    client.shutdown(Shutdown::Write)
}

#[test]
fn no_request_goes_around_a_proxy() {
    as_parent(|| {
        let mock = Mock::new(&["m.gguf"]);
        let http = Proxy::to(&mock);
        let socks = Proxy::to(&mock);
        let http_url = format!("http://{}", http.address);
        let socks_url = format!("socks5://{}", socks.address);
        let counts = |variables: &[(&str, &str)]| {
            let output = download_with(&mock, variables);
            assert!(output.contains(DOWNLOADED), "{output}");
            assert_eq!(mock.state().requests.len(), 3);
            [http.take_count(), socks.take_count()]
        };
        assert_eq!(counts(&[("ALL_PROXY", &socks_url), ("HTTPS_PROXY", &http_url)]), [3, 0]);
        assert_eq!(counts(&[("ALL_PROXY", &socks_url), ("HTTPS_PROXY", "")]), [0, 3]);
        assert_eq!(counts(&[("https_proxy", &socks_url)]), [0, 3]);
        assert_eq!(counts(&[("HTTPS_PROXY", &http_url), ("NO_PROXY", "localhost, 127.0.0.1")]), [0, 0]);

        let output = download_with(&mock, &[("ALL_PROXY", "gopher://me:secret@127.0.0.1")]);
        assert!(output.contains("is not usable") && !output.contains("secret"), "{output}");
        assert!(mock.state().requests.is_empty());
    });
}

#[test]
fn the_token_is_withheld_on_request() {
    as_parent(|| {
        let mock = Mock::new(&["m.gguf"]);
        std::fs::write(mock.home.path().join("token"), "hf_saved").unwrap();
        let with_token = |variables: &[(&str, &str)]| {
            let output = download_with(&mock, variables);
            assert!(output.contains(DOWNLOADED), "{output}");
            mock.state()
                .requests
                .iter()
                .filter(|request| request.headers.contains_key("authorization"))
                .count()
        };
        assert_eq!(with_token(&[]), 3);
        assert_eq!(with_token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), 0);
        assert_eq!(with_token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_TOKEN", "hf_given")]), 0);
    });
}
