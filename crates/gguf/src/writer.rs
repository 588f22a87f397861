//! Writes GGUF files.

use std::collections::{HashSet, VecDeque};
use std::io::{self, Read, Write};

use crate::header::{MAGIC, alignment};
use crate::{Error, Format, Metadata, Result, TensorInfo, Value};

/// Writes a version 3 file as a stream: first the header, then the tensors' bytes in order.
pub struct Writer<W> {
    out: W,
    alignment: u64,
    /// The number of bytes in the file so far, including the header and padding.
    position: u64,
    /// The number of bytes that each unfinished tensor still lacks, in file order.
    remaining: VecDeque<u64>,
    /// The total size of the tensors, without padding.
    expected: u64,
    /// The number of tensor bytes that the caller has supplied.
    written: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the header. Each tensor is a name, a format and a shape with the fastest axis first.
    /// The alignment is that of `general.alignment`, or 32.
    pub fn new<N: Into<String>>(
        mut out: W,
        metadata: &Metadata,
        tensors: impl IntoIterator<Item = (N, Format, Vec<u64>)>,
    ) -> Result<Self> {
        let alignment = alignment(metadata)?;
        let mut table = Vec::new();
        let mut remaining = VecDeque::new();
        let mut names = HashSet::new();
        let mut offset = 0;
        for (name, format, dims) in tensors {
            let tensor = TensorInfo::new(name.into(), dims, format.id(), offset)?;
            if !names.insert(tensor.name.clone()) {
                return Err(tensor.error("appears twice".into()));
            }
            put_string(&mut table, &tensor.name);
            table.extend((tensor.dims.len() as u32).to_le_bytes());
            table.extend(tensor.dims.iter().flat_map(|dim| dim.to_le_bytes()));
            table.extend(tensor.type_id.to_le_bytes());
            table.extend(tensor.offset.to_le_bytes());
            remaining.push_back(tensor.bytes()?);
            let padded = tensor.bytes()?.checked_next_multiple_of(alignment);
            let end = padded.and_then(|bytes| bytes.checked_add(offset));
            offset = end.ok_or_else(|| tensor.error("ends beyond the largest file".into()))?;
        }

        let mut header = MAGIC.to_vec();
        header.extend(3_u32.to_le_bytes());
        header.extend((remaining.len() as u64).to_le_bytes());
        header.extend((metadata.iter().len() as u64).to_le_bytes());
        for (key, value) in metadata.iter() {
            put_string(&mut header, key);
            header.extend(value.type_id().to_le_bytes());
            put_value(&mut header, value);
        }
        header.extend(table);
        out.write_all(&header)?;

        let expected = remaining.iter().sum();
        let mut writer =
            Self { out, alignment, position: header.len() as u64, remaining, expected, written: 0 };
        writer.pad()?;
        Ok(writer)
    }

    /// Appends tensor data. The caller may divide the data among calls at any byte, and must leave out the
    /// padding between tensors.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        while !bytes.is_empty() {
            let too_much = Error::DataLength { expected: self.expected, written: self.written };
            let remaining = self.remaining.pop_front().ok_or(too_much)?;
            let (now, later) = bytes.split_at(remaining.min(bytes.len() as u64) as usize);
            self.out.write_all(now)?;
            self.position += now.len() as u64;
            match remaining - now.len() as u64 {
                0 => self.pad()?,
                left => self.remaining.push_front(left),
            }
            bytes = later;
        }
        Ok(())
    }

    /// Checks that every tensor is complete, flushes the output, and returns it.
    pub fn finish(mut self) -> Result<W> {
        if self.written != self.expected {
            return Err(Error::DataLength { expected: self.expected, written: self.written });
        }
        self.out.flush()?;
        Ok(self.out)
    }

    fn pad(&mut self) -> Result<()> {
        let padding = self.position.next_multiple_of(self.alignment) - self.position;
        self.position += io::copy(&mut io::repeat(0).take(padding), &mut self.out)?;
        Ok(())
    }
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U8(n) => out.push(*n),
        Value::I8(n) => out.extend(n.to_le_bytes()),
        Value::U16(n) => out.extend(n.to_le_bytes()),
        Value::I16(n) => out.extend(n.to_le_bytes()),
        Value::U32(n) => out.extend(n.to_le_bytes()),
        Value::I32(n) => out.extend(n.to_le_bytes()),
        Value::U64(n) => out.extend(n.to_le_bytes()),
        Value::I64(n) => out.extend(n.to_le_bytes()),
        Value::F32(x) => out.extend(x.to_le_bytes()),
        Value::F64(x) => out.extend(x.to_le_bytes()),
        Value::Bool(flag) => out.push((*flag).into()),
        Value::String(text) => put_string(out, text),
        Value::Array(array) => {
            out.extend(array.item_type_id().to_le_bytes());
            out.extend((array.iter().len() as u64).to_le_bytes());
            for item in array.iter() {
                put_value(out, &item);
            }
        }
    }
}
