use std::sync::Arc;

use weftline_kernels::{self as kernels, Capacity, Precision, Program, Runner};

use super::*;
use crate::Model;

/// A GPU that can allocate nothing, whatever memory it claims to have.
struct Full(kernels::Device);

impl Backend for Full {
    fn device(&self) -> &kernels::Device {
        &self.0
    }

    fn compile(&self, _: Arc<Program>, _: Capacity, _: Precision) -> kernels::Result<Box<dyn Runner>> {
        Err(kernels::Error::OutOfMemory("the weights".into()))
    }
}

fn open_on_full_gpu(memory: Option<u64>, automatic: bool) -> Result<Model> {
    let mut device = kernels::Device::new("a small GPU");
    device.memory = memory;
    let site = Site::new(Some(BackendKind::Gpu), Kind::Other(Box::new(Full(device))));
    let mut builder = Model::builder();
    builder.device.given = Some(if automatic { site.because("it is there".into()) } else { site });
    builder.open(concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/tests/data/tiny-models/llama/model.gguf"))
}

#[test]
fn only_a_gpu_that_was_not_asked_for_gives_way_to_the_cpu() {
    for (memory, cause) in
        [(Some(1000), "a small GPU has 0 MB free"), (None, "out of memory for the weights")]
    {
        let device = open_on_full_gpu(memory, true).unwrap().device().clone();
        assert_eq!(device.backend, Some(BackendKind::Cpu));
        assert!(device.to_string().ends_with(cause), "{device}");
        assert!(open_on_full_gpu(memory, false).unwrap_err().to_string().contains(cause));
    }
}
