//! Templates and requests that ask for too much are refused within the memory cap.

use serde_json::{Value, json};
use weftline_chat::{ChatRequest, Message, Template, Tool, ToolCall, ToolChoice, Turn};
use weftline_testkit::{assert_refused, capped, peak_bytes};

use crate::{hello, printing, render, tokenizer};

/// Makes `ns.x` anew `times` times, and then prints `result`.
fn grown(start: &str, step: &str, times: u32, result: &str) -> String {
    let grow = format!("{{% for _ in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}");
    format!("{{% set ns = namespace(x={start}) %}}{grow}{{{{ {result} }}}}")
}

/// Works out `expression` ten billion times, where `text` and `list` are large and `other` equals `list`.
fn repeated(expression: &str) -> String {
    let values = "{% set text = 'é' * 2000000 %}{% set list = [text] * 7 + [1] * 99999 %}\
        {% set other = [text ~ ''] * 7 + [1] * 99999 %}{% set turns = range(99999) %}";
    let loops = "{% for _ in turns %}{% for _ in turns %}";
    format!("{values}{loops}{{% set _ = {expression} %}}{{% endfor %}}{{% endfor %}}")
}

fn assert_all_refused<S: AsRef<str>>(expected: &str, sources: impl IntoIterator<Item = S>) {
    for source in sources {
        println!("{:.300}", source.as_ref());
        assert_refused(expected, || render(source.as_ref(), &hello()));
    }
}

#[test]
fn no_value_grows_too_large() {
    let steps =
        ["ns.x ~ ns.x", "ns.x + ns.x", "ns.x * 2", "[ns.x, ns.x]", "{1: ns.x, 2: ns.x}", "[ns.x] | tojson"];
    assert_all_refused("over the limit of 33554432", steps.map(|step| grown(r"'\\' * 99999", step, 60, "1")));
    #[rustfmt::skip]
    assert_all_refused("over the limit of 33554432", [
        "{{ 'a' * 10 ** 8 }}",
        "{{ (['a long, constant text'] * 99999999) ~ '' }}",
        "{{ 99999999 * [1] == 99999999 * [1] }}",
        "{{ ([1e308] * 999999) | join }}",
        "{{ ([[[[1]]]] * 99999) | tojson(indent=64) }}",
        "{% set x %}{% for _ in range(999) %}{{ 'a' * 39999 }}{% endfor %}{% endset %}",
        "{% set ns = namespace() %}{% set ns.a = 'a' * 20000000 %}{% set ns.b = ns.a %}{{ ns }}",
    ]);
}

#[test]
fn no_value_grows_too_deep() {
    let steps = [
        "[ns.x]",
        "(ns.x,)",
        "{'a': ns.x}",
        "dict(a=ns.x)",
        "ns.x | batch(1)",
        "ns.x | zip",
        "ns.x | groupby('a')",
    ];
    assert_all_refused("levels deep", steps.map(|step| grown("[1]", step, 99_999, "1")));
    #[rustfmt::skip]
    assert_all_refused("inside another value", [
        grown("1", "ns", 1, "ns"), grown("1", "[ns]", 1, "ns"), grown("1", "namespace(x=ns.x)", 99_999, "1"),
        grown("1", "loop", 1, "1"), grown("1", "loop.changed(loop)", 1, "1"), grown("1", "loop.cycle(a=ns)", 1, "1"),
    ]);
    // Each of these is lazy, and would keep hold of the value before it.
    for step in ["ns.x[:]", "ns.x * 1", "ns.x + []", "ns.x | reverse", "ns.x | map('reverse')"] {
        assert_eq!(render(&grown("[[1]]", step, 50_000, "ns.x"), &hello()).unwrap(), "[[1]]");
    }
}

#[test]
fn work_is_paid_for_before_it_is_done() {
    #[rustfmt::skip]
    assert_all_refused("steps", [
        "1", "text[-1]", "text[-1:]", "text is lower", "text == other[0]", "list == other", "1 < 2 < list < other",
        "list[99999:][:0]", "{text: 1} | length", "{}[list]", "list in {}", "other[0] in list", "list.count(2)",
        "text.strip('a' * 999999 ~ 'é')", "[text] | map('trim', 'a' * 999999 ~ 'é')", "(text * 7).split('')",
        "list | min", "list | select('in', [2] * 99999)", "([1] * 999) | sort(attribute='a,' * 999999)",
        "([[1]] * 99999) | sum(start=[])", "[1] | slice(7000000)", "[1] | batch(9999999999, 1)",
        "'{:999999999}'.format(1)", "'{:}>999999999}'.format(1)", "('{0}' * 9999).format(text)",
        "'%.999999999f' | format(1)", "text.replace('', text)", "text | replace('é', text)", "text.join(turns)",
    ].map(repeated));
    #[rustfmt::skip]
    assert_all_refused("steps", [
        "{% set x %}{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}{% endset %}",
        "{% set x = 'é' * 9999999 %}{% for a in range(99999) %}{% for b in x %}{% break %}{% endfor %}{% endfor %}",
    ]);
}

#[test]
fn a_template_cannot_break_the_interpreter() {
    let unordered = "{% set ns = namespace(x=[]) %}{% for n in range(99) %}\
        {% set ns.x = ns.x + [{'a': {'b': n * 37 % 11}} if n % 3 else {}] %}{% endfor %}{{ ns.x | sort(attribute='a.b') }}";
    #[rustfmt::skip]
    let cases = [
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion"),
        ("{% for a in [1] recursive %}{{ 1 ~ loop([]) }}{% endfor %}", "cannot be called this way"),
        ("{% for a in [1] %}{% with %}{% break %}{% endwith %}{% endfor %}", "cannot leave"),
        ("{% for a in [1] %}{% set b %}{% continue %}{% endset %}{% endfor %}", "cannot leave"),
        ("{% for a in [1] %}{{ loop.cycle() }}{% endfor %}", "nothing to cycle"),
        (unordered, "undefined"),
        ("{% include 'chat template' %}", "stands alone"),
        ("{{ [[]] | map('@filter', 'list') }}", "cannot apply"),
        ("{{ [] | chain([]) }}", "unknown filter: chain"),
        ("{{ 'a' * 2000000 }}", "printed 2000000 bytes"),
        ("{{ 'a' | indent(99999999999) }}", "1024 spaces"),
        ("{{ ('\n' * 99999) | indent(width=999, blank=true) }}", "1024 spaces"),
        ("{{ [[1]] | tojson(indent=' ' * 99) }}", "64 bytes"),
        ("{{ strftime_now('%200Y' * 99) }}", "256 bytes"),
        (&format!("{{{{ {} }}}}", "a".repeat(257)), "256 bytes"),
        (&"a".repeat((256 << 10) + 1), "has 262145 bytes"),
    ];
    cases.into_iter().for_each(|(source, expected)| assert_all_refused(expected, [source]));
}

#[test]
fn no_chain_overflows_the_stack() {
    let links =
        ["+x", ".a", "|trim", " and x", "()", "[0]", " if x", " if x else x", " is odd", "~'a'", "*1"];
    let mut chains = links.map(|link| ("{{ x", link, " }}")).to_vec();
    chains.extend([("{{ ", "-", "1 }}"), ("{{ ", "not ", "1 }}"), ("{% for ", "(", "a in x %}")]);
    chains.push(("{% if x %}", "{%- elif x %}", "{% endif %}"));
    chains.push(("{% raw %} endraw {# {% endraw %}{{ ", "-", "1 }}"));
    for (start, link, end) in chains {
        let compile = |count| Template::new(&[start, &link.repeat(count), end].concat());
        assert_refused("over 400", || compile(20_000));
        // The longest that is let through must be safe.
        let is_let_through = |&count: &usize| !compile(count).is_err_and(|it| it.to_string().contains("400"));
        assert!((1..=400).rev().find(is_let_through) >= Some(99), "{link}");
    }
}

#[test]
fn a_long_conversation_gets_more_steps_but_not_without_end() {
    let source = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}";
    let of_length = |count| render(source, &ChatRequest::new(vec![Message::user(""); count]));
    of_length(2100).unwrap();
    assert_refused("limit of 20000000 steps", || of_length(10_000));
}

#[test]
fn a_long_conversation_gets_no_more_memory() {
    let request = ChatRequest::new(vec![Message::user(""); 3000]);
    let in_loop = |body: &str| format!("{{% for _ in range(99999) %}}{body}{{% endfor %}}");
    let sources = [
        in_loop(&"a".repeat(200_000)),
        in_loop("{{ 'a' * 99999 }}"),
        format!("{{% set text %}}{}{{% endset %}}", in_loop(&"a".repeat(200_000))),
        (0..60).map(|index| format!("{{% set text{index} = 'a' * 20000000 %}}")).collect(),
        "{{ ('a' * 34000).replace('a', 'b' * 34000) }}".to_owned(),
        "{{ '{:300000000}'.format(1) }}".to_owned(),
    ];
    for source in sources {
        assert_refused("over 268435456 bytes of memory", || render(&source, &request));
    }
}

#[test]
fn a_request_does_not_compile_the_template() {
    // Compiling copies the source, so it would show as memory.
    let source = "{% if false %}{{ 1 }}{% endif %}".repeat(8000) + "<s>";
    let template = printing(&source);
    let tokenizer = tokenizer(&[], false);
    let request = ChatRequest::new([Message::system("Be brief"), Message::user("What is <s>?")]);
    let (ids, peak) = peak_bytes(|| template.turn(&request, None, &tokenizer)?.prompt.encode(&tokenizer));
    assert!(!ids.unwrap().is_empty());
    assert!(peak < source.len() / 2, "a request took {peak} bytes");
}

#[test]
fn a_long_request_may_make_a_long_prompt() {
    let request = ChatRequest::new([Message::user("a".repeat(8 << 20))]);
    let printed = capped(|| render("{{ messages[0].content | trim | tojson | string }}", &request));
    assert_eq!(printed.unwrap().len(), (8 << 20) + 2);
}

#[test]
fn a_template_with_too_many_marked_literals_is_not_searched() {
    let source = "{{ '<s>' in messages[0].content }}".repeat(513) + "<s>";
    let prompt = Template::new(&source).unwrap().render(&ChatRequest::new([Message::user("<s>")])).unwrap();
    assert_refused("quotes the model's special tokens", || prompt.encode(&tokenizer(&[], false)));
}

#[test]
fn the_search_for_quoted_markers_has_one_supply_of_steps() {
    let encode = |padding: usize| {
        let source = "{{ '<s>' in messages[0].content }}".repeat(40) + "<s>" + &" ".repeat(padding);
        let prompt = Template::new(&source)?.render(&ChatRequest::new([Message::user("<s>")]))?;
        prompt.encode(&tokenizer(&[], false))
    };
    encode(0).unwrap();
    assert_refused("quotes the model's special tokens", || encode(250_000));
}

fn forced(parameters: Value) -> weftline_chat::Result<Turn> {
    let mut request = hello().tool(Tool::function("f", "", parameters).strict());
    request.tool_choice = ToolChoice::Required;
    printing("{# tools <parameter= #}").turn(&request, None, &tokenizer(&[], false))
}

#[test]
fn a_grammar_cannot_outgrow_its_request() {
    let properties =
        |count: u32, schema: Value| (0..count).map(|n| (n.to_string(), schema.clone())).collect();
    let schema = |properties: Value, long: Value| json!({"properties": properties, "$defs": {"long": long}});
    let shared = json!({"$ref": "#/$defs/long"});
    let numbers = Value::from_iter(0..100_000);
    assert_refused("over 1000 parameters", || forced(schema(properties(1001, json!({})), json!({}))));
    for long in [json!({"enum": numbers}), json!({"enum": vec!["a"; 100_000]})] {
        assert_refused("grammar of the `tools`", || forced(schema(properties(1000, shared.clone()), long)));
    }
    let circular = json!({"enum": numbers, "anyOf": [shared, shared]});
    capped(|| forced(schema(properties(1, shared), circular))).unwrap();
}

#[test]
fn calls_that_become_messages_do_not_each_repeat_the_text() {
    let mut message = Message::assistant("a".repeat(1 << 20));
    message.tool_calls = vec![ToolCall::new("1", "f", "{}"); 2000];
    let template = printing(
        "{# tools Environment: ipython #}{% for m in messages %}{{ m.tool_calls | tojson }}{% endfor %}",
    );
    let turn = capped(|| template.turn(&ChatRequest::new([message]), None, &tokenizer(&[], false))).unwrap();
    let texts = turn.request.messages.iter().map(|message| message.text().len());
    assert_eq!((texts.len(), texts.sum()), (2000, 1 << 20));
}
