//! Lowers programs for devices that are not here. Every shader must fit the device, and translate for its API.

mod attention;
pub mod dump;
mod model;
mod snapshots;

use std::collections::HashSet;
use std::sync::Arc;

#[cfg(test)]
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities as Allowed, ValidationFlags, Validator};
use weftline_kernels::{Format, Op};
use weftline_shaders::Shader;

use self::model::Model;
use crate::capabilities::{Capabilities, Cooperative};
use crate::lower::Lowered;

const MINIMAL: Capabilities = Capabilities {
    workgroup_memory: 16 << 10,
    threads: 256,
    binding: 128 << 20,
    shard: 128 << 20,
    packed_dot: false,
    halves: false,
    subgroup: None,
    cooperative: None,
};

const BROWSER: Capabilities = Capabilities { packed_dot: true, halves: true, subgroup: Some(32), ..MINIMAL };

const fn desktop(kibibytes: u32, packed_dot: bool, side: u32, subgroup: u32, wide: bool) -> Capabilities {
    let cooperative = Some(Cooperative { side, subgroup, wide });
    let workgroup_memory = kibibytes << 10;
    let subgroup = Some(subgroup);
    Capabilities { workgroup_memory, threads: 1024, packed_dot, subgroup, cooperative, ..BROWSER }
}

const NVIDIA: Capabilities = desktop(48, true, 16, 32, true);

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
    x = model.recur(x, 128);
    x = model.recur(x, 512);
    x = model.consult_experts(x, 8);
    x = model.feed_forward(x, 14_336);
    lowered.extend([[1, 1, 256], [1, 1, 16_384], [8, 1, 256], [512, 1, 8192]].map(model.finish(x, device)));
    let mut model = Model::new(Format::Q6_K);
    let x = model.embed(4096);
    let x = model.consult_experts(x, 64);
    lowered.extend([256, 512, 1024].map(|rows| [rows, 1, 1024]).map(model.finish(x, device)));
    for format in [Format::Q8_0, Format::BF16] {
        let mut model = Model::new(format);
        let mut x = model.embed(2048);
        x = model.add_projection(x, x);
        x = model.feed_forward(x, 6144);
        lowered.extend([[8, 1, 256], [32, 32, 256]].map(model.finish(x, device)));
    }
    lowered
}

fn shaders(device: &Capabilities) -> HashSet<Shader> {
    let lowered = cases(device);
    lowered.iter().flat_map(|lowered| &lowered.dispatches).map(|dispatch| dispatch.shader.clone()).collect()
}

#[cfg(test)]
fn check(device: &Capabilities, apis: &[&str]) {
    for shader in shaders(device) {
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

        let used =
            module.global_variables.iter().filter(|(handle, _)| !info.get_entry_point(0)[*handle].is_empty());
        let shared = used.filter(|(_, variable)| variable.space == naga::AddressSpace::WorkGroup);
        let sizes: Vec<_> =
            shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx())).collect();
        let aligned = sizes.iter().all(|size| size.is_multiple_of(16));
        assert!(
            aligned || !shader.file().ends_with("_coop"),
            "{sizes:?} can misalign the fragments of {shader:?}"
        );
        let bytes: u32 = sizes.iter().map(|size| size.next_multiple_of(16)).sum();
        assert!(bytes <= device.workgroup_memory, "{bytes} bytes of workgroup memory in {shader:?}");
        assert!(module.entry_points[0].workgroup_size[0] <= device.threads, "too many threads in {shader:?}");
        assert!(shader.accesses().len() <= 8, "too many bindings in {shader:?}");

        for &api in apis {
            let failure = match api {
                "SPIR-V" => spv::write_vec(
                    &module,
                    &info,
                    &spv::Options { lang_version: (1, 6), ..Default::default() },
                    None,
                )
                .err()
                .map(|error| error.to_string()),
                "MSL" => {
                    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
                    msl::write_string(&module, &info, &options, &Default::default())
                        .err()
                        .map(|error| error.to_string())
                }
                _ => {
                    let options = hlsl::Options::default();
                    let pipeline = hlsl::PipelineOptions::default();
                    hlsl::Writer::new(String::new(), &options, &pipeline)
                        .write(&module, &info, None)
                        .err()
                        .map(|error| error.to_string())
                }
            };
            assert_eq!(failure, None, "{api} of {shader:?}");
        }
    }
}

#[test]
fn default_limits() {
    check(&MINIMAL, &["SPIR-V", "MSL", "HLSL"]);
}

#[test]
fn a_phone_or_a_browser_with_packed_dots() {
    check(&Capabilities { packed_dot: true, ..MINIMAL }, &["SPIR-V", "MSL", "HLSL"]);
}

#[test]
fn a_browser_uses_the_subgroups_and_f16_that_it_has() {
    check(&BROWSER, &["SPIR-V", "MSL", "HLSL"]);
    let rule = |format, rows| {
        let mut model = Model::new(format);
        let x = model.embed(1024);
        let lowered = model.finish(x, &BROWSER)([rows, rows, 256]);
        let mut rules = lowered.dispatches.iter().filter_map(|dispatch| dispatch.label.split(' ').next());
        rules.find(|rule| rule.starts_with("mat")).map(String::from).unwrap()
    };
    let chosen = [rule(Format::Q8_0, 1), rule(Format::F16, 1), rule(Format::F16, 64)];
    assert_eq!(chosen, ["matvec_int8_subgroup", "matvec_subgroup", "matmul_f16"]);
}

#[test]
fn experts_take_tiles_once_they_have_enough_rows() {
    let rules = |device| {
        let mut model = Model::new(Format::Q8_0);
        let x = model.embed(1024);
        let x = model.consult_experts(x, 64);
        [128, 256, 512].map(|rows| [rows, 1, 512]).map(model.finish(x, device)).map(|lowered| {
            let product = lowered.dispatches.iter().find(|dispatch| dispatch.label.contains("of 2 experts"));
            product.unwrap().label.split(' ').next().unwrap().to_owned()
        })
    };
    assert_eq!(rules(&NVIDIA), ["matvec_int8_subgroup", "matmul_coop", "matmul_coop"]);
    assert_eq!(rules(&BROWSER), ["matvec_int8_subgroup", "matvec_int8_subgroup", "matmul_int8"]);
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
    check(&desktop(32, false, 8, 64, false), &["MSL"]);
}

#[test]
fn amd() {
    check(&desktop(64, true, 16, 64, false), &["SPIR-V"]);
}

#[test]
fn nvidia() {
    check(&NVIDIA, &["SPIR-V"]);
}

#[test]
fn the_smallest_and_largest_subgroups() {
    check(&desktop(32, true, 8, 4, false), &["SPIR-V"]);
    check(&desktop(32, true, 16, 128, false), &["SPIR-V"]);
}
