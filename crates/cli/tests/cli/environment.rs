//! The user's GPU, shell and file names.

use crate::support::{Sandbox, TEMPLATE, as_saved, tiny};

#[test]
fn check_gives_a_report_and_a_verdict() {
    let sandbox = Sandbox::new();
    let name = sandbox.run("devices --json").json()[0]["name"].as_str().unwrap().to_owned();
    let human = sandbox.run("check --device 0 --only norm");
    assert!(human.text().starts_with("```text\nweftline "), "{}", human.stdout);
    assert!(
        human.text().ends_with(&format!("PASS: {name} agrees with the reference.\n")),
        "{}",
        human.stdout
    );

    let report = sandbox.run("check --only norm --gpu-features minimal --seed 7 --json").json();
    assert!(
        report["passed"] == true && report["seed"] == 7 && report["gpu_features"] == "minimal",
        "{report}"
    );
    assert!(report["cases"][0]["tolerance_used"].as_f64().unwrap() <= 1.0);
    sandbox.run("check --only nrom").assert_fails(2, "norm");
    sandbox.run("check --device no-such-card").assert_fails(1, "no-such-card");
}

#[test]
fn the_environment_can_force_an_instruction_set() {
    let sandbox = Sandbox::new();
    let said = |isa| {
        let mut command = sandbox.command("bench llama.gguf --backend cpu -p 2 -n 0 -r 1 --json", &[]);
        let output = command.env("WEFTLINE_ISA", isa).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    assert!(matches!(said("portable"), (true, text) if text.contains("CPU (portable")));
    assert!(matches!(said("mmx"), (false, text) if text.contains("WEFTLINE_ISA: `mmx`")));
}

#[test]
fn completions_know_the_commands_and_flags() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = sandbox.call("completions", &[shell], "");
        assert!(script.text().contains("perplexity") && script.text().contains("cache-type"), "{shell}");
    }
    sandbox.run("completions tcsh").assert_fails(2, "bash");
}

#[test]
fn files_may_have_spaces_and_accents_in_their_paths_and_be_saved_any_way() {
    const MODEL: &str = "Mes modèles/é 1.gguf";
    let sandbox = Sandbox::new();
    for file in std::fs::read_dir(tiny("llama/hf")).unwrap().flatten() {
        sandbox.write(
            &format!("Mes modèles/{}", file.file_name().display()),
            std::fs::read(file.path()).unwrap(),
        );
    }
    assert_eq!(sandbox.call("convert", &["Mes modèles", MODEL], "").text(), "");

    let prompt = sandbox.call("tokenize", &[MODEL], "user: hi\n>").json();
    for (schema, template) in as_saved("{\n\"const\": \"Café\"\n}\n").into_iter().zip(as_saved(TEMPLATE)) {
        sandbox.write("le schéma.json", schema);
        sandbox.write("mon modèle.jinja", template);
        let files =
            [MODEL, "hi", "--json-schema", "le schéma.json", "--chat-template-file", "mon modèle.jinja"];
        let reply = sandbox.call("run --backend reference --json", &files, "").json();
        assert_eq!(reply["prompt_ids"], prompt);
        assert_eq!(serde_json::from_str::<String>(reply["text"].as_str().unwrap()).unwrap(), "Café");
    }
}

#[test]
fn logging_is_off_until_the_environment_names_a_level() {
    let sandbox = Sandbox::new();
    let run = |setting| {
        let mut command = sandbox.command("readout llama.gguf --backend cpu --ids 5", &[]);
        command.env("WEFTLINE_LOG", setting).output().unwrap()
    };
    let logs =
        |output: &std::process::Output| String::from_utf8_lossy(&output.stderr).contains("loaded the model");
    let silent = run("");
    let logged = run("info");
    assert!(silent.status.success() && !logs(&silent));
    assert!(logs(&logged));
    assert_eq!(logged.stdout, silent.stdout);
    assert!(!logs(&run("weftline=warn")));

    let refused = run("weftline=loud");
    assert_eq!(refused.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("WEFTLINE_LOG"));
}
