//! Bad files give errors that say what they are: never a panic, and never a large allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use futures_lite::future::block_on;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weftline_gguf::{Error, Format, Gguf, Metadata};

use crate::{FIXTURE, assert_refused, write};

/// The fixture's header ends before this.
const HEADER: usize = 1024;

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

#[allow(unsafe_code, reason = "an allocator is the only way to see allocations")]
// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System.alloc` above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Opens `bytes`. If that works, every tensor of a known format must be readable.
fn survive(bytes: Vec<u8>) {
    LARGEST.set(0);
    if let Ok(file) = Gguf::from_bytes(bytes) {
        for tensor in file.tensors() {
            let Ok(format) = tensor.format() else { continue };
            let stored = block_on(file.read_rows(tensor, 0..tensor.rows())).unwrap();
            assert_eq!(format.decode(&stored).unwrap().len() as u64, tensor.rows() * tensor.columns());
        }
    }
    assert!(LARGEST.get() < 32 * FIXTURE.len(), "it allocated {} bytes at once", LARGEST.get());
}

#[test]
fn every_truncation_is_noticed() {
    for length in 0..FIXTURE.len() {
        let error = Gguf::from_bytes(FIXTURE[..length].to_vec()).unwrap_err();
        assert!(error.to_string().contains("download it again"), "{length}: {error}");
    }
}

#[test]
fn any_field_may_hold_an_extreme_number() {
    for at in 0..HEADER {
        for (number, size) in [0, 9, 65_536, (1 << 23) - 100, 1 << 27, 1 << 31, 1 << 61, u64::MAX]
            .into_iter()
            .flat_map(|number| [(number, 4), (number, 8)])
        {
            let mut bytes = FIXTURE.to_vec();
            bytes[at..][..size].copy_from_slice(&number.to_le_bytes()[..size]);
            survive(bytes);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes_may_change(changes in vec((0..HEADER, any::<u8>()), 1..5)) {
        let mut bytes = FIXTURE.to_vec();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        survive(bytes);
    }
}

#[test]
fn arrays_cannot_nest_without_end() {
    let counts = [0_u64, 1, 1].map(u64::to_le_bytes).concat();
    let level = [&9_u32.to_le_bytes()[..], &1_u64.to_le_bytes()].concat();
    let bytes = [b"GGUF\x03\0\0\0", &counts[..], b"k\x09\0\0\0", &level.repeat(100_000)].concat();
    assert_refused(Gguf::from_bytes(bytes), "levels of nested arrays");
}

#[test]
fn other_things_saved_as_gguf_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    assert_refused(Gguf::open(&path), "model.gguf");
    assert_refused(Gguf::open(folder.path()), "directory");
    let files: [(&[u8], &str); 8] = [
        (b"", "it is empty"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "git lfs pull"),
        (b"{\"error\": \"Not found\"}", "JSON"),
        (b"\x10\0\0\0\0\0\0\0{\"a\":{}}", "safetensors"),
        (b"PK\x03\x04", "zip archive"),
        (b"tjgg\x01\0\0\0", "GGML"),
        (&FIXTURE[..FIXTURE.len() / 2], "cut short"),
    ];
    for (bytes, what) in files {
        std::fs::write(&path, bytes).unwrap();
        assert_refused(Gguf::open(&path), what);
    }
}

#[test]
fn a_file_with_an_unsupported_type_opens_and_names_it() {
    for (id, name) in [(16, "IQ2_XXS"), (200, "number 200")] {
        let mut bytes = write(&Metadata::new(), &[("t", Format::F32, vec![256])]);
        // After the fixed header, the name, the rank and one dimension.
        bytes[24 + 9 + 4 + 8] = id;
        let file = Gguf::from_bytes(bytes).unwrap();
        let tensor = &file.tensors()[0];
        assert_refused(tensor.format(), &format!("tensor `t` has the unsupported type {name}"));
        assert!(matches!(block_on(file.read_rows(tensor, 0..1)), Err(Error::TensorType { .. })));
    }
}
