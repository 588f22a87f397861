//! Lowers programs for devices that are not here. Every shader must fit the device, and translate for its API.

use std::collections::HashSet;

use naga::back::{hlsl, msl, spv};
use naga::valid::{ValidationFlags, Validator};
use weftline_kernels::{
    Activation, Attention, CacheEncoding, DeltaNet, Format, Outputs, Pairing, PlanId, PositionScale, Rope,
    WeightId,
};
use weftline_shaders::Shader;

use super::*;
use crate::capabilities::Cooperative;

const MINIMAL: Capabilities = Capabilities {
    workgroup_memory: 16 << 10,
    threads: 256,
    binding: 128 << 20,
    shard: 128 << 20,
    packed_dot: false,
    cooperative: None,
};

const fn desktop(kibibytes: u32, packed_dot: bool, side: u32, subgroup: u32, wide: bool) -> Capabilities {
    let cooperative = Some(Cooperative { side, subgroup, wide });
    Capabilities { workgroup_memory: kibibytes << 10, threads: 1024, packed_dot, cooperative, ..MINIMAL }
}

const NVIDIA: Capabilities = desktop(48, true, 16, 32, true);

struct Model {
    program: Program,
    plan: PlanId,
    format: Format,
}

impl Model {
    fn new(format: Format) -> Self {
        let mut program = Program::new();
        Self { plan: program.add_plan(), program, format }
    }

    fn push(&mut self, op: Op) -> Value {
        self.program.push(self.plan, op).unwrap()
    }

    fn width(&self, value: Value) -> u32 {
        self.program[self.plan].width(value)
    }

    fn matrix(&mut self, columns: u32, rows: u32) -> WeightId {
        self.program.add_weight("matrix", self.format, columns, rows).unwrap()
    }

    fn vector(&mut self, length: u32) -> WeightId {
        self.program.add_weight("vector", Format::F32, length, 1).unwrap()
    }

    fn project(&mut self, x: Value, width: u32) -> Value {
        let weight = self.matrix(self.width(x), width);
        self.push(Op::MatMul { x, weight, bias: None })
    }

    fn norm(&mut self, x: Value, size: u32) -> Value {
        let weight = Some(self.vector(size));
        self.push(Op::Norm { x, weight, size, eps: 1e-6 })
    }

    fn embed(&mut self, width: u32) -> Value {
        let table = self.matrix(width, 1000);
        self.push(Op::Embed { table })
    }

    fn add_projection(&mut self, a: Value, x: Value) -> Value {
        let b = self.project(x, self.width(a));
        self.push(Op::Add { a, b })
    }

    fn feed_forward(&mut self, x: Value, width: u32) -> Value {
        let normed = self.norm(x, self.width(x));
        let (gate, up) = (self.project(normed, width), self.project(normed, width));
        let gated = self.push(Op::Gate { gate, x: up, activation: Activation::Silu });
        self.add_projection(x, gated)
    }

    fn attend(&mut self, x: Value, head_size: u32, encoding: CacheEncoding, window: Option<u32>) -> Value {
        let group = self.program.add_group(window).unwrap();
        let cache = self.program.add_cache(group, 4, head_size, encoding).unwrap();
        let normed = self.norm(x, self.width(x));
        let [queries, keys, values] = [32, 4, 4].map(|heads| self.project(normed, heads * head_size));
        let (frequencies, position_scale) =
            (self.vector(head_size / 2), window.map(|period| PositionScale { strength: 0.1, period }));
        let pairing = if window.is_some() { Pairing::Halves } else { Pairing::Adjacent };
        let [queries, keys] = [queries, keys].map(|x| {
            let x = self.norm(x, head_size);
            self.push(Op::Rope(Rope { x, head_size, frequencies, pairing, magnitude: 1.0, position_scale }))
        });
        self.push(Op::CacheWrite { keys, values, cache });
        let attended =
            self.push(Op::Attention(Attention { queries, cache, scale: 0.1, window, causal: true }));
        self.add_projection(x, attended)
    }

    fn recur(&mut self, x: Value, head_size: u32) -> Value {
        let [qkv, alpha, beta] = [4 * head_size, 2, 2].map(|width| self.project(x, width));
        let weight = self.program.add_weight("taps", Format::F32, 4, 4 * head_size).unwrap();
        let [history, state] =
            [12 * head_size, 2 * head_size * head_size].map(|size| self.program.add_state(size).unwrap());
        let qkv = self.push(Op::Conv { x: qkv, weight, state: history, activation: Activation::Silu });
        let (decay, alpha_bias) = (self.vector(2), self.vector(2));
        let net = DeltaNet { qkv, alpha, beta, decay, alpha_bias, state, key_heads: 1, head_size, eps: 1e-6 };
        let mixed = self.push(Op::DeltaNet(net));
        self.add_projection(x, mixed)
    }

    fn consult_experts(&mut self, x: Value) -> Value {
        let logits = self.project(x, 8);
        let route = self.push(Op::Route { logits, count: 2 });
        let [gate, up, down] = [(self.width(x), 256), (self.width(x), 256), (256, self.width(x))]
            .map(|(columns, rows)| self.matrix(columns, 8 * rows));
        let [gate, up] = [gate, up].map(|weight| self.push(Op::ExpertMatMul { x, weight, route }));
        let x = self.push(Op::Gate { gate, x: up, activation: Activation::Gelu });
        let x = self.push(Op::ExpertMatMul { x, weight: down, route });
        let x = self.push(Op::ExpertSum { x, route, scales: None });
        let x = self.push(Op::Scale { x, factor: 2.0, weight: None });
        self.push(Op::SoftCap { x, cap: 30.0 })
    }

    /// Ends the plan, and lowers a step of so many rows, in so many sequences, to such a depth.
    fn finish(mut self, x: Value, device: &Capabilities) -> impl FnMut([u32; 3]) -> Arc<Lowered> {
        let x = self.push(Op::Select { x });
        let x = self.norm(x, self.width(x));
        let logits = self.project(x, 1000);
        self.program.set_logits(self.plan, logits).unwrap();
        self.push(Op::Sample { logits });
        let capacity = Capacity { rows: 512, selected: 64, lanes: 64, repeats: 4 };
        let mut lowerer = Lowerer::new(
            Arc::new(self.program),
            device.clone(),
            Rules::for_device(device),
            Precision::Fast,
            capacity,
        )
        .unwrap();
        move |[rows, sequences, depth]| {
            let (outputs, decodes) = (Outputs { tokens: true, ..Outputs::default() }, rows == sequences);
            let (plan, phase, selected) = (self.plan, Phase::Whole, sequences);
            lowerer
                .lower(Bucket {
                    plan,
                    phase,
                    outputs,
                    vocabulary: 1000,
                    rows,
                    selected,
                    sequences,
                    depth,
                    decodes,
                    selects_all: decodes,
                })
                .unwrap()
        }
    }
}

/// The shaders of every format, and of every other op at small and large sizes.
fn shaders(device: &Capabilities) -> HashSet<Shader> {
    let mut lowered = Vec::new();
    for &format in Format::ALL {
        let mut model = Model::new(format);
        let x = model.embed(1024);
        lowered.extend([[1, 1, 256], [64, 64, 256]].map(model.finish(x, device)));
    }
    let mut model = Model::new(Format::Q4_K);
    let mut x = model.embed(4096);
    x = model.attend(x, 64, CacheEncoding::F32, None);
    x = model.attend(x, 128, CacheEncoding::F16, Some(4096));
    x = model.attend(x, 512, CacheEncoding::F16, None);
    x = model.recur(x, 128);
    x = model.recur(x, 512);
    x = model.consult_experts(x);
    x = model.feed_forward(x, 14_336);
    lowered.extend([[1, 1, 256], [1, 1, 16_384], [8, 8, 256], [512, 1, 8192]].map(model.finish(x, device)));
    lowered.iter().flat_map(|lowered| &lowered.dispatches).map(|dispatch| dispatch.shader.clone()).collect()
}

fn check(device: &Capabilities, apis: &[&str]) {
    for shader in shaders(device) {
        let source = shader.render().unwrap();
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        let allowed = if device.cooperative.is_some() {
            naga::valid::Capabilities::all()
        } else {
            naga::valid::Capabilities::default()
        };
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
                    let (options, pipeline) = (hlsl::Options::default(), hlsl::PipelineOptions::default());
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

#[test]
fn a_decoded_layer_is_five_dispatches_and_six_when_deep() {
    let count = |layers: usize, depth| {
        let mut model = Model::new(Format::Q8_0);
        let mut x = model.embed(2048);
        for _ in 0..layers {
            x = model.attend(x, 128, CacheEncoding::F16, None);
            x = model.feed_forward(x, 6144);
        }
        model.finish(x, &NVIDIA)([1, 1, depth]).dispatches.len()
    };
    assert_eq!([256, 16_384].map(|depth| count(3, depth) - count(2, depth)), [5, 6]);
}
