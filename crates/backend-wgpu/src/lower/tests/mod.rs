//! Lowers programs for simulated devices. Every shader must fit the device's limits, and translate to the shading
//! language of the device's API.

mod attention;
#[cfg(replay)]
mod export;
mod families;
mod fusion;
mod model;
mod precompile;
mod snapshots;

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;

use naga::Module;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities as Allowed, ModuleInfo, ValidationFlags, Validator};
use weftline_kernels::{Format, Op, Pool};
use weftline_shaders::Shader;

use self::model::Model;
use crate::capabilities::{Capabilities, Cooperative};
use crate::lower::{Lowered, lower_copies};
use crate::resource::Resource;

/// WebGPU's default limits, with no optional feature.
const MINIMAL: Capabilities = Capabilities {
    compute_units: 132,
    workgroup_memory: 16 << 10,
    threads: 256,
    binding: 128 << 20,
    bindings: 8,
    shard: 128 << 20,
    packed_dot: false,
    may_emulate_packed_dot: false,
    halves: false,
    subgroup: None,
    cooperative: None,
};

const BROWSER: Capabilities = Capabilities { packed_dot: true, halves: true, subgroup: Some(32), ..MINIMAL };

const SMALLEST: Capabilities = Capabilities { compute_units: 2, threads: 128, ..BROWSER };

/// A device with cooperative matrices of `side` by `side`, and `kibibytes` of workgroup memory.
const fn desktop(kibibytes: u32, packed_dot: bool, side: u32, subgroup: u32, wide: bool) -> Capabilities {
    let cooperative = Some(Cooperative { side, subgroup, wide });
    let workgroup_memory = kibibytes << 10;
    let subgroup = Some(subgroup);
    Capabilities {
        workgroup_memory,
        threads: 1024,
        bindings: 31,
        packed_dot,
        subgroup,
        cooperative,
        ..BROWSER
    }
}

const NVIDIA: Capabilities = desktop(48, true, 16, 32, true);
const AMD: Capabilities = Capabilities { compute_units: 60, ..desktop(64, true, 16, 64, false) };
const APPLE: Capabilities = Capabilities { compute_units: 8, ..desktop(32, false, 8, 32, false) };

/// Lowers steps that use every weight format, and every other op at small and large sizes.
fn cases(device: &Capabilities) -> Vec<Arc<Lowered>> {
    let mut lowered = attention::every_variant(device);
    for &format in Format::ALL {
        let mut model = Model::new(format);
        let x = model.embed(1024);
        lowered.extend([[1, 1, 256], [64, 64, 256]].map(model.finish(x, device)));
    }
    let mut model = Model::new(Format::Q4_K);
    let mut x = model.embed(4096);
    x = model.norm(x, 4096);
    x = model.conv(x);
    x = model.gated_delta_net(x, 128);
    x = model.gated_delta_net(x, 512);
    x = model.mamba2(x, 128);
    x = model.mamba2(x, 512);
    x = model.per_layer_input(x, x);
    x = model.moe(x, 8);
    x = model.feed_forward(x, 14_336);
    lowered.extend([[1, 1, 256], [1, 1, 16_384], [8, 1, 256], [512, 1, 8192]].map(model.finish(x, device)));
    let mut model = Model::new(Format::Q6_K);
    let x = model.embed(4096);
    let x = model.moe(x, 64);
    lowered.extend([256, 512, 1024].map(|tokens| [tokens, 1, 1024]).map(model.finish(x, device)));
    for format in [Format::Q8_0, Format::BF16] {
        let mut model = Model::new(format);
        let mut x = model.embed(2048);
        x = model.add_projection(x, x);
        x = model.per_layer_input(x, x);
        x = model.feed_forward(x, 6144);
        lowered.extend([[8, 1, 256], [32, 32, 256]].map(model.finish(x, device)));
    }
    let mut model = Model::new(Format::F16);
    let x = model.embed(1024);
    let x = model.encoder(x, 64);
    lowered.extend([[64, 64, 256]].map(model.finish(x, device)));

    for (format, adapters) in [(Format::Q4_K, 1), (Format::BF16, 3)] {
        let mut model = Model::new(format);
        model.lora_adapters = adapters;
        let x = model.embed(2048);
        let x = model.feed_forward(x, 8192);
        lowered.extend([[1, 1, 256], [8, 1, 256], [128, 1, 256]].map(model.finish(x, device)));
    }
    lowered.extend(families::every_variant(device));
    lowered.push(Arc::new(lower_copies(device, Pool::StateSlots, 1, &[(Resource::Weights(0), 1 << 21)])));
    lowered
}

fn shaders(device: &Capabilities) -> HashSet<Shader> {
    let lowered = cases(device);
    lowered.iter().flat_map(|lowered| &lowered.dispatches).map(|dispatch| dispatch.shader.clone()).collect()
}

/// A shading language that naga translates WGSL to.
#[derive(Clone, Copy, Debug)]
enum Language {
    SpirV,
    Msl,
    Hlsl,
}

const EVERY_LANGUAGE: &[Language] = &[Language::SpirV, Language::Msl, Language::Hlsl];

/// Parses and validates `shader` with only the features of `device`.
fn validate(shader: &Shader, device: &Capabilities) -> (Module, ModuleInfo) {
    let source = shader.render().unwrap();
    let module = naga::front::wgsl::parse_str(&source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    let mut allowed = Allowed::default();
    allowed.set(Allowed::SHADER_FLOAT16, device.halves);
    allowed.set(Allowed::SUBGROUP, device.subgroup.is_some());
    allowed.set(Allowed::COOPERATIVE_MATRIX, device.cooperative.is_some());
    let info = Validator::new(ValidationFlags::all(), allowed)
        .validate(&module)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    (module, info)
}

/// The bytes of each workgroup variable that the entry point uses.
fn workgroup_variable_sizes(module: &Module, info: &ModuleInfo) -> Vec<u32> {
    let mut sizes = Vec::new();
    for (handle, variable) in module.global_variables.iter() {
        let is_used = !info.get_entry_point(0)[handle].is_empty();
        if is_used && variable.space == naga::AddressSpace::WorkGroup {
            sizes.push(module.types[variable.ty].inner.size(module.to_ctx()));
        }
    }
    sizes
}

fn translate(module: &Module, info: &ModuleInfo, language: Language) -> Result<(), Box<dyn Error>> {
    match language {
        Language::SpirV => {
            spv::write_vec(module, info, &spv::Options { lang_version: (1, 6), ..Default::default() }, None)?;
        }
        Language::Msl => {
            let options = msl::Options { lang_version: (3, 0), ..Default::default() };
            msl::write_string(module, info, &options, &Default::default())?;
        }
        Language::Hlsl => {
            let options = hlsl::Options::default();
            let pipeline = hlsl::PipelineOptions::default();
            hlsl::Writer::new(String::new(), &options, &pipeline).write(module, info, None)?;
        }
    }
    Ok(())
}

/// Asserts that every shader for `device` is within the device's limits, and translates to each of `languages`.
fn check(device: &Capabilities, languages: &[Language]) {
    for shader in shaders(device) {
        let (module, info) = validate(&shader, device);
        let sizes = workgroup_variable_sizes(&module, &info);
        let aligned = sizes.iter().all(|size| size.is_multiple_of(16));
        assert!(
            aligned || !shader.file().ends_with("_coop"),
            "{sizes:?} can misalign the fragments of {shader:?}"
        );
        let bytes: u32 = sizes.iter().map(|size| size.next_multiple_of(16)).sum();
        assert!(bytes <= device.workgroup_memory, "{bytes} bytes of workgroup memory in {shader:?}");
        assert!(module.entry_points[0].workgroup_size[0] <= device.threads, "too many threads in {shader:?}");
        // Only these two fusions ask the device whether it has more than WebGPU's eight bindings.
        let source = shader.render().unwrap();
        let asks_device = source.contains("lora_mailboxes") || source.contains("bias_table");
        assert!(
            shader.accesses().len() <= if asks_device { device.bindings as usize } else { 8 },
            "too many bindings in {shader:?}"
        );

        for &language in languages {
            if let Err(error) = translate(&module, &info, language) {
                panic!("{language:?} of {shader:?}: {error}");
            }
        }
    }
}

#[test]
fn default_limits() {
    check(&MINIMAL, EVERY_LANGUAGE);
}

#[test]
fn the_limits_that_vulkan_guarantees() {
    check(&SMALLEST, &[Language::SpirV]);
}

#[test]
fn a_phone_or_a_browser_with_packed_dots() {
    check(&Capabilities { packed_dot: true, ..MINIMAL }, EVERY_LANGUAGE);
}

#[test]
fn a_browser_uses_the_subgroups_and_f16_that_it_has() {
    check(&BROWSER, EVERY_LANGUAGE);
    let rule = |format, tokens| {
        let mut model = Model::new(format);
        let x = model.embed(1024);
        let lowered = model.finish(x, &BROWSER)([tokens, tokens, 256]);
        let mut rules = lowered.dispatches.iter().filter_map(|dispatch| dispatch.label.split(' ').next());
        rules.find(|rule| rule.starts_with("mat")).map(String::from).unwrap()
    };
    let chosen = [rule(Format::Q8_0, 1), rule(Format::F16, 1), rule(Format::F16, 64)];
    assert_eq!(chosen, ["matvec_int8_subgroup", "matvec_subgroup", "matmul_f16"]);
}

#[test]
fn experts_take_tiles_once_they_have_enough_tokens() {
    let rules = |device| {
        let mut model = Model::new(Format::Q8_0);
        let x = model.embed(1024);
        let x = model.moe(x, 64);
        [128, 256, 512].map(|tokens| [tokens, 1, 512]).map(model.finish(x, device)).map(|lowered| {
            let matmul = lowered.dispatches.iter().find(|dispatch| dispatch.label.contains("of 2 experts"));
            matmul.unwrap().label.split(' ').next().unwrap().to_owned()
        })
    };
    assert_eq!(rules(&NVIDIA), ["matvec_int8_subgroup", "matmul_coop", "matmul_coop"]);
    assert_eq!(rules(&BROWSER), ["matvec_int8_subgroup", "matvec_int8_subgroup", "matmul_int8"]);
}

#[test]
fn a_decoded_moe_layer_fuses_its_routing_and_its_sum() {
    let mut model = Model::new(Format::Q8_0);
    let x = model.embed(1024);
    let x = model.moe(x, 64);
    let lowered = model.finish(x, &NVIDIA)([1, 1, 256]);
    let count = |word| lowered.dispatches.iter().filter(|dispatch| dispatch.label.contains(word)).count();
    assert_eq!(["route", " route+", "sum", " +sum"].map(count), [1; 4]);
}

#[test]
fn a_decoded_mamba2_layer_fuses_its_convolution_and_its_norm() {
    let mut model = Model::new(Format::Q8_0);
    let x = model.embed(1024);
    let x = model.mamba2(x, 128);
    let lowered = model.finish(x, &NVIDIA)([1, 1, 256]);
    let count = |word| lowered.dispatches.iter().filter(|dispatch| dispatch.label.contains(word)).count();
    assert_eq!(["mamba2_step 8x64x128 conv+", "conv_history", " norm+scale+"].map(count), [1; 3]);
}

#[test]
fn a_gemm_splits_its_columns_only_if_its_tiles_leave_the_gpu_idle() {
    let splits = |compute_units| {
        let mut model = Model::new(Format::Q4_K);
        let x = model.embed(8192);
        let x = model.project(x, 1024);
        let lowered = model.finish(x, &Capabilities { compute_units, ..NVIDIA })([128, 1, 256]);
        lowered.dispatches.iter().find(|dispatch| dispatch.label.starts_with("matmul_coop")).unwrap().grid[2]
    };
    assert_eq!([4, 132].map(splits), [1, 8]);
}

#[test]
fn a_small_matmul_of_32_tokens_is_a_gemv_unless_the_gpu_is_small_too() {
    let is_gemm = |(outputs, compute_units)| {
        let mut model = Model::new(Format::Q8_0);
        let x = model.embed(2048);
        let x = model.project(x, outputs);
        let lowered = model.finish(x, &Capabilities { compute_units, ..NVIDIA })([32, 32, 256]);
        let label = format!("matmul_coop 2048x{outputs} ");
        lowered.dispatches.iter().any(|dispatch| dispatch.label.starts_with(&label))
    };
    assert_eq!([(2560, 132), (12_288, 132), (2560, 20)].map(is_gemm), [false, true, true]);
}

#[test]
fn experts_with_tiles_of_other_heights_do_not_share_a_table() {
    let tables = |widths: [u32; 2]| {
        let mut model = Model::new(Format::Q8_0);
        let x = model.embed(1024);
        let logits = model.project(x, 8);
        let route = model.push(Op::Route { logits, count: 2 });
        let [a, b] = widths.map(|width| {
            let weight = model.matrix(1024, 8 * width);
            model.push(Op::ExpertMatMul { x, weight, route })
        });
        let a = model.add_projection(a, b);
        let lowered = model.finish(a, &NVIDIA)([512, 1, 512]);
        lowered.dispatches.iter().filter(|dispatch| dispatch.label == "expert_tiles").count()
    };
    assert_eq!([[256, 256], [256, 2048]].map(tables), [1, 2]);
}

#[test]
fn apple() {
    check(&APPLE, &[Language::Msl]);
}

#[test]
fn amd() {
    check(&AMD, &[Language::SpirV]);
}

#[test]
fn nvidia() {
    check(&NVIDIA, &[Language::SpirV]);
}

#[test]
fn the_smallest_and_largest_subgroups() {
    check(&desktop(32, true, 8, 4, false), &[Language::SpirV]);
    check(&desktop(32, true, 16, 128, false), &[Language::SpirV]);
}
