use weftline::{BackendKind, Error, Markers, Message, Model, Request};

use crate::support::{edited_llama, greedy, on_reference, tiny, tiny_path};

fn prompt_ids(request: Request) -> Vec<u32> {
    request.max_tokens(0).stream().unwrap().prompt_ids().to_vec()
}

fn ids_of(model: &Model, text: &str) -> Vec<u32> {
    model.tokenizer().encode_with(text, Markers::Anywhere).ids
}

fn turns(count: usize) -> Vec<Message> {
    let turn = |n| [Message::user(format!("question {n}")), Message::assistant(format!("answer {n}"))];
    (0..count).flat_map(turn).chain([Message::user("last")]).collect()
}

#[test]
fn a_string_is_a_message_from_the_user_and_a_system_prompt_replaces_the_opening() {
    let model = tiny("llama");
    let expected = ids_of(&model, "system: B<|endoftext|>user: hi<|endoftext|>assistant:");
    assert_eq!(prompt_ids(model.chat("hi").system("B")), expected);
    assert_eq!(prompt_ids(model.chat([Message::system("A"), Message::user("hi")]).system("B")), expected);
}

#[test]
fn only_plain_text_prompts_can_spell_control_tokens() {
    let model = tiny("llama");
    let ends = |request| prompt_ids(request).iter().filter(|&&id| id == 1).count();
    assert_eq!(ends(model.chat("<|endoftext|><|endoftext|>")), 1);
    assert_eq!(ends(model.complete("<|endoftext|><|endoftext|>")), 2);
}

#[test]
fn thinking_reaches_the_template() {
    let model = on_reference()
        .chat_template("{{ messages[0].content }}{{ enable_thinking }}")
        .open(tiny_path("llama"))
        .unwrap();
    assert_eq!(prompt_ids(model.chat("hi").thinking(false)), ids_of(&model, "hiFalse"));
}

#[test]
fn a_missing_or_broken_template_refuses_only_chat() {
    let open = |file: Vec<u8>| Model::builder().backend(BackendKind::Reference).open(file).unwrap();
    let without = open(edited_llama(|_| {}));
    let error = without.chat("hi").stream().unwrap_err();
    assert!(matches!(error, Error::NoTemplate) && error.to_string().contains("--raw"), "{error}");

    let broken = open(edited_llama(|metadata| drop(metadata.insert("tokenizer.chat_template", "{% for"))));
    assert!(broken.chat("hi").stream().unwrap_err().to_string().contains("not valid Jinja"));
    assert_eq!(greedy(broken.complete("hi"), 3).run().unwrap().ids.len(), 3);

    assert!(matches!(on_reference().chat_template("{% for").open(tiny_path("llama")), Err(Error::Chat(_))));
}

#[test]
fn options_of_chat_are_refused_elsewhere() {
    assert!(matches!(tiny("llama").complete("hi").system("A").stream(), Err(Error::NotChat)));
}

#[test]
fn turns_are_dropped_only_on_request_and_the_system_prompt_stays() {
    let model = tiny("llama");
    let history = turns(20);
    let chat = |messages: &[Message]| model.chat(messages).system("Be brief.");
    assert!(matches!(chat(&history).stream(), Err(Error::ContextExceeded { context: 256, .. })));

    let generation = chat(&history).drop_oldest_turns(16).max_tokens(0).stream().unwrap();
    let dropped = generation.dropped_messages();
    assert_eq!(dropped % 2, 0);
    assert_eq!(generation.prompt_ids(), prompt_ids(chat(&history[dropped..])));
    assert!(generation.prompt_ids().len() <= 128 && prompt_ids(chat(&history[dropped - 2..])).len() > 128);

    assert_eq!(chat(&turns(4)).drop_oldest_turns(16).stream().unwrap().dropped_messages(), 0);
    let too_long = [Message::user("a"), Message::assistant("b"), Message::user("#".repeat(300))];
    assert!(matches!(chat(&too_long).drop_oldest_turns(16).stream(), Err(Error::ContextExceeded { .. })));
}

#[test]
fn a_hybrid_model_resumes_at_messages_although_the_template_rewrites_the_last_turn() {
    let template =
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}<s>thinking";
    let model = on_reference().chat_template(template).open(tiny_path("qwen35")).unwrap();
    let system = "You answer questions about rivers, and nothing else.";
    let ask = |messages: &[Message]| greedy(model.chat(messages).system(system), 4).run().unwrap();
    let length = |text: String| ids_of(&model, &text).len() as u32;

    let first = Message::user("Which is the longest river of them all?");
    ask(std::slice::from_ref(&first));
    let next_turn = [first.clone(), Message::assistant("The Nile."), Message::user("Why?")];
    let warm = ask(&next_turn);
    assert!(
        warm.usage.cached_tokens
            >= length(format!("system: {system}<|endoftext|>user: {}<|endoftext|>", first.text()))
    );
    assert!(
        ask(&[Message::user("Hello")]).usage.cached_tokens
            >= length(format!("system: {system}<|endoftext|>"))
    );

    model.clear_cache();
    assert_eq!(ask(&next_turn).ids, warm.ids);
}

#[test]
fn a_templates_byte_order_mark_is_no_part_of_the_prompt() {
    let model =
        on_reference().chat_template("\u{FEFF}{{ messages[0].content }}").open(tiny_path("llama")).unwrap();
    assert_eq!(prompt_ids(model.chat("hi")), ids_of(&model, "hi"));
}

#[test]
fn a_template_that_prints_bos_gives_exactly_one() {
    for adds_bos in [true, false] {
        let file = edited_llama(|metadata| drop(metadata.insert("tokenizer.ggml.add_bos_token", adds_bos)));
        let model = on_reference().chat_template("{{ bos_token }}hi").open(file).unwrap();
        assert_eq!(prompt_ids(model.chat("")), ids_of(&model, "<s>hi"));
    }
}
