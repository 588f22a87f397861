//! A loopback HTTP server for one file.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Serves `file`, with support for range requests. Returns the file's URL and a counter of the bytes sent.
pub fn serve(file: Vec<u8>) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sent = Arc::new(AtomicUsize::new(0));
    let url = format!("http://{}/model.gguf", listener.local_addr().unwrap());
    let counter = sent.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            answer(stream.unwrap(), &file, &counter);
        }
    });
    (url, sent)
}

fn answer(mut stream: TcpStream, file: &[u8], sent: &AtomicUsize) {
    let head = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let range =
        head.filter_map(|line| Some(line.to_lowercase().strip_prefix("range: bytes=")?.to_owned())).last();
    let (first, last) = range.as_deref().unwrap_or("0-").split_once('-').unwrap();
    let first = first.parse().unwrap();
    let last = last.parse().unwrap_or(usize::MAX).min(file.len() - 1);
    let body = &file[first..=last];
    sent.fetch_add(body.len(), Ordering::Relaxed);
    let status = match range {
        Some(_) => format!("206 Partial Content\r\ncontent-range: bytes {first}-{last}/{}", file.len()),
        None => "200 OK".into(),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\netag: \"1\"\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    );
    drop(stream.write_all(&[head.as_bytes(), body].concat()));
}
