//! Reads from a browser's `GPUDevice` what wgpu does not pass on: its vendor, and its subgroup matrices.

use js_sys::wasm_bindgen::JsValue;
use js_sys::{Array, Reflect, Set};

const FEATURE: &str = "chromium-experimental-subgroup-matrix";

/// Whether `device` multiplies matrices of `side` by `side` in f16, with sums in f32.
pub fn has_subgroup_matrices(device: &wgpu::Device, side: u32) -> bool {
    let Some(device) = device.as_webgpu() else { return false };
    if !Set::new(&field(device, "features")).has(&FEATURE.into()) {
        return false;
    }
    let configs = field(&field(device, "adapterInfo"), "subgroupMatrixConfigs");
    if configs.is_undefined() {
        return false;
    }
    Array::from(&configs).iter().any(|config| {
        ["M", "N", "K"].iter().all(|size| field(&config, size) == side)
            && field(&config, "componentType") == "f16"
            && field(&config, "resultComponentType") == "f32"
    })
}

/// Whether the GPU is known to be a fast discrete one. A browser tells only the vendor and the architecture. Other
/// vendors make integrated GPUs too, and NVIDIA's older architectures include very small chips.
pub fn is_fast_and_discrete(device: &wgpu::Device) -> bool {
    let Some(device) = device.as_webgpu() else { return false };
    let info = field(device, "adapterInfo");
    let architecture = field(&info, "architecture");
    let is_old = ["fermi", "kepler", "maxwell", "pascal", "turing"].iter().any(|&name| architecture == name);
    field(&info, "vendor") == "nvidia" && !is_old
}

fn field(object: &JsValue, name: &str) -> JsValue {
    Reflect::get(object, &name.into()).unwrap_or_default()
}
