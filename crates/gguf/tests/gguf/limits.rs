//! Headers at and beyond each limit stay within the memory cap.

use std::borrow::Cow;
use std::ops::Range;

use futures_lite::future::block_on;
use weftline_gguf::{BoxFuture, Format, Gguf, Metadata, Source, Writer};
use weftline_testkit::{assert_refused, capped};

/// A source that holds some given bytes followed by zeros, and is read by ranges.
pub struct Zeros {
    start: Vec<u8>,
    size: u64,
}

impl Zeros {
    pub fn after(start: Vec<u8>, count: u64) -> Self {
        Self { size: start.len() as u64 + count, start }
    }
}

impl Source for Zeros {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, std::io::Result<Cow<'_, [u8]>>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        for (to, from) in bytes.iter_mut().zip(self.start.iter().skip(range.start as usize)) {
            *to = *from;
        }
        Box::pin(std::future::ready(Ok(bytes.into())))
    }
}

/// Opens a file of one terabyte, whose header has these counts followed by `parts`.
fn open(tensors: u64, keys: u64, parts: &[&[u8]]) -> weftline_gguf::Result<Gguf> {
    let start = [b"GGUF\x03\0\0\0", &long(tensors)[..], &long(keys), &parts.concat()].concat();
    block_on(Gguf::from_sources(vec![Box::new(Zeros::after(start, 1 << 40))]))
}

fn long(number: u64) -> Vec<u8> {
    number.to_le_bytes().into()
}

fn name(text: &str) -> Vec<u8> {
    [&long(text.len() as u64), text.as_bytes()].concat()
}

/// The start of a key that holds `count` items of a type.
fn array(item_type: u8, count: u64) -> Vec<u8> {
    [name("k"), vec![9, 0, 0, 0, item_type, 0, 0, 0], long(count)].concat()
}

fn vector(called: &str, length: u64, type_id: u8, offset: u64) -> Vec<u8> {
    [name(called), vec![1, 0, 0, 0], long(length), vec![type_id, 0, 0, 0], long(offset)].concat()
}

#[test]
fn what_is_beyond_a_limit_is_refused() {
    let level = [vec![9, 0, 0, 0], long(1)].concat();
    assert_refused("65537 tensors", || open(65_537, 0, &[]));
    assert_refused("65537 keys", || open(0, 65_537, &[]));
    assert_refused("4097 bytes in a name", || open(0, 1, &[&long(4097)]));
    assert_refused("4097 bytes in a name", || open(1, 0, &[&long(4097)]));
    assert_refused("5 dimensions", || open(1, 0, &[&name("t"), &[5]]));
    assert_refused("array items", || open(0, 1, &[&array(8, 1 << 23)]));
    assert_refused("levels of nested arrays", || open(0, 1, &[&array(9, 1), &level.repeat(100_000)]));
    assert_refused("limit of 268435456", || open(0, 1, &[&name("k"), &[8, 0, 0, 0], &long(1 << 28)]));
}

#[test]
fn the_largest_headers_fit_the_cap() {
    for item_type in [8, 9] {
        capped(|| open(0, 1, &[&array(item_type, (1 << 23) - 1)])).unwrap();
    }
    capped(|| open(0, 1, &[&name("k"), &[8, 0, 0, 0], &long(250 << 20)])).unwrap();
}

#[test]
fn tensors_cannot_claim_more_than_the_file_holds() {
    open(2, 0, &[&vector("a", 8, 0, 32), &vector("b", 8, 0, 0)]).unwrap();
    assert_refused("`b` and `a` overlap", || open(2, 0, &[&vector("a", 8, 0, 32), &vector("b", 9, 0, 0)]));
    assert_refused("tensor `a` needs", || open(1, 0, &[&vector("a", 1 << 60, 200, 0)]));
}

#[test]
fn a_file_too_large_to_describe_is_not_begun() {
    let tensors = ["a", "b"].map(|name| (name, Format::F32, vec![1 << 61]));
    assert_refused("`b` ends beyond", || Writer::new(Vec::new(), &Metadata::new(), tensors));
}
