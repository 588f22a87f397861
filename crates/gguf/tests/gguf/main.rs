//! The container and the block formats, against other implementations and against damage.

mod container;
mod damage;
mod formats;
mod limits;
mod shards;
mod sources;

use futures_lite::future::block_on;
use weftline_gguf::{Format, Gguf, Metadata, Writer};

/// A GGUF file that `fixture.py` wrote.
const FIXTURE: &[u8] = include_bytes!("fixture.gguf");

type Tensor = (&'static str, Format, Vec<u64>);

/// Test tensors whose sizes are not a multiple of any usual alignment.
fn tensors() -> Vec<Tensor> {
    vec![("a", Format::F16, vec![3]), ("b", Format::Q8_0, vec![64, 5]), ("c", Format::F32, vec![1, 2, 3, 1])]
}

/// Bytes that differ from tensor to tensor and from row to row.
fn contents((name, format, dims): &Tensor) -> Vec<u8> {
    let length = format.bytes_for(dims.iter().product());
    (0..length).map(|at| ((at + u64::from(name.as_bytes()[0])) % 251) as u8).collect()
}

fn write(metadata: &Metadata, tensors: &[Tensor]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), metadata, tensors.to_vec()).unwrap();
    for tensor in tensors.iter() {
        writer.write(&contents(tensor)).unwrap();
    }
    writer.finish().unwrap()
}

fn read(file: &Gguf, name: &str) -> Vec<u8> {
    let tensor = file.tensor(name).unwrap();
    block_on(file.read_rows(tensor, 0..tensor.rows())).unwrap().into_owned()
}

#[track_caller]
fn assert_holds(file: &Gguf, tensors: &[Tensor]) {
    assert_eq!(file.tensors().len(), tensors.len());
    for (found, tensor @ (name, format, dims)) in file.tensors().iter().zip(tensors) {
        assert_eq!((found.name(), found.format().unwrap(), found.dims()), (*name, *format, &dims[..]));
        assert_eq!(read(file, name), contents(tensor));
    }
}

#[track_caller]
fn assert_refused<T>(result: weftline_gguf::Result<T>, part: &str) {
    let message = result.err().unwrap_or_else(|| panic!("nothing failed with `{part}`")).to_string();
    assert!(message.contains(part), "`{part}` is not in: {message}");
}
