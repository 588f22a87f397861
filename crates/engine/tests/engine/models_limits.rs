//! Models that ask for too much are refused within the memory cap.

use std::fs::File;

use serde_json::json;
use weftline_engine::{Blueprint, Checkpoint};
use weftline_testkit::assert_refused;

use crate::models_safetensors::{copy, write};
use crate::models_support::{Edit, exact};

#[test]
fn an_absurd_count_or_width_is_refused_by_its_key() {
    let counts = ["block_count", "attention.head_count", "attention.head_count_kv", "ssm.state_size"];
    let others = [("expert_count", 4097), ("embedding_length", (1 << 24) + 1), ("attention.key_length", 513)];
    for (key, value) in counts.map(|key| (key, 4097_u32)).into_iter().chain(others) {
        let model = Edit::of("qwen35moe").set(&format!("qwen35moe.{key}"), value).checkpoint();
        assert_refused(&format!("{key}` is {value}"), || Blueprint::new(&model, &exact()));
    }
}

#[test]
fn the_files_of_a_safetensors_checkpoint_are_bounded() {
    for (name, limit) in [("tokenizer.json", 64 << 20), ("config.json", 16 << 20)] {
        let folder = copy("llama", |_| ());
        File::create(folder.path().join(name)).unwrap().set_len(limit + 1).unwrap();
        assert_refused(&format!("`{name}` is over the limit of {limit}"), || Checkpoint::open(&folder));
    }
    let lists = format!("{{\"a\": [{}0]}}", "[[[[]]]],".repeat(1 << 20));
    for name in ["config.json", "tokenizer_config.json", "model.safetensors.index.json"] {
        let folder = copy("llama", |_| ());
        write(&folder, name, &lists);
        assert_refused("lists and objects", || Checkpoint::open(&folder));
    }

    let folder = copy("llama", |_| ());
    let header = [&(9_u64 << 20).to_le_bytes()[..], b"{}", &vec![b' '; 9 << 20]].concat();
    for name in ["a", "b"] {
        std::fs::write(folder.path().join(name), &header).unwrap();
    }
    for (second, expected) in [("b", "`b` takes the headers over the limit"), ("../b", "not in the folder")] {
        write(&folder, "model.safetensors.index.json", json!({"weight_map": {"x": "a", "y": second}}));
        assert_refused(expected, || Checkpoint::open(&folder));
    }
}

#[test]
fn a_byte_order_mark_is_skipped() {
    let folder = copy("llama", |_| ());
    write(&folder, "chat_template.jinja", "{{ x }}");
    for name in ["config.json", "tokenizer.json", "chat_template.jinja"] {
        write(
            &folder,
            name,
            format!("\u{feff}{}", std::fs::read_to_string(folder.path().join(name)).unwrap()),
        );
    }
    let checkpoint = Checkpoint::open(&folder).unwrap();
    assert!(checkpoint.tokenizer().is_ok() && checkpoint.chat_template() == Some("{{ x }}"));
}

#[test]
fn text_files_in_utf16_are_read() {
    let folder = copy("llama", |_| ());
    write(&folder, "chat_template.jinja", "{{ x }} é");
    let plain = Checkpoint::open(&folder).unwrap();
    for name in ["config.json", "tokenizer.json", "chat_template.jinja"] {
        let path = folder.path().join(name);
        let text = format!("\u{feff}{}", std::fs::read_to_string(&path).unwrap());
        let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        std::fs::write(path, bytes).unwrap();
    }
    let saved = Checkpoint::open(&folder).unwrap();
    assert_eq!(saved.metadata(), plain.metadata());
    assert_eq!(saved.chat_template(), Some("{{ x }} é"));
    assert_eq!(saved.tokenizer().unwrap().encode("hello"), plain.tokenizer().unwrap().encode("hello"));
}
