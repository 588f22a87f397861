//! What `convert` writes, against what llama.cpp's converter and quantizer write.

use std::ops::ControlFlow;

use serde_json::json;
use weftline_engine::{Checkpoint, ModelError, Quantization, convert, convert_replacing};
use weftline_gguf::{Format, Value};
use weftline_testkit::child;

use crate::models_safetensors::{copy, write};
use crate::models_support::{Answers, Edit, Stored, error_against, exact, reference, tiny};

fn converted(checkpoint: &Checkpoint, quantization: Quantization) -> Edit {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.gguf");
    let mut last = (0, 0);
    let progress = |done, total| {
        last = (done, total);
        ControlFlow::Continue(())
    };
    convert(checkpoint, &path, quantization, progress).unwrap();
    let file = Edit::read(path);
    let total = file.tensors.iter().map(|tensor| tensor.bytes.len() as u64).sum();
    assert_eq!((last, folder.path().read_dir().unwrap().count()), ((total, total), 1));
    file
}

#[test]
fn a_safetensors_checkpoint_becomes_the_file_that_llama_cpp_makes_of_it() {
    for name in ["llama", "qwen2", "qwen3", "qwen35"] {
        let file = converted(&Checkpoint::open(tiny(name).join("hf")).unwrap(), Quantization::F16);
        let theirs = Edit::of(name);
        assert!(error_against(name, &file.checkpoint()) < 1e-4, "{name}");
        let encode = |file: &Edit| file.checkpoint().tokenizer().unwrap().encode("that tent");
        assert_eq!(encode(&file), encode(&theirs));
        for (key, value) in theirs.metadata.iter().filter(|(key, _)| key.starts_with(name)) {
            assert!(key.ends_with("vocab_size") || file.metadata.get(key).unwrap() == Some(value), "{key}");
        }
        for tensor in &file.tensors {
            // llama.cpp's file fuses some of Qwen3.5's matrices, which the answers above cover.
            let Some(other) = theirs.tensors.iter().find(|other| other.name == tensor.name) else {
                assert_eq!(name, "qwen35");
                continue;
            };
            assert_eq!((tensor.format, &tensor.dims), (other.format, &other.dims), "{}", tensor.name);
            let close = |(a, b): (f32, f32)| (a - b).abs() <= 1e-6 * b.abs();
            assert!(tensor.values().into_iter().zip(other.values()).all(close), "{}", tensor.name);
        }
    }
}

#[test]
fn every_family_converts_to_tensors_and_keys_that_llama_cpp_has() {
    let names = [
        "gemma2",
        "gemma4",
        "gpt-oss",
        "granite",
        "inkling2",
        "inkling2_loop",
        "lfm2",
        "lfm2moe",
        "deepseek2",
        "nemotron_h",
        "nemotron_h_moe",
        "phi3",
        "qwen3moe",
        "qwen3vlmoe",
        "smollm3",
    ];
    for name in names {
        let folder = crate::models_safetensors::copy(name, |_| ());
        std::fs::copy(tiny("llama/hf/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
        let file = converted(&Checkpoint::open(&folder).unwrap(), Quantization::F16);
        assert!(error_against(name, &file.checkpoint()) < 1e-4, "{name}");
        let theirs = Edit::of(name);
        let table = |file: &Edit| -> std::collections::BTreeMap<_, _> {
            file.tensors.iter().map(|tensor| (tensor.name.clone(), tensor.dims.clone())).collect()
        };
        assert_eq!(table(&file), table(&theirs), "{name}");
        // Another order of rows may give the same answers, but a LoRA adapter would not fit it.
        for tensor in &file.tensors {
            let other = theirs.tensors.iter().find(|other| other.name == tensor.name).unwrap();
            let close = |(a, b): (f32, f32)| (a - b).abs() <= 1e-6 * b.abs().max(1.0);
            assert!(tensor.values().into_iter().zip(other.values()).all(close), "{name}: {}", tensor.name);
        }
        for (key, _) in theirs.metadata.iter().filter(|(key, _)| key.starts_with(name)) {
            let is_optional = ["vocab_size", "n_deepstack_layers", "phi3.attention.sliding_window"]
                .iter()
                .any(|end| key.ends_with(end));
            assert!(is_optional || file.metadata.iter().any(|(ours, _)| ours == key), "{key}");
        }
    }
}

#[test]
fn q8_0_equals_quantizing_while_loading() {
    let source = Edit::of("qwen3moe").checkpoint();
    let asked = Answers::of("qwen3moe");
    let file = converted(&source, Quantization::Q8_0).checkpoint();
    assert_eq!(reference(&file, exact(), &asked), reference(&source, exact().quantize(Format::Q8_0), &asked));
}

/// The tiny Llama, with feed-forward networks of this width.
fn widened(width: u64) -> Edit {
    let mut model = Edit::of("llama").set("llama.feed_forward_length", width as u32);
    for tensor in model.tensors.iter_mut().filter(|tensor| tensor.dims.contains(&96)) {
        let dims: Vec<_> = tensor.dims.iter().map(|&dim| if dim == 96 { width } else { dim }).collect();
        let values: Vec<_> = tensor.values().into_iter().cycle().take(64 * width as usize).collect();
        *tensor = Stored::floats(&tensor.name, &dims, &values);
    }
    model
}

#[test]
fn q4_k_m_mixes_formats_and_falls_back_by_row_length() {
    use Format::{F16, F32, Q4_K, Q5_0, Q6_K, Q8_0};
    for (width, first_down, last_down) in [(256, Q4_K, Q6_K), (96, Q5_0, Q8_0), (100, F16, F16)] {
        let source = widened(width);
        let mut file = converted(&source.checkpoint(), Quantization::Q4_K_M);
        for (tensor, original) in file.tensors.iter().zip(&source.tensors) {
            let found = tensor.values();
            let wanted = original.values();
            let apart: f32 = found.iter().zip(&wanted).map(|(a, b)| (a - b).powi(2)).sum();
            assert!(apart < 0.01 * wanted.iter().map(|b| b * b).sum::<f32>(), "{}", tensor.name);
        }
        let names =
            ["blk.0.ffn_down", "blk.1.ffn_down", "blk.0.attn_v", "blk.1.attn_v", "output", "output_norm"];
        let formats = names.map(|name| file.take(&format!("{name}.weight")).format);
        assert_eq!(formats, [first_down, last_down, Q5_0, Q8_0, Q8_0, F32]);
    }
}

#[test]
fn a_failure_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.gguf");
    std::fs::write(&path, "old").unwrap();
    let mut model = widened(96);

    let halfway =
        |done, total| if done > total / 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert!(matches!(
        convert_replacing(&model.checkpoint(), &path, Quantization::Q4_0, halfway),
        Err(ModelError::Cancelled)
    ));

    let proceed = |_, _| ControlFlow::Continue(());
    let nowhere = convert(&model.checkpoint(), folder.path().join("no/out.gguf"), Quantization::F16, proceed);
    assert!(matches!(nowhere, Err(ModelError::Write { .. })));

    let shard = folder.path().join("out-00001-of-00003.gguf");
    let message = convert(&model.checkpoint(), shard, Quantization::F16, proceed).unwrap_err().to_string();
    assert!(message.contains("one part of a split model"), "{message}");

    model.take("blk.1.ffn_up.weight");
    model.tensors.push(Stored::floats("blk.1.ffn_up.weight", &[64, 96], &[70_000.0; 64 * 96]));
    let message =
        convert_replacing(&model.checkpoint(), &path, Quantization::F16, proceed).unwrap_err().to_string();
    assert!(message.contains("`blk.1.ffn_up.weight` holds 70000"), "{message}");

    assert_eq!(std::fs::read(&path).unwrap(), b"old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

fn convert_llama(path: impl AsRef<std::path::Path>, halfway: fn()) -> Result<(), ModelError> {
    convert_replacing(&Edit::of("llama").checkpoint(), path, Quantization::F16, |done, total| {
        (done > total / 2).then(halfway);
        ControlFlow::Continue(())
    })
}

#[test]
fn the_next_conversion_clears_up_after_a_killed_one_but_not_a_live_one() {
    if let Some(path) = child::argument() {
        return convert_llama(path, || child::await_death()).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("é out.gguf");
    let files = || folder.path().read_dir().unwrap().count();
    child::kill_midway(path.to_str().unwrap(), || {
        assert!(!path.exists());
        convert_llama(&path, || ()).unwrap();
        assert_eq!(files(), 2);
    });
    convert_llama(&path, || ()).unwrap();
    assert_eq!(files(), 1);
    assert!(error_against("llama", &Checkpoint::open(&path).unwrap()) < 1e-4);
}

#[test]
#[cfg(unix)]
fn a_full_disk_is_named_and_leaves_nothing() {
    if let Some(path) = child::argument() {
        let message = convert_llama(&path, || ()).unwrap_err().to_string();
        return assert!(message.contains(&format!("cannot write {path}")), "{message}");
    }
    let folder = tempfile::tempdir().unwrap();
    child::with_full_disk(folder.path().join("out.gguf").to_str().unwrap(), 50_000);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn neither_empty_rows_nor_the_alignment_make_work() {
    let model = Edit::of("llama").set("llama.block_count", 3_u32).set("llama.nextn_predict_layers", 1_u32);
    let mut model = model.set("general.alignment", 4096_u32);
    model.tensors.push(Stored::floats("blk.2.unused.weight", &[0, 1 << 60], &[]));
    let file = converted(&model.checkpoint(), Quantization::F16);
    assert_eq!(file.metadata.get::<u32>("general.alignment").unwrap(), None);
}

#[test]
fn a_file_that_exists_or_appears_meanwhile_is_not_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.gguf");
    let source = Edit::of("llama").checkpoint();
    let create_it = |_, _| {
        std::fs::write(&path, "theirs").unwrap();
        ControlFlow::Continue(())
    };
    assert!(matches!(convert(&source, &path, Quantization::F16, create_it), Err(ModelError::Exists(_))));
    let no_work = |_, _| panic!("an existing file should be refused before any work");
    assert!(matches!(convert(&source, &path, Quantization::F16, no_work), Err(ModelError::Exists(_))));
    assert_eq!(std::fs::read(&path).unwrap(), b"theirs");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_source_that_is_truncated_meanwhile_is_an_error() {
    let folder = copy("llama", |_| ());
    let gguf = folder.path().join("source.gguf");
    std::fs::write(&gguf, Edit::of("llama").bytes()).unwrap();
    let safetensors = folder.path().join("model.safetensors");
    for (source, file) in [(&*gguf, &gguf), (folder.path(), &safetensors)] {
        let truncate_halfway = |done, total| {
            if done > total / 2 {
                std::fs::write(file, "").unwrap();
            }
            ControlFlow::Continue(())
        };
        let output = folder.path().join("out.gguf");
        let outcome =
            convert(&Checkpoint::open(source).unwrap(), &output, Quantization::F16, truncate_halfway);
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(&format!("cannot read {}: it was changed", file.display())), "{message}");
        assert!(!output.exists());
    }
}

#[test]
fn an_embedding_model_keeps_its_eos_and_pooling() {
    let cases: [(&str, &str, Value); 2] = [
        ("mean", "qwen3.pooling_type", 1_u32.into()),
        ("max", "sentence_transformers.pooling_mode", "max".into()),
    ];
    for (mode, key, value) in cases {
        let folder = copy("qwen3", |_| ());
        std::fs::create_dir(folder.path().join("1_Pooling")).unwrap();
        write(&folder, "1_Pooling/config.json", json!({ "pooling_mode": mode }));
        write(
            &folder,
            "modules.json",
            json!([{ "type": "sentence_transformers.models.Pooling", "path": "1_Pooling" }]),
        );
        write(
            &folder,
            "tokenizer_config.json",
            json!({ "eos_token": "<|endoftext|>", "add_eos_token": true }),
        );
        let file = converted(&Checkpoint::open(&folder).unwrap(), Quantization::F16);
        assert_eq!(file.metadata.get(key).unwrap(), Some(&value));
        assert_eq!(file.checkpoint().tokenizer().unwrap().with_eos(vec![7]), [7, 1]);
    }
}
