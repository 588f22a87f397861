use futures_lite::StreamExt;
use serde_json::{Value, json};
use weftline::decide::{EmbedRequest, Method, Question, Request, wait};
use weftline::{BackendKind, Format, Model};

use super::{ask, assert_close, builder, tiny, with_heads};
use crate::support::tiny_path;

const STATES: [&str; 3] = [
    "The parcel arrived crushed and the lamp inside is in pieces. Nobody answers the phone.",
    "The parcel",
    "",
];

fn questions() -> Vec<(&'static str, Question)> {
    vec![
        ("damaged", Question::yes_no("Was it damaged?").method(Method::Both)),
        ("late", Question::yes_no("Was it late?")),
        ("remedy", Question::choice("What now?", ["refund", "refund all", "no"]).method(Method::Both)),
        ("anger", Question::score("How upset?", ["calm", "cross", "wild"]).method(Method::Both)),
    ]
}

/// Every number in an answer, the raw ones too: probabilities near 0 or 1 would agree regardless.
fn numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Object(fields) => fields.values().flat_map(numbers).collect(),
        other => other.as_f64().into_iter().collect(),
    }
}

fn assert_shared_equals_separate(model: &Model) {
    let decider = with_heads(model);
    let request = |state: &str, questions: Vec<(&str, Question)>| {
        questions
            .into_iter()
            .fold(Request::new(state), |request, (id, question)| request.question(id, question))
    };
    let alone = |state, (id, question)| {
        model.clear_cache();
        (id, numbers(&json!(ask(&decider, &request(state, vec![(id, question)])).answers[id])))
    };
    let separate = STATES.map(|state| questions().into_iter().map(|q| alone(state, q)).collect::<Vec<_>>());
    for ((id, first), (_, second)) in separate[0].iter().zip(&separate[1]) {
        assert!(first.iter().zip(second).any(|(a, b)| (a - b).abs() > 0.02), "the state must matter to {id}");
    }

    for order in [[0, 1, 2], [2, 0, 1]] {
        let mut questions = questions();
        questions.rotate_left(order[0]);
        let requests = order.map(|state| request(STATES[state], questions.clone()));
        let responses: Vec<_> = wait(decider.ask_all(requests).try_collect()).unwrap();
        for (state, response) in order.into_iter().zip(responses) {
            assert!(response.answers.iter().map(|(id, _)| id).eq(questions.iter().map(|&(id, _)| id)));
            for (id, expected) in &separate[state] {
                assert_close(&numbers(&json!(response.answers[id])), expected, 0.01);
            }
        }
    }
}

#[test]
fn shared_and_separate_evaluation_agree_on_dense_and_hybrid_models() {
    for architecture in ["llama", "qwen35", "lfm2"] {
        assert_shared_equals_separate(&tiny(architecture));
    }
}

#[test]
fn they_agree_with_quantized_weights_too() {
    for (architecture, format) in
        [("llama", Format::Q4_0), ("qwen35", Format::Q8_0), ("qwen35", Format::Q4_0)]
    {
        let model = builder().quantize(format).open(tiny_path(architecture)).unwrap();
        assert_eq!(model.decider().info().weight_format, format.to_string().to_lowercase());
        assert_shared_equals_separate(&model);
    }
}

#[test]
fn ten_questions_evaluate_their_state_once() {
    for architecture in ["llama", "qwen35"] {
        let evaluated = |count: usize| {
            let model = builder().context(4096).cache_budget(0).open(tiny_path(architecture)).unwrap();
            let mut request = Request::new("z".repeat(1500));
            for index in 0..count {
                request = request.question(index.to_string(), Question::yes_no(format!("{index}?")));
            }
            let counted = model.ask(&request).unwrap().usage.input_tokens;
            // Statistics are those of the last step, and this waits for one more.
            model.readout(&[5], &[0]).unwrap();
            assert!((1500..1500 + 40 * count + 20).contains(&counted), "{counted}");
            model.stats().prompt_tokens - model.stats().cached_tokens
        };
        let one = evaluated(1);
        let ten = evaluated(10);
        assert!(2 * ten < 3 * one && one < 1600, "{architecture}: {ten} against {one}");
    }
}

#[test]
fn labels_that_begin_alike_get_their_own_probabilities() {
    let model = builder().backend(BackendKind::Reference).open(tiny_path("llama")).unwrap();
    // Digits have no other case, and each is a token.
    let request = Request::new("A text").question("q", Question::choice("Which?", ["12", "13", "123", "4"]));
    let prompt = model.decider().prompts(&request).unwrap()["q"].clone();
    let probability = |reply: &str| {
        let ids = [prompt.ids.clone(), model.tokenizer().encode(reply)].concat();
        let positions: Vec<u32> = (prompt.ids.len() as u32 - 1..ids.len() as u32 - 1).collect();
        let rows = model.readout(&ids, &positions).unwrap().logits;
        let share = |(row, &id): (&Vec<f32>, &u32)| {
            f64::from(row[id as usize]).exp() / row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>()
        };
        rows.iter().zip(&ids[prompt.ids.len()..]).map(share).product::<f64>()
    };
    let longest = probability(" 123");
    let masses =
        [probability(" 12") - longest, probability(" 13"), longest, probability(" 4") + probability("4")];
    let total: f64 = masses.iter().sum();

    let answer = &model.ask(&request).unwrap().answers["q"];
    let logs = |values: &[f64]| values.iter().map(|value| value.ln()).collect::<Vec<_>>();
    assert_close(&logs(&answer.probabilities()), &logs(&masses.map(|mass| mass / total)), 1e-4);
    assert_close(&[answer.label_mass.unwrap() / total], &[1.0], 1e-4);
}

#[test]
fn a_decider_outlives_its_model_and_warns_of_low_label_mass() {
    let decider = tiny("llama").decider();
    let response = ask(&decider, &Request::new("A text").question("q", Question::yes_no("Is it?")));
    assert!(
        matches!(&response.warnings[..], [only] if only.contains("questions.q") && only.contains("label_mass"))
    );
}

#[test]
fn a_call_never_fills_a_short_queue_by_itself() {
    let model = builder().parallel(2).queue(0).open(tiny_path("llama")).unwrap();
    let request = (0..3).fold(Request::new("A lamp"), |request, id| {
        request.question(id.to_string(), Question::yes_no("Is it?"))
    });
    let responses: Vec<_> = wait(model.decider().ask_all(vec![request; 3]).collect());
    assert!(responses.iter().all(Result::is_ok), "{responses:?}");
    assert_eq!(model.embed(&EmbedRequest::new(["a lamp"; 40])).unwrap().vectors.len(), 40);
}
