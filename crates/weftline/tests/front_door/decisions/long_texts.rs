//! Clipping, scanning and embedding.

use weftline::decide::{Clip, EmbedRequest, Pooling, Question, Request, ScanRequest, clip};
use weftline::gguf::Metadata;

use super::{assert_close, builder, tiny};
use crate::support::edited_llama;

#[test]
fn clipping_keeps_both_ends_within_the_budget() {
    let model = tiny("llama");
    let text = "0123456789".repeat(50);
    let (clipped, dropped) = clip(&text, 105, model.tokenizer());
    assert_eq!(clipped, format!("{}\n...\n{}", &text[..60], &text[460..]));
    assert_eq!(dropped.map(|dropped| (dropped.tokens, dropped.start, dropped.end)), Some((400, 60, 460)));
    assert_eq!(clip(&text, 500, model.tokenizer()), (text.as_str().into(), None));
    for budget in 0..40 {
        let owls = "é🦉".repeat(9);
        assert!(model.tokenizer().encode(&clip(&owls, budget, model.tokenizer()).0).len() <= budget);
    }
}

#[test]
fn a_state_is_clipped_to_the_context_only_when_asked() {
    let model = tiny("llama");
    let request = Request::new("7".repeat(3000)).question("q", Question::yes_no("Is it?"));
    assert!(model.ask(&request).unwrap_err().to_string().contains("the context holds 1024"));
    let response = model.ask(&request.clip(Clip::ToContext)).unwrap();
    assert!((1000..=1024).contains(&response.usage.input_tokens) && response.clipped.unwrap().tokens > 1976);
}

#[test]
fn a_scan_covers_the_text_and_answers_each_window_as_if_alone() {
    let model = tiny("qwen35");
    let text = (100..290).map(|n| n.to_string()).collect::<String>();
    let mut request = ScanRequest::new(&text, "Is it?");
    request.window = Some(300);
    let scan = model.scan(&request).unwrap();
    let ranges: Vec<_> = scan.windows.iter().map(|window| window.start..window.end).collect();
    assert_eq!(ranges, [0..300, 172..472, 344..570]);
    for window in &scan.windows {
        let alone = Request::new(&text[window.start..window.end]).question("q", Question::yes_no("Is it?"));
        assert_close(
            &[window.probability],
            &model.ask(&alone).unwrap().answers["q"].probabilities()[..1],
            0.01,
        );
    }
    assert_eq!(scan.max, scan.windows.iter().map(|window| window.probability).fold(0.0, f64::max));

    let mut sorted: Vec<f64> = scan.windows.iter().map(|window| window.probability).collect();
    sorted.sort_by(f64::total_cmp);
    request.threshold = sorted[0].midpoint(sorted[1]);
    assert_eq!(model.scan(&request).unwrap().matches.len(), 2);
    request.overlap = Some(300);
    assert!(model.scan(&request).unwrap_err().to_string().starts_with("`overlap`"));
    request.window = Some(1024);
    assert!(model.scan(&request).unwrap_err().to_string().starts_with("`window`"));
    request.question = "7".repeat(1024);
    assert!(model.scan(&request).unwrap_err().to_string().starts_with("`question`"));
}

#[test]
fn embeddings_are_pooled_as_the_metadata_says() {
    for (pooling_type, pooling) in [(1_u32, Pooling::Mean), (3, Pooling::Last)] {
        let edit = |metadata: &mut Metadata| {
            metadata.insert("llama.pooling_type", pooling_type);
            metadata.insert("tokenizer.ggml.add_eos_token", true);
        };
        let model = builder().open(edited_llama(edit)).unwrap();
        let embeddings = model.embed(&EmbedRequest::new(["Another", "A lamp"])).unwrap();
        assert_eq!(embeddings.pooling, pooling);

        let tokenizer = model.tokenizer();
        let ids = [tokenizer.with_bos(tokenizer.encode("A lamp")), vec![tokenizer.eos().unwrap()]].concat();
        let first = if pooling == Pooling::Mean { 0 } else { ids.len() as u32 - 1 };
        let rows = model.readout(&ids, &Vec::from_iter(first..ids.len() as u32)).unwrap().hidden;
        let sums: Vec<f64> =
            (0..rows[0].len()).map(|i| rows.iter().map(|row| f64::from(row[i])).sum()).collect();
        let length = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt();
        let found: Vec<f64> = embeddings.vectors[1].iter().map(|&value| f64::from(value) * length).collect();
        assert_close(&found, &sums, 0.01);
        assert!(
            model.embed(&EmbedRequest::new(["a", ""])).unwrap_err().to_string().starts_with("`input[1]`")
        );
    }
}
