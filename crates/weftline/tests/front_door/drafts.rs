use std::path::PathBuf;

use weftline::gguf::Value;
use weftline::{Builder, Speculate};

use crate::support::{edited_llama, on_reference, tiny_folder, tiny_path};

fn dspark() -> PathBuf {
    tiny_folder("../dspark/draft.gguf")
}

#[test]
fn every_draft_is_used_and_counted_and_none_changes_the_reply() {
    // Whatever comes next has occurred in this prompt, so a lookup has something to offer.
    let prompt: Vec<u32> = (0..288).chain([5, 6, 7, 8]).collect();
    let reply = |builder: Builder| {
        let model = builder.context(512).open(tiny_path("llama")).unwrap();
        let request = model.generate(&prompt[..]).max_tokens(32).ignore_end_tokens(true);
        request.seed(1).run().unwrap()
    };
    let plain = reply(on_reference());
    let with = |builder: Builder, when| {
        let drafted = reply(builder.speculate(when));
        assert_eq!(drafted.ids, plain.ids);
        drafted.usage.speculation
    };
    assert!(with(on_reference().draft_lookup(), Speculate::On).rounds > 0);
    assert!(with(on_reference().draft_model(dspark()), Speculate::On).rounds > 0);
    // The folder is the same model, with the same tokens in another form.
    assert!(with(on_reference().draft_model(tiny_folder("llama/hf")), Speculate::On).acceptance() > 0.8);
    assert_eq!(with(on_reference().draft_model(dspark()), Speculate::Off).rounds, 0);
}

#[test]
fn the_estimate_counts_the_draft() {
    let weights = |builder: Builder| builder.inspect(tiny_path("llama")).unwrap().memory().unwrap().weights;
    let alone = weights(on_reference());
    assert_eq!(weights(on_reference().draft_model(tiny_path("llama"))), 2 * alone);
    assert!(weights(on_reference().draft_model(dspark())) > alone);
    assert_eq!(weights(on_reference().draft_model(dspark()).draft_lookup()), alone);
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
