//! Files whose bytes are fetched on demand.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_lite::future::block_on;
use weftline_gguf::{BoxFuture, Format, Gguf, Metadata, Result, Source};

use crate::{Tensor, assert_holds, assert_refused, contents, tensors, write};

type Reads = Arc<Mutex<Vec<Range<u64>>>>;

/// Records its reads, and passes each answer through `answer`.
struct Remote {
    bytes: Vec<u8>,
    reads: Reads,
    answer: fn(&[u8]) -> io::Result<&[u8]>,
}

impl Source for Remote {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>> {
        self.reads.lock().unwrap().push(range.clone());
        let bytes = &self.bytes[range.start as usize..range.end as usize];
        Box::pin(async move { (self.answer)(bytes).map(Cow::Borrowed) })
    }
}

fn open(bytes: Vec<u8>, answer: fn(&[u8]) -> io::Result<&[u8]>) -> (Result<Gguf>, Reads) {
    let reads = Reads::default();
    (block_on(Gguf::from_sources(vec![Box::new(Remote { bytes, reads: reads.clone(), answer })])), reads)
}

/// 16 MiB.
fn large() -> Tensor {
    ("large", Format::F32, vec![1024, 4096])
}

fn total(reads: &Reads) -> u64 {
    reads.lock().unwrap().drain(..).map(|range| range.end - range.start).sum()
}

#[test]
fn only_the_header_and_the_rows_asked_for_are_fetched() {
    let (file, reads) = open(write(&Metadata::new(), &[large()]), |bytes| Ok(bytes));
    let file = file.unwrap();
    assert!(total(&reads) <= 1 << 20);
    let rows = block_on(file.read_rows(&file.tensors()[0], 3000..3002)).unwrap();
    assert_eq!(*rows, contents(&large())[3000 * 4096..3002 * 4096]);
    assert_eq!(total(&reads), 2 * 4096);
}

#[test]
fn a_long_header_takes_few_reads_and_no_byte_twice() {
    let mut metadata = Metadata::new();
    metadata.insert("tokens", (0..250_000).map(|id| format!("token {id}")).collect::<Vec<_>>());
    let (file, reads) = open(write(&metadata, &[large()]), |bytes| Ok(bytes));
    assert!(*file.unwrap().metadata() == metadata);
    let reads = reads.lock().unwrap();
    assert!(reads.len() <= 3 && reads.windows(2).all(|pair| pair[0].end == pair[1].start), "{reads:?}");
}

#[test]
fn half_a_download_is_refused_from_its_header() {
    let mut bytes = write(&Metadata::new(), &[large()]);
    bytes.truncate(bytes.len() / 2);
    let (file, reads) = open(bytes, |bytes| Ok(bytes));
    assert_refused(file, "tensor `large` needs");
    assert!(total(&reads) <= 1 << 20);
}

#[test]
fn failed_and_short_reads_are_errors() {
    let bytes = write(&Metadata::new(), &tensors());
    assert_refused(open(bytes.clone(), |_| Err(io::Error::other("the line dropped"))).0, "the line dropped");
    assert_refused(open(bytes, |bytes| Ok(&bytes[1..])).0, "a read of bytes 0..");
}

#[test]
fn released_rows_of_a_mapped_file_read_back_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, write(&Metadata::new(), &[large()])).unwrap();
    let file = Gguf::open(path).unwrap();
    assert_holds(&file, &[large()]);
    file.release_rows(&file.tensors()[0], 1..4000);
    assert_holds(&file, &[large()]);
}
