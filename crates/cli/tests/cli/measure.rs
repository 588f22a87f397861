//! The commands that measure a model's outputs and speed.

use serde_json::{Value, json};

use crate::support::{Sandbox, as_saved, relative_error, rows, tiny};

fn commas(list: &Value) -> String {
    list.to_string().replace(['[', ']'], "")
}

#[test]
fn readout_matches_transformers_in_the_order_asked() {
    let expected: Value =
        serde_json::from_slice(&std::fs::read(tiny("llama/expected.json")).unwrap()).unwrap();
    assert_eq!(expected["positions"], json!([0, 1, 17, 40, 79]));
    let sandbox = Sandbox::new();
    for (flags, order, tolerance) in [
        ("--backend reference --at 40,0,40", &[3, 0, 3][..], 1e-4),
        ("--backend cpu -t 1", &[4], 1e-2),
        ("--backend gpu --device 0 --gpu-features minimal --cache-type f32", &[4], 1e-2),
    ] {
        let found =
            sandbox.run(&format!("readout llama.gguf {flags} --ids {}", commas(&expected["ids"]))).json();
        for key in ["logits", "hidden"] {
            let wanted: Vec<_> = order.iter().map(|&row| rows(&expected[key]).swap_remove(row)).collect();
            let error = relative_error(&rows(&found[key]), &wanted);
            assert!(error < tolerance, "{key}, {flags}: {error}");
        }
    }
}

#[test]
fn perplexity_is_the_loss_over_the_second_half_of_each_whole_chunk() {
    const TEXT: &str = "The river ran\nunder the old bridge and out to the sea.";
    let sandbox = Sandbox::new();
    let ids: Vec<usize> =
        serde_json::from_value(sandbox.call("tokenize llama.gguf", &[], TEXT).json()).unwrap();
    let mut losses = Vec::new();
    for chunk in ids.chunks_exact(16) {
        let line = format!(
            "readout llama.gguf --backend reference --at 8,9,10,11,12,13,14 --ids {}",
            commas(&json!(chunk))
        );
        for (logits, &next) in rows(&sandbox.run(&line).json()["logits"]).iter().zip(&chunk[9..]) {
            losses.push(logits.iter().map(|logit| logit.exp()).sum::<f64>().ln() - logits[next]);
        }
    }
    assert!(losses.len() >= 14);

    let assert_matches = |flags: &str, losses: &[f64]| {
        let found = sandbox
            .run(&format!("perplexity llama.gguf text -c 16 --backend reference --json {flags}"))
            .json();
        let wanted = (losses.iter().sum::<f64>() / losses.len() as f64).exp();
        assert!(
            (found["perplexity"].as_f64().unwrap() / wanted - 1.0).abs() < 1e-5,
            "{found} is not {wanted}"
        );
    };
    for saved in as_saved(&format!("{TEXT}\n")) {
        sandbox.write("text", saved);
        assert_matches("", &losses);
    }
    assert_matches("--decode", &losses);
    assert_matches("--chunks 1", &losses[..7]);
    sandbox.run("perplexity llama.gguf text --backend cpu").assert_fails(1, "fewer than one chunk of 512");
}

#[test]
fn bench_gives_the_median_of_each_part_that_it_is_asked_for() {
    let sandbox = Sandbox::new();
    let hybrid = tiny("qwen35/model.gguf");
    for (model, sizes, parts) in [
        ("llama.gguf", "", [true, true]),
        ("llama.gguf", "-p 0 -n 300 -d 40 --parallel 40", [false, true]),
        ("llama.gguf", "-p 9 -n 0", [true, false]),
        (&hybrid, "-p 20 -n 5 -d 33 --parallel 3", [true, true]),
    ] {
        let result =
            sandbox.call(&format!("bench --backend cpu -t 1 -r 3 --json {sizes}"), &[model], "").json();
        assert!(result["device"].as_str().unwrap().starts_with("CPU"));
        for (part, asked) in ["prefill", "decode"].into_iter().zip(parts) {
            let mut samples: Vec<f64> =
                serde_json::from_value(result[format!("{part}_samples")].clone()).unwrap();
            samples.sort_by(f64::total_cmp);
            assert_eq!(samples.len(), if asked { 3 } else { 0 });
            assert_eq!(result[format!("{part}_tps")].as_f64(), samples.get(1).copied());
        }
    }
}

#[test]
fn bandwidth_needs_no_model() {
    let result = Sandbox::new().run("bench --bandwidth --backend cpu --json").json();
    assert!(result["device"].is_string() && result["bandwidth_gbps"].as_f64().unwrap() > 0.0, "{result}");
}

#[test]
fn a_profile_accounts_for_the_weights_of_a_decode_step() {
    let sandbox = Sandbox::new();
    let result = sandbox.run("bench llama.gguf --backend gpu --profile -p 0 -n 8 -r 1 --json").json();
    let kernels = result["profile"]["decode"].as_array().unwrap();
    let total = |key: &str| kernels.iter().map(|kernel| kernel[key].as_f64().unwrap()).sum::<f64>();
    // The matrices but for the embedding are 159,744 bytes, and all weights 197,920.
    assert!((159_744.0..=197_920.0).contains(&total("bytes")), "{result}");
    assert!(total("microseconds") > 0.0 && total("byte_floor_microseconds") > 0.0);
    sandbox.run("bench llama.gguf --backend cpu --profile").assert_fails(1, "--backend gpu");
}

#[test]
fn devices_lists_the_adapters_that_can_be_named() {
    let sandbox = Sandbox::new();
    let first = &sandbox.run("devices --json").json()[0];
    let name = first["name"].as_str().unwrap();
    assert!(sandbox.run("devices").text().starts_with(&format!("0: {name}")));
    let inspection = sandbox.call("inspect llama.gguf --json --device", &[name], "").json();
    assert!(inspection["device"].as_str().unwrap().contains(name));
}
