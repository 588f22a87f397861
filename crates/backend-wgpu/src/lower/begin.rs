//! Emits the first dispatch of a forward pass, which makes the table of token rows that the other kernels read.

use weftline_shaders::kernels::Begin;
use weftline_shaders::shared::TokenRow;

use super::{Dispatch, Lowering};
use crate::resource::Resource;

impl Lowering<'_> {
    pub(super) fn begin(&mut self) {
        let rows = self.bucket.padded_rows();
        self.sizes.insert(Resource::Rows, u64::from(rows) * size_of::<TokenRow>() as u64);
        let dispatch = Dispatch::new(Begin {}, [rows / Begin::THREADS, 1, 1])
            .reads("host_rows", Resource::HostRows)
            .reads("samplers", Resource::Samplers)
            .writes("rows", Resource::Rows)
            .writes("slots", Resource::Slots);
        self.dispatches.push(dispatch);
    }
}
