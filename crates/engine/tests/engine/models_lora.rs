//! LoRA adapters, against what `transformers` computes with the adapter merged into the weights.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weftline_backend_cpu::Reference;
use weftline_backend_wgpu::Features;
use weftline_engine::{Blueprint, BuildOptions, Checkpoint, LoraAdapter, ModelError};
use weftline_kernels::{Backend, Format, Precision};
use weftline_split::Streaming;

use crate::models::{cpu, gpu};
use crate::models_split::{CPU, every_split, layers, split_on};
use crate::models_support::{Answers, Edit, Loaded, Stored, exact, tiny};

fn fixture(path: &str) -> PathBuf {
    tiny("../lora").join(path)
}

fn model(name: &str) -> Checkpoint {
    Checkpoint::open(tiny(name).join("model.gguf")).unwrap()
}

fn plan(model: &Checkpoint, adapter: &Path, options: BuildOptions) -> Result<Blueprint, ModelError> {
    Blueprint::with_lora(model, None, &options, &[LoraAdapter::open(adapter, 1.0, model)?])
}

/// Feeds the tokens at once, in chunks, in batches that a GPU's GEMV takes, and one by one.
fn assert_answers(loaded: &mut Loaded, expected: &Answers, tolerance: f64, what: &str) {
    let errors = [Loaded::ROWS, 13, 4, 1].map(|chunk| loaded.answer(expected, chunk).error(expected));
    println!("{what}: {errors:?}");
    assert!(errors.iter().all(|&error| error < tolerance), "{what}: {errors:?}");
}

/// The tiny model `name` with its adapter in `file`, and the answers that it should give.
fn load(backend: &dyn Backend, name: &str, file: &str) -> (Loaded, Answers) {
    let model = model(name);
    let blueprint = plan(&model, &fixture(name).join(file), exact()).unwrap();
    let mut loaded = Loaded::planned(backend, &model, blueprint, Precision::Exact);
    loaded.lora = Some(0);
    (loaded, Answers::read(fixture(name).join("expected.json")))
}

fn check(backend: &dyn Backend, name: &str, file: &str, tolerance: f64) {
    let (mut loaded, expected) = load(backend, name, file);
    assert_answers(&mut loaded, &expected, tolerance, &format!("{name}/{file}"));
}

#[test]
fn peft_and_gguf_adapters_on_the_reference_and_the_cpu() {
    for (backend, tolerance) in [(&Reference::new() as &dyn Backend, 1e-4), (&cpu(), 1e-2)] {
        for folder in fixture("").read_dir().unwrap() {
            check(backend, folder.as_ref().unwrap().file_name().to_str().unwrap(), "peft", tolerance);
        }
        check(backend, "llama", "adapter.gguf", tolerance);
        check(backend, "phi3", "adapter.gguf", tolerance);
    }
}

/// A software GPU compiles slowly, so a short run only decodes.
#[test]
fn on_the_gpu() {
    let (gpu, _) = gpu(Features::Native, ["llama"; 3]);
    let (mut loaded, expected) = load(&gpu, "llama", "peft");
    let error = loaded.answer(&expected, 1).error(&expected);
    assert!(error < 1e-2, "{error}");

    if weftline_testkit::is_full() {
        for name in ["llama", "gemma4", "qwen35moe"] {
            check(&gpu, name, "peft", 1e-2);
        }
        let blueprint = plan(&model("llama"), &fixture("llama/peft"), exact()).unwrap();
        let layers = layers(&blueprint);
        let streaming = Streaming { host: CPU, min_tokens: 13, is_calibrated: false };
        let placement = layers.placement(layers.offloads(Some(1), false)[0], &[0, 0], CPU);
        let backends: [Box<dyn Backend>; 3] = [Box::new(gpu), Box::new(cpu()), Box::new(cpu())];
        check(&split_on(backends, placement.streaming(Some(streaming))), "llama", "peft", 1e-2);
    }
}

#[test]
fn at_every_split() {
    let blueprint = plan(&model("llama"), &fixture("llama/peft"), exact()).unwrap();
    for placement in every_split(layers(&blueprint)) {
        let split = split_on([Box::new(cpu()), Box::new(cpu()), Box::new(cpu())], placement);
        check(&split, "llama", "peft", 1e-4);
    }
}

#[test]
fn one_program_holds_adapters_of_other_ranks_and_layers_and_their_scaled_sum() {
    let model = Checkpoint::open(tiny("llama/hf")).unwrap();
    let open = |path, scale| LoraAdapter::open(fixture(path), scale, &model).unwrap();
    let sum = LoraAdapter::sum(&[open("llama/adapter.gguf", 0.5), open("llama/peft-qv", -0.75)]);
    let adapters = [open("llama/peft-qv", 1.0), sum, open("llama/peft/adapter_config.json", 1.0)];
    let blueprint = Blueprint::with_lora(&model, None, &exact(), &adapters).unwrap();
    let mut loaded = Loaded::planned(&cpu(), &model, blueprint, Precision::Exact);
    for (lora, answers) in [
        (Some(0), fixture("llama/expected-qv.json")),
        (Some(1), fixture("llama/expected-sum.json")),
        (Some(2), fixture("llama/expected.json")),
        (None, tiny("llama/expected.json")),
    ] {
        loaded.lora = lora;
        assert_answers(&mut loaded, &Answers::read(answers), 1e-4, &format!("{lora:?}"));
    }
}

/// Quantizing moves the answers by a few percent, and the adapter moves them by over 100%.
#[test]
fn on_quantized_weights() {
    let model = model("llama");
    let blueprint = plan(&model, &fixture("llama/peft"), exact().quantize(Format::Q8_0)).unwrap();
    let merged = Answers::read(fixture("llama/expected.json"));
    let mut reference = Loaded::planned(&Reference::new(), &model, blueprint.clone(), Precision::Exact);
    reference.lora = Some(0);
    let expected = reference.answer(&merged, Loaded::ROWS);
    assert!(expected.error(&merged) < 0.1, "{}", expected.error(&merged));

    let mut loaded = Loaded::planned(&cpu(), &model, blueprint, Precision::Exact);
    loaded.lora = Some(0);
    assert_answers(&mut loaded, &expected, 1e-4, "Q8_0");
}

fn refusal(name: &str, adapter: &Path) -> String {
    plan(&model(name), adapter, exact()).expect_err("it should be refused").to_string()
}

#[test]
fn peft_options_that_change_the_maths_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"];
    let original: Value =
        serde_json::from_slice(&fs::read(fixture("llama/peft").join(config)).unwrap()).unwrap();
    fs::write(folder.path().join(config), original.to_string()).unwrap();
    assert!(refusal("llama", folder.path()).contains("lacks `adapter_model.safetensors`"));

    fs::copy(fixture("llama/peft").join(weights), folder.path().join(weights)).unwrap();
    for (key, value) in [
        ("use_dora", json!(true)),
        ("rank_pattern", json!({"q_proj": 8})),
        ("alpha_pattern", json!({"q_proj": 8})),
        ("modules_to_save", json!(["lm_head"])),
        ("bias", json!("all")),
        ("lora_bias", json!(true)),
        ("fan_in_fan_out", json!(true)),
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
        ("alora_invocation_tokens", json!([1, 2])),
        ("an_option_of_tomorrow", json!(1)),
        ("r", json!(7)),
        ("lora_alpha", json!(null)),
    ] {
        let mut changed = original.clone();
        changed[key] = value;
        fs::write(folder.path().join(config), changed.to_string()).unwrap();
        let message = refusal("llama", folder.path());
        assert!(message.contains(&format!("`{key}`")), "{message}");
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    assert!(refusal("qwen3", &fixture("llama/adapter.gguf")).contains("made for `llama`"));
    assert!(refusal("llama", &tiny("llama/model.gguf")).contains("not a LoRA adapter"));

    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let original = Edit::read(fixture("llama/adapter.gguf"));
    let with_layer = |name: &str, a_dims: &[u64], value: f32| {
        let mut edit = original.clone();
        edit.tensors.retain(|tensor| !tensor.name.starts_with(name));
        let values = vec![value; a_dims.iter().product::<u64>() as usize];
        edit.tensors.push(Stored::floats(&format!("{name}.lora_a"), a_dims, &values));
        edit.tensors.push(Stored::floats(&format!("{name}.lora_b"), &[2, 64], &[0.5; 128]));
        edit
    };
    let mut halved = original.clone();
    halved.take("blk.1.attn_k.weight.lora_b");
    for (edit, cause) in [
        (with_layer("blk.9.attn_q.weight", &[64, 2], 1.0), "adapts `blk.9.attn_q.weight`"),
        (with_layer("blk.0.attn_q.weight", &[63, 2], 1.0), "for `blk.0.attn_q.weight` have the shapes"),
        (with_layer("blk.0.attn_q.weight", &[64, 2], f32::NAN), "not finite"),
        (with_layer("blk.0.ffn_up_exps.weight", &[64, 2, 4], 1.0), "MoE experts"),
        (with_layer("blk.0.attn_k_b.weight", &[64, 2, 4], 1.0), "single heads"),
        (halved, "lacks the tensor `blk.1.attn_k.weight.lora_b`"),
        (original.clone().set("adapter.alora.invocation_tokens", vec![1_u32]), "activated LoRA"),
    ] {
        fs::write(&path, edit.bytes()).unwrap();
        let message = refusal("llama", &path);
        assert!(message.contains(cause), "{message}");
    }
}

/// llama.cpp's converter splits or reorders some matrices of these families.
#[test]
fn a_peft_adapter_fits_the_checkpoint_as_it_fits_the_gguf_file() {
    for name in ["deepseek2", "nemotron_h", "qwen3next"] {
        let model = Checkpoint::open(tiny(name).join("hf")).unwrap();
        let blueprint = plan(&model, &fixture(name).join("peft"), exact()).unwrap();
        let mut loaded = Loaded::planned(&cpu(), &model, blueprint, Precision::Exact);
        loaded.lora = Some(0);
        assert_answers(&mut loaded, &Answers::read(fixture(name).join("expected.json")), 1e-4, name);
    }
}

#[test]
fn no_layer_of_an_adapter_for_glm_is_dropped() {
    let original = fixture("deepseek2/peft");
    let folder = tempfile::tempdir().unwrap();
    fs::copy(original.join("adapter_config.json"), folder.path().join("adapter_config.json")).unwrap();
    for (from, to, cause) in [
        ("layers.0.", "layers.9.", "adapts `blk.9."),
        ("self_attn.q_b_proj", "self_att.kv_b_proj", "adapters for `kv_b_proj`"),
    ] {
        // Both names are equally long, so the header keeps its length.
        let mut bytes = fs::read(original.join("adapter_model.safetensors")).unwrap();
        let header = 8..8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let renamed = std::str::from_utf8(&bytes[header.clone()]).unwrap().replace(from, to);
        bytes[header].copy_from_slice(renamed.as_bytes());
        fs::write(folder.path().join("adapter_model.safetensors"), bytes).unwrap();
        let message = refusal("deepseek2", folder.path());
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_adapter_of_queries_or_keys_is_refused_on_ollamas_nemotron() {
    let from_ollama = Edit::of("nemotron_h").set("tokenizer.ggml.pre", "default").checkpoint();
    let message = plan(&from_ollama, &fixture("nemotron_h/peft"), exact()).unwrap_err().to_string();
    assert!(message.contains("attn_k.weight`, whose rows Ollama's converter orders"), "{message}");
}
