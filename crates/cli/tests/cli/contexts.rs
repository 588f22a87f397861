//! `--cache-type` and `--endless`.

use crate::support::Sandbox;

const TEXT: &str = "The river ran under the old bridge, past the mill and the fields, and out to the sea. ";

fn perplexity(sandbox: &Sandbox, flags: &str) -> f64 {
    let line = format!("perplexity llama.gguf - --backend cpu --chunks 1 --json {flags}");
    sandbox.call(&line, &[], TEXT.repeat(8)).json()["perplexity"].as_f64().unwrap()
}

#[test]
fn each_cache_type_gives_a_perplexity_of_its_own_near_the_exact_one() {
    let sandbox = Sandbox::new();
    let mut found = ["f32", "f16", "q8_0", "Q4_0", "tiered", "basis"]
        .map(|cache| perplexity(&sandbox, &format!("-c 256 --cache-type {cache}")));
    assert!(found.iter().all(|value| (value / found[0] - 1.0).abs() < 0.1), "{found:?}");
    found.sort_by(f64::total_cmp);
    assert!(found.is_sorted_by(|a, b| a < b), "{found:?}");
}

#[test]
fn an_endless_run_passes_its_context_with_no_complaint() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.call(
        "run llama.gguf --backend cpu --raw -c 32 --endless -n 90 --ignore-eos --json",
        &[TEXT],
        "",
    );
    let stats = &outcome.json()["stats"];
    assert!(stats["prompt_tokens"].as_u64() > Some(32) && stats["generated_tokens"] == 90, "{stats}");
    assert!(!outcome.stderr.contains("is full"), "{}", outcome.stderr);
    assert!(sandbox.run("bench llama.gguf --backend cpu -c 32 --endless -p 70 -n 40 -r 1 --json").json()["decode_tps"].is_f64());
    sandbox
        .run("run llama.gguf hi --raw --endless --cache-type tiered")
        .assert_fails(1, "endless mode cannot");
}

#[test]
fn endless_perplexity_reads_chunks_longer_than_what_is_kept() {
    let sandbox = Sandbox::new();
    let change = |keep: u32| {
        let endless = perplexity(&sandbox, &format!("-c 128 --endless --keep {keep}"));
        (endless / perplexity(&sandbox, "-c 128") - 1.0).abs()
    };
    assert!(change(128) < 1e-4 && change(32) > 1e-4);
    sandbox.run("perplexity llama.gguf - --endless").assert_fails(2, "--keep");
    sandbox.run("perplexity llama.gguf - --keep 32").assert_fails(2, "--endless");
}
