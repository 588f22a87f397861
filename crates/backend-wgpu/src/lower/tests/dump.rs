//! Writes every dispatch of many lowerings to the folder `WEFTLINE_DUMP`, to compare two versions of the kernels.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use weftline_kernels::{Activation, Format, Op, Value};

use super::{BROWSER, MINIMAL, Model, NVIDIA, cases, desktop};
use crate::capabilities::Capabilities;
use crate::lower::Lowered;

fn project(model: &mut Model, x: Value, format: Format, width: u32, has_bias: bool) -> Value {
    let weight = model.program.add_weight("matrix", format, model.width(x), width).unwrap();
    let bias = has_bias.then(|| model.vector(width));
    model.push(Op::MatMul { x, weight, bias })
}

fn real_shapes(device: &Capabilities) -> Vec<Arc<Lowered>> {
    let mut lowered = Vec::new();
    for (format, other, width, hidden, has_bias) in [
        (Format::Q4_K, Format::Q6_K, 4096, 14_336, false),
        (Format::Q6_K, Format::Q6_K, 2560, 9216, false),
        (Format::Q8_0, Format::Q8_0, 2048, 6144, false),
        (Format::Q8_0, Format::Q4_0, 576, 1536, true),
        (Format::F16, Format::F32, 83, 150, true),
        (Format::Q4_K, Format::Q4_K, 2048, 0, false),
    ] {
        let mut model = Model::new(format);
        let mut x = model.embed(width);
        let normed = model.norm(x, width);
        let q = project(&mut model, normed, format, width, has_bias);
        let k = project(&mut model, normed, format, 1024, has_bias);
        let v = project(&mut model, normed, other, 1024, has_bias);
        let sum = model.push(Op::Add { a: k, b: v });
        x = model.add_projection(x, q);
        x = model.add_projection(x, sum);
        if hidden > 0 {
            x = model.feed_forward(x, hidden);
        } else {
            let normed = model.norm(x, width);
            let logits = project(&mut model, normed, Format::F32, 128, false);
            let route = model.push(Op::Route { logits, count: 8 });
            let [gate, up, down] = [(width, 768), (width, 768), (768, width)]
                .map(|(columns, rows)| model.matrix(columns, 128 * rows));
            let [gate, up] =
                [gate, up].map(|weight| model.push(Op::ExpertMatMul { x: normed, weight, route }));
            x = model.push(Op::Gate { gate, x: up, activation: Activation::Silu });
            x = model.push(Op::ExpertMatMul { x, weight: down, route });
            x = model.push(Op::ExpertSum { x, route, scales: None });
        }
        x = project(&mut model, x, other, 128_256, false);
        let steps = [[1, 1, 256], [4, 1, 256], [8, 8, 256], [32, 32, 256], [128, 64, 256], [512, 1, 512]];
        lowered.extend(steps.map(model.finish(x, device)));
    }
    lowered
}

pub fn hook() {
    static STARTED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    if STARTED.swap(true, std::sync::atomic::Ordering::SeqCst) {
        return;
    }
    if std::env::var_os("WEFTLINE_DUMP").is_some() {
        dump();
        std::process::exit(0);
    }
    if std::env::var_os("WEFTLINE_UPDATE_SNAPSHOTS").is_some() {
        super::snapshots::every_kernel_has_a_current_snapshot();
        std::process::exit(0);
    }
    if std::env::var_os("WEFTLINE_IN").is_some() {
        to_spirv();
        std::process::exit(0);
    }
}

fn dump() {
    let folder = std::path::PathBuf::from(std::env::var_os("WEFTLINE_DUMP").unwrap());
    std::fs::create_dir_all(&folder).unwrap();
    let large = Capabilities { binding: 1 << 31, shard: 1 << 31, ..NVIDIA };
    let devices = [
        ("nvidia", large.clone()),
        ("native", Capabilities { subgroup: None, ..large }),
        ("browser", BROWSER),
        ("minimal", MINIMAL),
        ("apple", desktop(32, false, 8, 64, false)),
    ];
    let mut files = HashMap::new();
    let mut index = String::new();
    for (name, device) in devices {
        for (set, all) in [("real", real_shapes(&device)), ("tests", cases(&device))] {
            for (case, lowered) in all.iter().enumerate() {
                for (at, dispatch) in lowered.dispatches.iter().enumerate() {
                    let key = format!("{name}-{set}-{case}-{at}");
                    let file = files.entry(dispatch.shader.clone()).or_insert_with(|| {
                        let file = format!("{}.{key}.wgsl", dispatch.shader.file().replace('/', "_"));
                        let source =
                            dispatch.shader.render().unwrap_or_else(|error| format!("ERROR {error}"));
                        std::fs::write(folder.join(&file), source).unwrap();
                        file
                    });
                    let accesses: Vec<_> = dispatch.shader.accesses().collect();
                    let facts =
                        (dispatch.grid, &dispatch.resources, accesses, dispatch.bytes, dispatch.flops);
                    writeln!(index, "{key}\t{file}\t{}\t{facts:?}", dispatch.label).unwrap();
                }
            }
        }
    }
    std::fs::write(folder.join("index.tsv"), index).unwrap();
}

fn to_spirv() {
    use naga::back::spv;
    let source = std::fs::read_to_string(std::env::var_os("WEFTLINE_IN").unwrap()).unwrap();
    let module =
        naga::front::wgsl::parse_str(&source).unwrap_or_else(|e| panic!("{}", e.emit_to_string(&source)));
    let info =
        naga::valid::Validator::new(naga::valid::ValidationFlags::all(), naga::valid::Capabilities::all())
            .validate(&module)
            .unwrap_or_else(|e| panic!("{}", e.emit_to_string(&source)));
    let options = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..spv::Options::default()
    };
    let entry = spv::PipelineOptions { shader_stage: naga::ShaderStage::Compute, entry_point: "main".into() };
    let words = spv::write_vec(&module, &info, &options, Some(&entry)).unwrap();
    std::fs::write(std::env::var_os("WEFTLINE_OUT").unwrap(), bytemuck::cast_slice::<u32, u8>(&words))
        .unwrap();
}
