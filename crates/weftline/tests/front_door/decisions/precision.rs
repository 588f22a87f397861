//! Decisions are exact by default, beside fast generation on the same model.

use weftline::decide::{EmbedRequest, Question, Request};
use weftline::{BackendKind, Event, Format, Model, Precision};

use super::assert_close;
use crate::support::{TEMPLATE, greedy, tiny_path};

const TEXT: &str = "The parcel arrived crushed, and the lamp inside it is in pieces.";

fn quantized(precision: Option<Precision>) -> Model {
    let mut builder = Model::builder().backend(BackendKind::Cpu).threads(1).quantize(Format::Q8_0);
    if let Some(precision) = precision {
        builder = builder.precision(precision);
    }
    builder.chat_template(TEMPLATE).context(1024).open(tiny_path("llama")).unwrap()
}

/// The log-probabilities of a generation, then an embedding and a decision about the same text. The generation
/// comes first, so that the others would show it if they reused its KV cache.
fn results(model: &Model) -> [Vec<f64>; 3] {
    let events = greedy(model.complete(TEXT), 4).log_probs(0).stream().unwrap();
    let generated = events.filter_map(|event| match event.unwrap() {
        Event::Token(token) => Some(f64::from(token.log_probs?.chosen)),
        _ => None,
    });
    let generated = generated.collect();
    let embedding = model.embed(&EmbedRequest::new([TEXT])).unwrap().vectors.remove(0);
    let request = Request::new(TEXT)
        .question("a", Question::yes_no("Broken?"))
        .question("b", Question::yes_no("Late?"));
    let answers = model.ask(&request).unwrap().answers;
    let probabilities = answers.iter().flat_map(|(_, answer)| answer.probabilities()).collect();
    [generated, embedding.into_iter().map(f64::from).collect(), probabilities]
}

#[test]
fn a_default_load_decides_like_an_exact_one_and_generates_like_a_fast_one() {
    let [default, exact, fast] =
        [None, Some(Precision::Exact), Some(Precision::Fast)].map(|p| results(&quantized(p)));
    for (exact, fast) in exact.iter().zip(&fast) {
        assert!(exact.iter().zip(fast).any(|(a, b)| (a - b).abs() > 1e-5), "{exact:?} is {fast:?}");
    }
    assert_close(&default[0], &fast[0], 1e-6);
    assert_close(&default[1], &exact[1], 1e-6);
    assert_close(&default[2], &exact[2], 1e-6);
}
