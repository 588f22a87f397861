//! Checks the SPIR-V that replay gives to a driver, and writes out every shader for the validators that
//! `cargo xtask test --only shaders` runs.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use super::{AMD, APPLE, BROWSER, MINIMAL, NVIDIA, SMALLEST, shaders};
use crate::record::to_spirv;

/// Some devices with f16 lack this capability, and only graphics shaders need it.
#[test]
fn replay_does_not_declare_storage_input_output_16() {
    const OP_CAPABILITY: u32 = 2 << 16 | 17;
    const FLOAT_16: u32 = 9;
    const STORAGE_INPUT_OUTPUT_16: u32 = 4436;
    let source = "enable f16;
        @group(0) @binding(0) var<storage, read_write> x: array<f16>;
        @compute @workgroup_size(1) fn main() { x[0] *= x[1]; }";
    let code = to_spirv(source).unwrap().code;
    let declares = |capability| code.windows(2).any(|words| words == [OP_CAPABILITY, capability]);
    assert!(declares(FLOAT_16) && !declares(STORAGE_INPUT_OUTPUT_16));
}

#[test]
#[ignore = "xtask runs this, and names the folder"]
fn every_shader_as_wgsl_and_spir_v() {
    let folder = PathBuf::from(std::env::var_os("WEFTLINE_SHADER_FOLDER").expect("no folder is named"));
    let devices = [MINIMAL, SMALLEST, BROWSER, NVIDIA, AMD, APPLE];
    let all: HashSet<_> = devices.iter().flat_map(shaders).collect();
    for (index, shader) in all.iter().enumerate() {
        let path = folder.join(format!("{}-{index}", shader.file().replace('/', "_")));
        let source = shader.render().unwrap();
        let code = to_spirv(&source).unwrap().code;
        fs::write(path.with_extension("wgsl"), weftline_shaders::to_subgroup_matrices(&source)).unwrap();
        fs::write(path.with_extension("spv"), bytemuck::cast_slice(&code)).unwrap();
    }
}
