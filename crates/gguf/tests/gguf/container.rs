use std::io::Cursor;

use futures_lite::future::block_on;
use weftline_gguf::{Array, Format, Gguf, Metadata, Value, Writer};

use crate::{FIXTURE, assert_holds, assert_refused, contents, tensors, write};

/// The metadata that `fixture.py` writes.
fn fixture_metadata() -> Metadata {
    let nested = vec![Array::I32(vec![1, 2]), Array::I32(vec![3])];
    let entries: [(&str, Value); 16] = [
        ("general.architecture", "fixture".into()),
        ("general.alignment", 64_u32.into()),
        ("uint8", 200_u8.into()),
        ("int8", (-100_i8).into()),
        ("uint16", 60_000_u16.into()),
        ("int16", (-30_000_i16).into()),
        ("uint32", 4_000_000_000_u32.into()),
        ("int32", (-2_000_000_000_i32).into()),
        ("uint64", ((1_u64 << 63) + 1).into()),
        ("int64", (-1_i64 << 62).into()),
        ("float32", 1.5_f32.into()),
        ("float64", 0.1_f64.into()),
        ("bool", true.into()),
        ("string", "é🦉".into()),
        ("strings", ["a", "", "bc"].map(String::from).to_vec().into()),
        ("nested", nested.into()),
    ];
    let mut metadata = Metadata::new();
    metadata.extend(entries.map(|(key, value)| (key.to_string(), value)));
    metadata
}

#[test]
fn every_value_type_reads_as_python_wrote_it() {
    assert_eq!(*Gguf::from_bytes(FIXTURE.to_vec()).unwrap().metadata(), fixture_metadata());
}

#[test]
fn every_value_type_and_alignment_survives_a_round_trip() {
    let mut metadata = fixture_metadata();
    let arrays: [Value; 12] = [
        vec![1_u8, 255].into(),
        vec![-1_i8].into(),
        vec![2_u16, 3].into(),
        vec![-2_i16].into(),
        vec![u32::MAX].into(),
        vec![i32::MIN].into(),
        vec![u64::MAX].into(),
        vec![i64::MIN].into(),
        vec![0.25_f32].into(),
        vec![1e300].into(),
        vec![true, false].into(),
        Vec::<String>::new().into(),
    ];
    metadata.extend(arrays.into_iter().enumerate().map(|(index, array)| (format!("array.{index}"), array)));
    for alignment in [1_u32, 8, 24, 32, 4096] {
        metadata.insert("general.alignment", alignment);
        let bytes = write(&metadata, &tensors());
        assert!(bytes.len().is_multiple_of(alignment as usize));
        let file = Gguf::from_bytes(bytes).unwrap();
        assert_eq!(*file.metadata(), metadata);
        assert_holds(&file, &tensors());
    }
}

#[test]
fn candle_reads_what_the_writer_wrote() {
    let mut bytes = Cursor::new(write(&fixture_metadata(), &tensors()));
    let content = candle_core::quantized::gguf_file::Content::read(&mut bytes).unwrap();
    assert_eq!(content.metadata["string"].to_string().unwrap(), "é🦉");
    assert_eq!(content.metadata["int16"].to_i16().unwrap(), -30_000);
    for tensor in tensors() {
        let theirs = content.tensor(&mut bytes, tensor.0, &candle_core::Device::Cpu).unwrap();
        assert_eq!(*theirs.data().unwrap(), contents(&tensor));
    }
}

#[test]
fn only_versions_2_and_3_are_read() {
    let with_version = |version: [u8; 4]| {
        let mut bytes = write(&Metadata::new(), &tensors());
        bytes[4..8].copy_from_slice(&version);
        Gguf::from_bytes(bytes)
    };
    assert_holds(&with_version([2, 0, 0, 0]).unwrap(), &tensors());
    assert_holds(&with_version([3, 0, 0, 0]).unwrap(), &tensors());
    assert_refused(with_version([1, 0, 0, 0]), "version 1 is not supported");
    assert_refused(with_version([4, 0, 0, 0]), "version 4 is not supported");
    assert_refused(with_version([0, 0, 0, 3]), "big-endian");
}

#[test]
fn values_are_read_as_any_type_that_they_fit() {
    let metadata = fixture_metadata();
    assert_eq!(metadata.require::<u32>("uint8").unwrap(), 200);
    assert_eq!(metadata.require::<f32>("int8").unwrap(), -100.0);
    assert_eq!(metadata.get::<u32>("absent").unwrap(), None);
    assert_refused(metadata.require::<u32>("absent"), "lacks the key `absent`");
    assert_refused(
        metadata.get::<u32>("int8"),
        "`int8` should be an integer from 0 to 2^32 - 1, but is -100",
    );
    assert_refused(metadata.get::<i32>("uint32"), "`uint32`");
    assert_refused(metadata.get::<bool>("uint8"), "true or false");
    assert_refused(metadata.get::<Vec<u32>>("strings"), "`strings`");
}

#[test]
fn the_writer_takes_data_cut_anywhere_and_empty_tensors() {
    let mut all = tensors();
    all.insert(1, ("empty", Format::F32, vec![4, 0]));
    let data: Vec<_> = all.iter().flat_map(contents).collect();
    for size in [1, 7, data.len()] {
        let mut writer = Writer::new(Vec::new(), &Metadata::new(), all.clone()).unwrap();
        for chunk in data.chunks(size) {
            writer.write(chunk).unwrap();
        }
        assert_holds(&Gguf::from_bytes(writer.finish().unwrap()).unwrap(), &all);
    }
}

#[test]
fn the_writer_refuses_what_could_not_be_read_back() {
    let start = |tensors: &[crate::Tensor]| Writer::new(Vec::new(), &Metadata::new(), tensors.to_vec());
    let one = ("a", Format::F32, vec![2]);
    assert_refused(start(&[one.clone(), one.clone()]), "`a` appears twice");
    assert_refused(start(&[("q", Format::Q4_K, vec![32, 8])]), "not whole Q4_K blocks");
    assert_refused(start(&[("a", Format::F32, vec![1; 5])]), "5 dimensions");
    assert_refused(start(&[("a", Format::F32, vec![1 << 40; 2])]), "impossible shape");
    assert_refused(start(std::slice::from_ref(&one)).unwrap().finish(), "8 bytes, but 0 were written");
    assert_refused(start(&[one]).unwrap().write(&[0; 9]), "8 bytes, but 9 were written");
}

#[test]
fn rows_are_read_only_within_a_tensor_of_this_file() {
    let file = Gguf::from_bytes(write(&Metadata::new(), &tensors())).unwrap();
    let tensor = file.tensor("b").unwrap();
    assert_eq!(*block_on(file.read_rows(tensor, 1..3)).unwrap(), contents(&tensors()[1])[68..204]);
    assert_refused(block_on(file.read_rows(tensor, 4..6)), "`b` has 5 rows");
    let other = Gguf::from_bytes(FIXTURE.to_vec()).unwrap();
    assert_refused(block_on(other.read_rows(tensor, 0..1)), "belongs to another file");
}
