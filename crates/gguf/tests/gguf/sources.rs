//! Files whose bytes are fetched on demand.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_lite::future::block_on;
use weftline_gguf::{BoxFuture, Format, Gguf, LocalFile, Metadata, Result, Source};

use crate::{Tensor, assert_holds, assert_refused, contents, tensors, write};

type Reads = Arc<Mutex<Vec<Range<u64>>>>;

/// A source that records its reads, and passes the result of each through `answer`.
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

/// A model file of 16 MiB.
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
fn a_local_file_that_changes_while_it_is_open_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let bytes = write(&Metadata::new(), &[large()]);
    let truncate = |file: &File| file.set_len(4096).unwrap();
    let overwrite = |mut file: &File| file.write_all(&[0; 4096]).unwrap();
    for change in [truncate, overwrite] {
        std::fs::write(&path, &bytes).unwrap();
        let writable = File::options().write(true).open(&path).unwrap();
        // A file system's clock may be too coarse to tell two writes apart.
        writable.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(1 << 30)).unwrap();
        let file = Gguf::open(&path).unwrap();
        assert_holds(&file, &[large()]);
        change(&writable);
        let message = block_on(file.read_rows(&file.tensors()[0], 0..4096)).unwrap_err().to_string();
        assert!(message.contains("model.gguf: it was changed"), "{message}");
    }
}

#[test]
fn a_local_file_reads_any_range() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bytes");
    let bytes: Vec<u8> = (0..9_000_001_u32).map(|index| (index % 251) as u8).collect();
    std::fs::write(&path, &bytes).unwrap();
    let file = LocalFile::open(path).unwrap();
    for range in [0..0, 5..6, 3..(2 << 20) + 4, 7..bytes.len()] {
        let found = block_on(file.read(range.start as u64..range.end as u64)).unwrap();
        assert!(*found == bytes[range.clone()], "{range:?}");
    }
    assert!(block_on(file.read(1..u64::MAX)).is_err());
}
