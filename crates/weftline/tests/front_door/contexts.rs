//! Cache types, endless mode, and what a long chat reuses.

use weftline::{CacheType, Error, Finish, Message, Model};

use crate::support::{greedy, on_reference, tiny_path};

#[test]
fn each_cache_type_is_near_the_exact_one_and_the_quantized_are_smaller() {
    let ids: Vec<u32> = (0..200).map(|index| 2 + index * index % 97).collect();
    let builder = |cache| on_reference().cache_type(cache);
    let logits = |cache| {
        builder(cache).open(tiny_path("llama")).unwrap().readout(&ids, &[199]).unwrap().logits.concat()
    };
    let exact = logits(CacheType::F32);
    let error = |cache| {
        let squares: f32 = logits(cache).iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / exact.iter().map(|x| x * x).sum::<f32>()).sqrt()
    };
    let [f16, q8, q4, tiered, basis] =
        [CacheType::F16, CacheType::Q8_0, CacheType::Q4_0, CacheType::Tiered, CacheType::Basis].map(error);
    assert!(0.0 < f16 && f16 < q8 && q8 < q4 && q4 < 0.3, "{f16} {q8} {q4}");
    assert!([tiered, basis].iter().all(|error| (f16..0.3).contains(error)), "{tiered} {basis}");

    let per_token = |cache| builder(cache).inspect(tiny_path("llama")).unwrap().memory().unwrap().per_token;
    // Two layers of keys and values, each two heads of 16 codes and a scale.
    assert_eq!([CacheType::Q8_0, CacheType::Q4_0].map(per_token), [8 * 18, 8 * 10]);
}

#[test]
fn an_endless_model_neither_refuses_nor_drops_nor_stops_at_its_context() {
    let model = on_reference().context(64).endless(true).open(tiny_path("llama")).unwrap();
    assert!(model.is_endless() && model.context() == 64);
    let history = [Message::user("#".repeat(100)), Message::assistant("b"), Message::user("c")];
    let generation = greedy(model.chat(history).drop_oldest_turns(16), 100).stream().unwrap();
    assert!(generation.dropped_messages() == 0 && generation.prompt_ids().len() > 100);
    let reply = generation.wait().unwrap();
    assert_eq!((reply.finish, reply.ids.len()), (Finish::Length, 100));

    let refused = on_reference().endless(true).cache_type(CacheType::Basis).open(tiny_path("llama"));
    assert!(matches!(refused, Err(Error::Model(_))));
}

#[test]
fn the_tenth_turn_evaluates_only_what_changed_and_answers_as_a_cold_model_does() {
    const TURNS: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}";
    // After the second opening the model reasons, which the next turn's prompt leaves out.
    for (architecture, opening) in ["llama", "qwen35"]
        .into_iter()
        .flat_map(|name| [(name, "assistant:"), (name, "assistant: <s>thinking")])
    {
        let open = || {
            let builder = on_reference().context(1024).chat_template(format!("{TURNS}{opening}"));
            builder.open(tiny_path(architecture)).unwrap()
        };
        let ask = |model: &Model, history: &[Message]| greedy(model.chat(history), 6).run().unwrap();
        let model = open();
        let mut history = vec![Message::user("Which is the longest river?")];
        for turn in 1..10 {
            ask(&model, &history);
            history.extend([
                Message::assistant(format!("answer {turn}")),
                Message::user(format!("and {turn}?")),
            ]);
        }
        let warm = ask(&model, &history);
        let cold = ask(&open(), &history);
        let changed = model.chat(&history[17..]).max_tokens(0).stream().unwrap().prompt_ids().len() as u32;
        let evaluated = warm.usage.prompt_tokens - warm.usage.cached_tokens;
        assert!(evaluated <= changed, "{architecture}, {opening}: {evaluated} of {changed}");
        assert_eq!((warm.ids, cold.usage.cached_tokens), (cold.ids, 0));
    }
}

#[test]
fn a_second_question_on_a_hybrid_resumes_at_the_documents_end_however_long_the_first_was() {
    for gap in ["\n\n", "\r\n\r\n"] {
        let open = || on_reference().context(2048).open(tiny_path("qwen35")).unwrap();
        let document = ["The river runs to the sea."; 40].join(gap);
        let ask = |model: &Model, question: &str| {
            greedy(model.chat(format!("{document}{gap}{question}\n")), 4).run().unwrap()
        };
        let model = open();
        let first = "Where does it run, and why? ".repeat(12);
        let long = ask(&model, &first).usage.prompt_tokens;
        let warm = ask(&model, "Is it wet?");
        let cold = ask(&open(), "Is it wet?");
        assert!(long > warm.usage.prompt_tokens + 64);
        assert!(warm.usage.prompt_tokens - warm.usage.cached_tokens < 32, "{:?}", warm.usage);
        assert_eq!(warm.ids, cold.ids);
    }
}
