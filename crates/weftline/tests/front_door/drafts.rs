use std::path::PathBuf;

use weftline::gguf::Value;
use weftline::{Builder, Speculate, Speculation};

use crate::support::{edited_llama, on_reference, tiny_folder, tiny_path};

fn dspark() -> PathBuf {
    tiny_folder("../dspark/draft.gguf")
}

/// Checks that a sampled reply is the one without a draft. `bias` favours the three tokens of the prompt.
fn speculation(builder: Builder, when: Speculate, bias: f32) -> Speculation {
    let reply = |builder: Builder| {
        let request = builder.open(tiny_path("llama")).unwrap().generate([5, 6, 7].repeat(4));
        let request = request.sampling(|settings| settings.bias.extend([5, 6, 7].map(|id| (id, bias))));
        request.max_tokens(32).ignore_eos(true).seed(1).run().unwrap()
    };
    let drafted = reply(builder.speculate(when));
    assert_eq!(drafted.ids, reply(on_reference()).ids);
    assert!(!drafted.usage.decode.is_zero(), "rounds count as decoding");
    drafted.usage.speculation
}

#[test]
fn every_draft_is_used_and_counted_and_none_changes_the_reply() {
    assert!(speculation(on_reference().draft_lookup(), Speculate::On, 20.0).rounds > 0);
    assert!(speculation(on_reference().draft_model(dspark()), Speculate::On, 0.0).rounds > 0);
    assert_eq!(speculation(on_reference().draft_model(dspark()), Speculate::Off, 0.0).rounds, 0);
    // The safetensors checkpoint is the same model, with the same tokenizer in another form.
    let twin = speculation(on_reference().draft_model(tiny_folder("llama/hf")), Speculate::On, 0.0);
    assert!(twin.acceptance() > 0.8, "{twin:?}");
}

#[test]
fn the_estimate_counts_the_draft() {
    let weights = |builder: Builder| builder.inspect(tiny_path("llama")).unwrap().memory().unwrap().weights;
    let alone = weights(on_reference());
    assert_eq!(weights(on_reference().draft_model(tiny_path("llama"))), 2 * alone);
    assert!(weights(on_reference().draft_model(dspark())) > alone);
    assert_eq!(weights(on_reference().draft_model(dspark()).draft_lookup()), alone);
    assert_eq!(weights(on_reference().draft_model(dspark()).speculate(Speculate::Off)), alone);
}

#[test]
fn a_draft_that_does_not_fit_is_refused_by_name() {
    let swapped = edited_llama(|metadata| {
        let mut tokens = metadata.require::<&[String]>("tokenizer.ggml.tokens").unwrap().to_vec();
        tokens.swap(73, 74);
        metadata.insert("tokenizer.ggml.tokens", Value::from(tokens));
    });
    let cases: [(&dyn Fn() -> Builder, _); 4] = [
        (&|| on_reference().draft_model(swapped.clone()), r#"token 73 is "i", and in the model's "h""#),
        (&|| on_reference().draft_model(b"<html>".to_vec()), "in the draft: "),
        (&|| on_reference().draft_model("missing.gguf"), "missing.gguf"),
        (&|| on_reference().speculate(Speculate::On), "no draft"),
    ];
    for (builder, cause) in cases {
        let inspected = builder().inspect(tiny_path("llama")).and_then(|inspection| inspection.memory());
        for error in [inspected.unwrap_err(), builder().open(tiny_path("llama")).unwrap_err()] {
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
