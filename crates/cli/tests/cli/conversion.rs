//! `weftline convert`.

use crate::support::{Sandbox, relative_error, rows, tiny};

#[test]
fn convert_writes_a_file_that_answers_as_its_folder_does() {
    let sandbox = Sandbox::new();
    let folder = tiny("llama/hf");
    let readout = |model: &str| sandbox.call("readout --backend reference --ids 5,9,2", &[model], "").json();
    assert_eq!(sandbox.call("convert --quant f16", &[&folder, "f16.gguf"], "").text(), "");
    // The folder is BF16, whose smallest values F16 rounds.
    let error = relative_error(&rows(&readout("f16.gguf")["logits"]), &rows(&readout(&folder)["logits"]));
    assert!(error < 1e-5, "{error}");

    assert_eq!(sandbox.run("convert llama.gguf q8.gguf --quant q8_0").text(), "");
    assert_eq!(sandbox.run("inspect q8.gguf --backend cpu --json").json()["tensors"][1]["type"], "Q8_0");
    sandbox.run("convert llama.gguf ./llama.gguf").assert_fails(1, "the model itself");
    sandbox.run("convert llama.gguf nowhere/out.gguf").assert_fails(1, "nowhere/out.gguf");
}

#[test]
fn convert_may_write_into_its_folder_but_not_over_the_model() {
    let sandbox = Sandbox::new();
    sandbox.copy_folder(&tiny("llama/hf"), "hf");
    sandbox.run("convert hf hf/model.safetensors").assert_fails(1, "the model itself");
    for shard in ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"] {
        sandbox.write(shard, "GGUF");
    }
    sandbox.run("convert m-00001-of-00002.gguf m-00002-of-00002.gguf").assert_fails(1, "the model itself");
    for _ in 0..2 {
        assert_eq!(sandbox.run("convert hf hf/model.gguf --force").text(), "");
    }
}

/// A file size limit stops the conversion at an exact byte. The limit's signal kills the process, as `kill -9`
/// would. With the signal ignored, the write fails as on a full disk.
#[cfg(unix)]
#[test]
fn a_conversion_that_is_killed_or_cannot_write_leaves_the_old_file_and_the_next_works() {
    use std::process::Command;

    let sandbox = Sandbox::new();
    let convert_after = |setup: &str| {
        let script =
            format!("ulimit -c 0; ulimit -f 64; {setup} exec \"$0\" convert llama.gguf out/m.gguf --force");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_weftline")]).current_dir(sandbox.0.path());
        shell.output().unwrap()
    };
    let folder = sandbox.0.path().join("out");
    let names = || folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>();
    sandbox.write("out/m.gguf", "old");

    let full = convert_after("trap '' XFSZ;");
    let stderr = String::from_utf8_lossy(&full.stderr);
    assert!(
        full.status.code() == Some(1) && stderr.starts_with("error: cannot write out/m.gguf"),
        "{stderr}"
    );
    assert_eq!(names(), ["m.gguf"]);

    assert_eq!(convert_after("").status.code(), None);
    assert_eq!(std::fs::read(folder.join("m.gguf")).unwrap(), b"old");

    assert_eq!(sandbox.run("convert llama.gguf out/m.gguf --force").text(), "");
    assert_eq!(names(), ["m.gguf"]);
    assert_eq!(sandbox.run("inspect out/m.gguf --backend cpu --json").json()["supported"], true);
}
