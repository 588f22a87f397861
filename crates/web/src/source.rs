//! A model's files, which JavaScript reads a range at a time.

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use js_sys::{Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use weftline::Error;
use weftline::gguf::{BoxFuture, Gguf, Source};

#[wasm_bindgen]
extern "C" {
    /// A file that JavaScript reads: the interface `Bytes` of `ts/files/bytes.ts`.
    #[wasm_bindgen(
        typescript_type = "{ size: number, read(start: number, end: number): Promise<Uint8Array> }"
    )]
    pub type Bytes;

    #[wasm_bindgen(method, getter, js_name = size)]
    fn length(this: &Bytes) -> f64;

    #[wasm_bindgen(method, js_name = read)]
    fn fetch(this: &Bytes, start: f64, end: f64) -> Promise;
}

impl Source for Bytes {
    fn size(&self) -> u64 {
        self.length() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Cow<'_, [u8]>>> {
        let bytes = JsFuture::from(self.fetch(range.start as f64, range.end as f64));
        // JavaScript keeps the original error, which says more than a message could.
        let failed = |_| io::Error::other("the file could not be read");
        Box::pin(
            async move { Ok(bytes.await.map_err(failed)?.unchecked_into::<Uint8Array>().to_vec().into()) },
        )
    }
}

/// Opens the files of a GGUF model. Only their headers are read.
pub async fn gguf(files: Vec<Bytes>) -> Result<Gguf, Error> {
    Ok(Gguf::from_sources(files.into_iter().map(|file| Box::new(file) as _).collect()).await?)
}
