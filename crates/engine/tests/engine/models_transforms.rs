//! Matrices that a quantizer scaled or rotated. Each test transforms a tiny model's weights as such a quantizer
//! would, and the answers must stay those of `transformers`.

use weftline_backend_wgpu::Features;
use weftline_engine::Blueprint;
use weftline_kernels::{Backend, Op, Precision};

use crate::models::{cpu, gpu};
use crate::models_support::{Answers, Edit, Loaded, Stored, error_against, exact, refusal};

const BLOCK_SIZE: usize = 16;

fn is_matrix(tensor: &Stored) -> bool {
    let is_other = ["conv1d", "ffn_gate_inp", "norm"].iter().any(|part| tensor.name.contains(part));
    tensor.dims.len() > 1 && tensor.name.ends_with(".weight") && !is_other
}

fn sign(width: usize, column: usize) -> f32 {
    if (column * column + width) % 7 < 3 { -1.0 } else { 1.0 }
}

/// `H(D * row)`, from the definition of the Hadamard matrix.
fn rotated_row(row: &[f32]) -> Vec<f32> {
    let value = |i: usize| {
        let first = i / BLOCK_SIZE * BLOCK_SIZE;
        let entry = |j: usize| if ((i - first) & (j - first)).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
        let sum: f32 = (first..first + BLOCK_SIZE).map(|j| entry(j) * sign(row.len(), j) * row[j]).sum();
        sum / (BLOCK_SIZE as f32).sqrt()
    };
    (0..row.len()).map(value).collect()
}

/// A row of `ssm_out` with its value heads in the order of `transformers`, where those of a key head are neighbours.
fn with_grouped_heads(row: &[f32], key_heads: usize, value_heads: usize) -> Vec<f32> {
    let heads: Vec<_> = row.chunks(row.len() / value_heads).collect();
    let repeats = value_heads / key_heads;
    (0..value_heads).flat_map(|head| heads[head % repeats * key_heads + head / repeats]).copied().collect()
}

/// The tiny model `name` as a Bonsai file. As in those files, the gates of a delta net are not rotated.
fn rotated(name: &str) -> Edit {
    let mut model = Edit::of(name);
    let count = |key| model.metadata.require::<u32>(&format!("{name}.ssm.{key}")).unwrap() as usize;
    let mut names = Vec::new();
    let mut widths = Vec::new();
    for tensor in &mut model.tensors {
        if !is_matrix(tensor) || tensor.name.contains("ssm_alpha") || tensor.name.contains("ssm_beta") {
            continue;
        }
        let mut values = Vec::new();
        for row in tensor.values().chunks(tensor.dims[0] as usize) {
            if tensor.name.contains("ssm_out") {
                values.extend(rotated_row(&with_grouped_heads(
                    row,
                    count("group_count"),
                    count("time_step_rank"),
                )));
            } else {
                values.extend(rotated_row(row));
            }
        }
        *tensor = Stored::floats(&tensor.name, &tensor.dims, &values);
        names.push(tensor.name.clone());
        widths.push(tensor.dims[0] as usize);
    }
    names.retain(|name| name != "token_embd.weight");
    widths.sort();
    widths.dedup();
    let signs = widths.iter().flat_map(|&width| (0..width).map(move |column| sign(width, column) as i32));
    model
        .set("prism.hadamard.version", 1_u32)
        .set("prism.hadamard.block_size", BLOCK_SIZE as u32)
        .set("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")
        .set("prism.hadamard.axis", "input-last-dimension")
        .set("prism.hadamard.sign_mode", "explicit")
        .set("prism.hadamard.sign_widths", widths.iter().map(|&width| width as i32).collect::<Vec<_>>())
        .set("prism.hadamard.sign_values", signs.collect::<Vec<_>>())
        .set("prism.hadamard.weight_names", names)
        .set("prism.hadamard.inverse_weight_names", vec![String::from("token_embd.weight")])
        .set("prism.hadamard.gdn_v_grouped", true)
}

#[test]
fn rotated_weights_give_the_same_answers() {
    // Qwen2 has biases and a tied LM head.
    for name in ["qwen2", "qwen35", "qwen35moe"] {
        let error = error_against(name, &rotated(name).checkpoint());
        assert!(error < 1e-4, "{name}: {error}");
    }
    let in_other_order = rotated("qwen35").set("prism.hadamard.gdn_v_grouped", false);
    assert!(error_against("qwen35", &in_other_order.checkpoint()) > 1e-2);
}

#[test]
fn rotated_weights_run_on_the_cpu_and_the_gpu() {
    let checkpoint = rotated("qwen35").checkpoint();
    let expected = Answers::of("qwen35");
    let (gpu, _) = gpu(Features::Native, ["qwen35"; 3]);
    for backend in [&cpu() as &dyn Backend, &gpu] {
        let mut model = Loaded::with_precision(backend, &checkpoint, exact(), Precision::Exact);
        let error = model.answer(&expected, 1).error(&expected);
        assert!(error < 1e-2, "{}: {error}", backend.device().name);
    }
}

#[test]
fn matmuls_of_one_input_share_its_rotation() {
    let model = rotated("qwen2");
    let blueprint = Blueprint::new(&model.checkpoint(), &exact()).unwrap();
    let ops = blueprint.program()[blueprint.plan()].ops();
    let rotations = ops.filter(|(_, op)| matches!(op, Op::Hadamard { .. })).count() as u32;
    assert_eq!(rotations, 4 * model.metadata.require::<u32>("qwen2.block_count").unwrap() + 2);
}

#[test]
fn an_unknown_or_damaged_rotation_is_refused_by_its_key() {
    let model = rotated("qwen2");
    let with =
        |key: &str, value: weftline_gguf::Value| model.clone().set(&format!("prism.hadamard.{key}"), value);
    let one_width =
        |sign: i32| with("sign_widths", vec![8].into()).set("prism.hadamard.sign_values", vec![sign; 8]);
    for (edited, key) in [
        (with("version", 3_u32.into()), "version"),
        (with("block_size", 24_u32.into()), "block_size"),
        (with("transform", "paley".into()), "transform"),
        (with("axis", "output".into()), "axis"),
        (with("sign_mode", "seeded".into()), "sign_mode"),
        (with("seed", 1_u32.into()), "seed"),
        (with("sign_values", vec![1, -1].into()), "sign_values"),
        (one_width(2), "sign_values"),
        (one_width(1), "sign_widths"),
        (model.clone().without("prism.hadamard.weight_names"), "weight_names"),
    ] {
        let message = refusal(&edited.checkpoint());
        assert!(message.contains(&format!("`prism.hadamard.{key}`")), "{message}");
    }
}

#[test]
fn a_scale_beside_a_matrix_multiplies_it() {
    for name in ["nemotron_h_moe", "qwen2", "qwen3moe"] {
        let mut model = Edit::of(name);
        let mut scale_tensors = Vec::new();
        for (index, tensor) in model.tensors.iter_mut().filter(|tensor| is_matrix(tensor)).enumerate() {
            let experts = tensor.dims.get(2).copied().unwrap_or(1);
            let scales: Vec<_> =
                (0..experts).map(|expert| 0.01 * (1 + index as u64 + 3 * expert) as f32).collect();
            let mut values = tensor.values();
            let expert_size = values.len() / scales.len();
            for (at, value) in values.iter_mut().enumerate() {
                *value /= scales[at / expert_size];
            }
            *tensor = Stored::floats(&tensor.name, &tensor.dims, &values);
            for suffix in [".scale", ".input_scale"] {
                scale_tensors.push(Stored::floats(
                    &tensor.name.replace(".weight", suffix),
                    &[experts],
                    &scales,
                ));
            }
        }
        model.tensors.extend(scale_tensors);
        let error = error_against(name, &model.checkpoint());
        assert!(error < 1e-4, "{name}: {error}");
    }
}

/// llama.cpp's converter keeps these scales of a checkpoint in NVFP4 or FP8.
#[test]
fn the_scales_of_an_fp8_kv_cache_are_ignored() {
    let mut model = Edit::of("qwen3");
    for name in ["blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale"] {
        model.tensors.push(Stored::floats(name, &[1], &[0.02]));
    }
    assert!(error_against("qwen3", &model.checkpoint()) < 1e-4);
}
