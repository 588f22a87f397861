//! Published vocabularies with llama.cpp's test cases, from `$WEFTLINE_TEST_DATA/vocab`.

use std::fs;

use weftline_gguf::Gguf;
use weftline_tokenize::Tokenizer;

weftline_testkit::needs_test_data! {
    #[test]
    fn every_case_of_every_vocabulary() {
        let data = weftline_testkit::outside_data("vocab");
        let paths = fs::read_dir(data).unwrap().map(|entry| entry.unwrap().path());
        let mut cases = 0;
        let mut wrong = Vec::new();
        for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "gguf")) {
            let tokenizer = Tokenizer::from_gguf(Gguf::open(&path).unwrap().metadata()).unwrap();
            let [texts, answers] =
                ["gguf.inp", "gguf.out"].map(|end| fs::read_to_string(path.with_extension(end)).unwrap());
            let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
            assert_eq!(texts.len(), answers.lines().count(), "{path:?}");
            for (text, answer) in texts.into_iter().zip(answers.lines()) {
                let expected: Vec<u32> = answer.split_whitespace().map(|id| id.parse().unwrap()).collect();
                if tokenizer.encode(text) != expected {
                    wrong.push(format!("{path:?}: {text:?}"));
                }
                cases += 1;
            }
        }
        assert!(cases > 0 && wrong.is_empty(), "{} of {cases} wrong:\n{}", wrong.len(), wrong.join("\n"));
    }
}
