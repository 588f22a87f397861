//! A missing key takes its family's default, and a key that changes the maths is applied or refused.

use weftline_gguf::Value;

use crate::models_support::{Answers, Edit, Stored, error_against, exact, reference, refusal};

/// Asserts that `model` computes what `transformers` does for the tiny model `name`.
#[track_caller]
pub fn assert_matches(name: &str, model: &Edit) {
    let error = error_against(name, &model.checkpoint());
    assert!(error < 1e-4, "{name} is off by {error}");
}

#[track_caller]
fn assert_refused(model: &Edit, key: &str) {
    let message = refusal(&model.checkpoint());
    assert!(message.contains(key), "{message}");
}

/// How far two models are apart, on the tokens of the tiny model `name`.
pub fn distance(name: &str, a: &Edit, b: &Edit) -> f64 {
    let answer = |model: &Edit| reference(&model.checkpoint(), exact(), &Answers::of(name));
    answer(a).error(&answer(b))
}

#[test]
fn a_gemma3_from_llama_cpp_means_what_it_says() {
    assert_matches("gemma3", &Edit::of("gemma3").set("gemma3.context_length", 131_072_u32));

    let mut expected = Answers::of("gemma3");
    for logit in expected.logits.iter_mut().flatten() {
        *logit = 2.0 * (*logit / 2.0).tanh();
    }
    let capped = Edit::of("gemma3").set("gemma3.final_logit_softcapping", 2_f32);
    assert!(reference(&capped.checkpoint(), exact(), &expected).error(&expected) < 1e-4);
}

#[test]
fn yarn_keeps_its_gain_whatever_yarn_attn_factor_says() {
    assert_matches(
        "qwen2-yarn",
        &Edit::of("qwen2-yarn").set("qwen2.rope.scaling.yarn_attn_factor", 0.878_f32),
    );
}

#[test]
fn yarn_infers_a_missing_key_only_where_its_value_is_known() {
    const ORIGINAL: &str = "qwen2.rope.scaling.original_context_length";
    assert_matches("qwen2-yarn", &Edit::of("qwen2-yarn").without("qwen2.rope.scaling.factor"));
    assert_refused(&Edit::of("qwen2-yarn").without(ORIGINAL), ORIGINAL);
    for context in [32_768_u32, 131_072] {
        let stated = Edit::of("qwen2-yarn").set("qwen2.context_length", context).set(ORIGINAL, 32_768_u32);
        assert_eq!(distance("qwen2-yarn", &stated, &stated.clone().without(ORIGINAL)), 0.0);
    }
}

#[test]
fn a_missing_rope_base_is_that_of_the_family() {
    // Each of these was made with the default of `transformers`.
    for name in ["gemma3", "gemma4", "granite", "lfm2", "phi3", "qwen2", "qwen3", "qwen35", "smollm3"] {
        assert_matches(name, &Edit::of(name).without(&format!("{name}.rope.freq_base")));
    }
    assert_matches("llama-experts", &Edit::of("llama-experts").without("llama.rope.freq_base"));
    assert_matches("llama-biases", &Edit::of("llama-biases").without("llama.rope.freq_base"));
}

#[test]
fn a_missing_key_with_no_sure_default_is_refused() {
    let keys = [
        "gemma4.attention.sliding_window",
        "gemma4.attention.sliding_window_pattern",
        "granite.attention.scale",
        "mistral3.rope.freq_base",
        "qwen35.rope.dimension_count",
    ];
    for key in keys {
        let (name, _) = key.split_once('.').unwrap();
        assert_refused(&Edit::of(name).without(key), key);
    }
    let mut gemma4 = Edit::of("gemma4");
    gemma4.take("rope_freqs.weight");
    assert_refused(&gemma4, "rope_freqs.weight");
}

#[test]
fn a_sliding_window_is_applied_or_refused() {
    let with_window =
        |name: &str, size: u32| Edit::of(name).set(&format!("{name}.attention.sliding_window"), size);
    for name in ["lfm2", "llama", "mistral3", "qwen3moe"] {
        // Position 8 still sees the first token through a window of 9, and position 9 does not.
        let at = |model: &Edit, position| {
            let asked = Answers { positions: vec![position], ..Answers::of(name) };
            reference(&model.checkpoint(), exact(), &asked)
        };
        let full = Edit::of(name);
        let windowed = with_window(name, 9);
        assert!(at(&windowed, 8).error(&at(&full, 8)) < 1e-6, "{name}");
        assert!(at(&windowed, 9).error(&at(&full, 9)) > 1e-3, "{name}");

        let pattern = format!("{name}.attention.sliding_window_pattern");
        assert_refused(&windowed.set(&pattern, 2_u32), &pattern);
    }
    for name in ["granite", "qwen2", "qwen3", "qwen35", "smollm3"] {
        assert_refused(&with_window(name, 9), &format!("`{name}.attention.sliding_window` = 9"));
        assert_matches(name, &with_window(name, 0));
        assert_matches(name, &with_window(name, 256));
    }
}

#[test]
fn an_attention_scale_is_applied_in_any_architecture() {
    for (name, head_key) in [("qwen3", "key_length"), ("deepseek2", "key_length_mla")] {
        let model = Edit::of(name);
        let head_dim: u32 = model.metadata.require(&format!("{name}.attention.{head_key}")).unwrap();
        let scaled = |scale: f32| model.clone().set(&format!("{name}.attention.scale"), scale);
        assert_matches(name, &scaled((head_dim as f32).sqrt().recip()));
        assert!(distance(name, &scaled(1.0), &model) > 1e-2, "{name}");
    }
}

#[test]
fn keys_of_other_families_are_refused_unless_they_change_nothing() {
    let cases: [(&str, Value, Value); 9] = [
        ("attention.rope_pattern", vec![true, false].into(), vec![true, true].into()),
        ("attention.shared_kv_layers", 1_u32.into(), 0_u32.into()),
        ("attention.temperature_scale", 0.1_f32.into(), 0_f32.into()),
        ("embedding_scale", 12_f32.into(), 1_f32.into()),
        ("hidden_activation", "relu".into(), "silu".into()),
        ("logit_scale", 8_f32.into(), 1_f32.into()),
        ("residual_scale", 0.22_f32.into(), 0_f32.into()),
        ("rope.scaling.extrapolation_factor", 0.5_f32.into(), 1_f32.into()),
        ("rope.scaling.yarn_truncate", false.into(), true.into()),
    ];
    for (key, changing, neutral) in cases {
        let key = format!("llama.{key}");
        assert_refused(&Edit::of("llama").set(&key, changing), &key);
        assert_matches("llama", &Edit::of("llama").set(&key, neutral));
    }
}

/// Qwen1.5's files have this key, although the architecture has no parallel residual.
#[test]
fn use_parallel_residual_is_ignored() {
    let model = Edit::of("qwen2").set("qwen2.use_parallel_residual", true).checkpoint();
    assert!(crate::models_support::error_against("qwen2", &model) < 1e-4);
}

#[test]
fn inkling_routes_by_sigmoids_and_loops_over_whole_blocks() {
    const GATING: &str = "inkling2.expert_gating_func";
    assert_matches("inkling2", &Edit::of("inkling2").without(GATING));
    assert_refused(&Edit::of("inkling2").set(GATING, 1_u32), GATING);
    for (key, value) in
        [("start", 0_u32), ("start", 1), ("end", 5), ("end", 8), ("count", 0), ("count", 5000)]
    {
        let key = format!("inkling2_loop.loop.{key}");
        assert_refused(&Edit::of("inkling2_loop").set(&key, value), &key);
    }
    let one_pass = Edit::of("inkling2_loop").set("inkling2_loop.loop.count", 1_u32);
    assert!(distance("inkling2_loop", &one_pass, &Edit::of("inkling2_loop")) > 1e-2);
}

#[test]
fn deepseek2_is_refused_unless_it_routes_and_rotates_as_glm_does() {
    const GATING: &str = "deepseek2.expert_gating_func";
    let mut unnamed = Edit::of("deepseek2").without(GATING);
    assert_matches("deepseek2", &unnamed);
    unnamed.tensors.retain(|tensor| !tensor.name.ends_with("exp_probs_b.bias"));
    assert_refused(&unnamed, GATING);

    let cases: [(&str, Value, &str); 5] = [
        ("expert_gating_func", 1_u32.into(), GATING),
        ("expert_group_count", 2_u32.into(), "expert_group_count"),
        ("rope.dimension_count", 7_u32.into(), "even"),
        ("rope.scaling.factor", 40_f32.into(), "RoPE scaling"),
        ("rope.scaling.type", "yarn".into(), "RoPE scaling"),
    ];
    for (key, value, cause) in cases {
        assert_refused(&Edit::of("deepseek2").set(&format!("deepseek2.{key}"), value), cause);
    }
}

#[test]
fn a_layer_of_nemotron_may_have_fewer_experts_than_the_model() {
    const BIAS: &str = "blk.1.exp_probs_b.bias";
    let mut pruned = Edit::of("nemotron_h_moe");
    let mut never_chosen = pruned.clone();
    let mut bias = never_chosen.take(BIAS).values();
    let experts = bias.len();
    bias[experts - 1] = -100.0;
    never_chosen.tensors.push(Stored::floats(BIAS, &[experts as u64], &bias));

    for name in ["exp_probs_b.bias", "ffn_gate_inp.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"] {
        let mut tensor = pruned.take(&format!("blk.1.{name}"));
        tensor.bytes.truncate(tensor.bytes.len() / experts * (experts - 1));
        *tensor.dims.last_mut().unwrap() -= 1;
        pruned.tensors.push(tensor);
    }
    assert!(distance("nemotron_h_moe", &pruned, &never_chosen) < 1e-6);
}
