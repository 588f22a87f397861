//! A bare HTTP/1.0 client, which can send any header and leave at any moment.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

pub const CHAT: &str = "POST /v1/chat/completions";

/// A chat request with `fields`. It bans the EOS token, so only a script or a limit ends the reply.
pub fn chat(fields: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {"1": -100}});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Response {
    pub fn read(mut connection: TcpStream) -> Self {
        let mut text = String::new();
        connection.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").expect(&self.body).lines();
        events
            .filter_map(|line| line.strip_prefix("data: "))
            .map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }

    /// The status and the error's code.
    pub fn failure(&self) -> String {
        format!("{} {}", self.status, self.json()["error"]["code"].as_str().expect(&self.body))
    }
}

/// A client of the server at `address`.
pub struct Client {
    pub address: SocketAddr,
}

impl Client {
    /// `route` is a method and a path.
    pub fn send(&self, route: &str, headers: &[&str], body: impl AsRef<[u8]>) -> TcpStream {
        let body = body.as_ref();
        let mut connection = TcpStream::connect(self.address).unwrap();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let head = format!("{route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        connection.write_all(&[head.as_bytes(), body].concat()).unwrap();
        connection
    }

    pub fn ask(&self, route: &str, body: &Value) -> Response {
        Response::read(self.send(route, &[], body.to_string()))
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Response {
        Response::read(self.send(&format!("GET {path}"), headers, ""))
    }

    pub fn metric(&self, name: &str) -> f64 {
        let body = self.get("/metrics", &[]).body;
        let line = body.lines().find(|line| line.starts_with(name)).expect(&body);
        line.rsplit_once(' ').unwrap().1.parse().unwrap()
    }
}
