//! File lists that are damaged, longer than any real one, or given only in part.

use std::path::{Component, Path};

use serde_json::{Value, json};
use weftline_testkit::{assert_refused, fuzz, mutate};

use crate::mock::{Mock, assert_holds, content, resolve};

fn page(names: impl Iterator<Item = String>) -> Value {
    names.map(|path| json!({"type": "file", "path": path, "size": 9, "oid": "0".repeat(40)})).collect()
}

#[test]
fn any_value_of_a_list_may_change() {
    let ggufs = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "m-UD-Q2_K.gguf"];
    let folder = ["config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let seeds = [&ggufs[..], &ggufs[2..], &folder].map(|names| page(names.iter().map(|&name| name.into())));
    let words =
        ["../", "/", "/./", "-of-", "-00000", "65535", ".gguf", "UD-", "Q4_K_M", "mmproj", "lfs", "oid"];
    let mock = Mock::new(&[]);
    fuzz(600, |random| {
        let mut list = mutate::pick(random, &seeds).clone();
        (0..random.u8(1..4)).for_each(|_| mutate::json(random, &mut list, &words));
        mock.state().page = Some((list.to_string(), false));
        let Ok(model) = mock.remote("o/r") else { return false };
        let parts = model.files().iter().flat_map(|file| Path::new(file.name()).components());
        assert!(parts.clone().count() > 0 && parts.clone().all(|part| matches!(part, Component::Normal(_))));
        true
    });
}

#[test]
fn a_list_is_bounded() {
    let mock = Mock::new(&[]);
    let refusal = |expected, page: Value, goes_on| {
        mock.state().page = Some((page.to_string(), goes_on));
        assert_refused(expected, || mock.remote("o/r"));
    };
    refusal("past 1000 pages", json!([]), true);
    refusal("past 200000 files", page((0..1000).map(|index| index.to_string())), true);
    refusal("or 67108864 bytes", page(["a".repeat(1 << 20)].into_iter()), true);
    refusal("not safe to store", page([format!("m-{}1-of-2.gguf", "0".repeat(70_000))].into_iter()), false);
    // Each of these promises 4,096 files.
    refusal("and 19936 more", page((0..20_000).map(|index| format!("{index}-00001-of-04096.gguf"))), false);
}

#[test]
fn a_mirror_may_list_only_branches() {
    let mock = Mock::new(&["m.gguf"]);
    mock.state().listed = Some("none");
    assert_refused("/tree/main answered HTTP 404", || resolve(&mock.hub(), "o/r"));

    mock.state().listed = Some("main");
    mock.state().moves = true;
    assert_refused("changed while it was being listed", || resolve(&mock.hub(), "o/r"));

    mock.state().moves = false;
    let path = resolve(&mock.hub(), "o/r").unwrap();
    assert!(path.parent().unwrap().ends_with(mock.state().commit()));
    assert_holds(&path, &content("m.gguf"));
}
