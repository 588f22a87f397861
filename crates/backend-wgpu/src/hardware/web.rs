//! Reads a browser's subgroup matrices from its `GPUDevice`, because wgpu does not know that feature.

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

fn field(object: &JsValue, name: &str) -> JsValue {
    Reflect::get(object, &name.into()).unwrap_or_default()
}
