//! A small hub with one repository, `o/r`, whose file answers can be made to go wrong.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use serde_json::{Value, json};
use sha1::{Digest, Sha1};
use sha2::Sha256;
use tempfile::TempDir;
use weftline_hub::{Error, Hub, Location, Reference, RemoteModel};

pub const SIZE: usize = 300_000;
const PAGE: usize = 4;

/// What the next request for a file's bytes gets.
#[derive(Clone)]
pub enum Fault {
    DropAtHalf,
    IgnoreRange,
    ShiftRange(isize),
    /// The file is replaced by these bytes, and the range is served without a look at `If-Range`.
    Replace(Vec<u8>),
    FlipByte,
    Status(u16),
    Redirect(String),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

/// Every request before `until` is refused with this status and these header lines.
pub struct RateLimit {
    pub until: Instant,
    pub status: u16,
    pub headers: &'static str,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub faults: VecDeque<Fault>,
    pub requests: Vec<Request>,
    /// Answers every request with this status; 0 hangs up.
    pub outage: Option<u16>,
    /// Replaces the commit or the hashes in listings.
    pub commit: Option<String>,
    pub hash: Option<String>,
    pub no_etag: bool,
    /// Replaces every page of the file list, and says whether another follows it.
    pub page: Option<(String, bool)>,
    /// The only revision whose files are listed.
    pub listed: Option<&'static str>,
    /// Whether each listing is followed by a new commit.
    pub moves: bool,
    /// Every request that carries this `Authorization` header gets 401.
    pub expired: Option<&'static str>,
    pub rate_limit: Option<RateLimit>,
}

pub struct Mock {
    pub url: String,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

/// `SIZE` bytes that differ for each name and have no short period.
pub fn content(name: &str) -> Vec<u8> {
    let first = name.bytes().fold(1u32, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let next = |x: &u32| Some(x.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(next(&first), next).map(|x| (x >> 24) as u8).take(SIZE).collect()
}

pub fn reference(text: &str) -> Reference {
    Reference::parse(text).unwrap()
}

pub fn resolve(hub: &Hub, text: &str) -> Result<PathBuf, Error> {
    hub.resolve(&reference(text), |_| ControlFlow::Continue(()))
}

pub fn assert_holds(path: &Path, expected: &[u8]) {
    assert!(std::fs::read(path).unwrap() == expected, "{} has the wrong content", path.display());
}

impl Mock {
    pub fn new(names: &[&str]) -> Self {
        let files = names.iter().map(|&name| (name.into(), content(name))).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let shared = state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read_request(&stream);
                let answer = shared.lock().unwrap().answer(request);
                // The client may hang up first, which is its right.
                std::thread::spawn(move || stream.write_all(&answer));
            }
        });
        Self { url, home: tempfile::tempdir().unwrap(), state }
    }

    pub fn hub(&self) -> Hub {
        Hub::new(self.home.path().join("hub")).with_endpoint(&self.url)
    }

    pub fn folder(&self) -> PathBuf {
        self.home.path().join("hub/models--o--r")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn fail(&self, faults: &[Fault]) {
        self.state().faults.extend(faults.iter().cloned());
    }

    pub fn remote(&self, text: &str) -> Result<RemoteModel, Error> {
        match self.hub().locate(&reference(text))? {
            Location::Remote(model) => Ok(model),
            Location::Local(path) => panic!("{text} is already at {}", path.display()),
        }
    }

    /// The `Range` header, or nothing, of each request for file bytes.
    pub fn ranges(&self) -> Vec<String> {
        let state = self.state();
        let for_files = state.requests.iter().filter(|request| !request.path.starts_with("/api/"));
        for_files.map(|request| request.headers.get("range").cloned().unwrap_or_default()).collect()
    }
}

pub fn read_request(stream: &TcpStream) -> Request {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let path = lines.next().unwrap_or_default().split(' ').nth(1).unwrap_or_default().to_owned();
    let header =
        |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
    Request { path, headers: lines.filter_map(header).collect() }
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

impl State {
    pub fn commit(&self) -> String {
        let of_files =
            || format!("{:x}", Sha1::digest(self.files.values().cloned().collect::<Vec<_>>().concat()));
        self.commit.clone().unwrap_or_else(of_files)
    }

    fn answer(&mut self, request: Request) -> Vec<u8> {
        self.requests.push(request.clone());
        if self.expired.is_some() && request.headers.get("authorization").map(String::as_str) == self.expired
        {
            return response(401, "", b"");
        }
        if let Some(limit) = self.rate_limit.as_ref().filter(|limit| Instant::now() < limit.until) {
            return response(limit.status, limit.headers, b"");
        }
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        match (self.outage, &path.splitn(6, '/').collect::<Vec<_>>()[1..]) {
            (Some(0), _) => Vec::new(),
            (Some(status), _) => response(status, "Content-Type: text/html\r\n", b"<html>"),
            (_, ["api", "models", "o", "r", rest]) if rest.starts_with("tree/") => {
                if self.listed.is_some_and(|listed| listed != &rest["tree/".len()..]) {
                    return response(404, "", b"");
                }
                self.commit =
                    self.moves.then(|| format!("{:040}", self.requests.len())).or(self.commit.take());
                self.tree(query)
            }
            (_, ["api", "models", "o", "r", _]) => {
                response(200, "", json!({"id": "o/r", "sha": self.commit()}).to_string().as_bytes())
            }
            (_, ["o", "r", "resolve", _, name] | ["files", name]) if self.files.contains_key(*name) => {
                self.file(name, &request)
            }
            _ => response(404, "", b""),
        }
    }

    fn tree(&self, query: &str) -> Vec<u8> {
        if let Some((page, goes_on)) = &self.page {
            return response(
                200,
                if *goes_on { "Link: </tree?more>; rel=\"next\"\r\n" } else { "" },
                page.as_bytes(),
            );
        }
        let first = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
        let nodes = self.files.iter().skip(first).take(PAGE).map(|(name, bytes)| {
            let git =
                Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize();
            let mut node =
                json!({"type": "file", "path": name, "size": bytes.len(), "oid": format!("{git:x}")});
            if !name.ends_with(".json") {
                node["lfs"] = json!({"oid": self.hash.clone().unwrap_or(sha256(bytes)), "size": bytes.len()});
            }
            node
        });
        let link = format!("Link: </tree?recursive=true&cursor={}>; rel=\"next\"\r\n", first + PAGE);
        let link = if first + PAGE < self.files.len() { &link } else { "" };
        response(200, link, nodes.collect::<Value>().to_string().as_bytes())
    }

    fn file(&mut self, name: &str, request: &Request) -> Vec<u8> {
        let fault = self.faults.pop_front();
        let range =
            request.headers.get("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
        let mut range =
            range.map(|(start, last)| (start.parse::<usize>().unwrap(), last.parse::<usize>().ok()));
        match &fault {
            Some(Fault::Status(status)) => return response(*status, "", b""),
            Some(Fault::Redirect(to)) => return response(302, &format!("Location: {to}\r\n"), b""),
            Some(Fault::Replace(bytes)) => drop(self.files.insert(name.into(), bytes.clone())),
            Some(Fault::IgnoreRange) => range = None,
            Some(Fault::ShiftRange(by)) => {
                range = range.map(|(start, last)| (start.strict_add_signed(*by), last))
            }
            _ => {}
        }
        let bytes = &self.files[name];
        let mut headers =
            if self.no_etag { String::new() } else { format!("ETag: \"{}\"\r\n", sha256(bytes)) };
        let (start, last) = range.map_or((0, None), |range| range);
        let last = last.unwrap_or(bytes.len() - 1);
        if range.is_some() {
            headers += &format!("Content-Range: bytes {start}-{last}/{}\r\n", bytes.len());
        }
        let mut answer = response(if range.is_some() { 206 } else { 200 }, &headers, &bytes[start..=last]);
        match fault {
            Some(Fault::DropAtHalf) => answer.truncate(answer.len() - (last + 1 - start) / 2),
            Some(Fault::FlipByte) => *answer.last_mut().unwrap() ^= 1,
            _ => {}
        }
        answer
    }
}
