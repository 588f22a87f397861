//! The values of `tokenizer.ggml.pre`: how byte-level vocabularies cut text before merging.

/// One way of cutting text.
pub(crate) struct Pre {
    /// The names that select it. The first is the one written to new files.
    pub names: &'static [&'static str],
    /// Applied in turn. Spelled as in `tokenizer.json`, so that they can be recognised there.
    pub splits: &'static [&'static str],
    /// A piece that is a vocabulary entry is taken whole.
    pub whole_pieces: bool,
    /// The default for `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
    /// The default for `tokenizer.ggml.normalizer.nfc`.
    pub nfc: bool,
}

pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const DIGIT: &str = r"\p{N}";
pub(crate) const NUMBER: &str = r"\p{N}+";
const THREE_DIGITS: &str = r"\p{N}{1,3}";

/// GPT-4's pattern, which most later models vary in three places.
macro_rules! gpt4 {
    ($word:literal, $digits:literal, $letters:literal) => {
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?",
            $word,
            "+|",
            $digits,
            r"| ?[^\s",
            $letters,
            r"\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

/// GPT-4o's pattern, which also cuts where lower case turns to upper.
macro_rules! gpt4o {
    ($suffix:literal, $digits:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $suffix,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $suffix,
            "|",
            $digits,
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
}

const LLAMA3: &str = gpt4!(r"\p{L}", r"\p{N}{1,3}", r"\p{L}");
const QWEN2: &str = gpt4!(r"\p{L}", r"\p{N}", r"\p{L}");
const QWEN35: &str = gpt4!(r"[\p{L}\p{M}]", r"\p{N}", r"\p{L}\p{M}");
const MINICPM5: &str = gpt4!(r"\p{L}", r"\p{N}+", r"\p{L}");
const TEKKEN: &str = gpt4o!("", r"\p{N}");
const GPT4O: &str = gpt4o!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}");
const SEED_CODER: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+|\\s*[\r\n]+|\\s+(?!\\S)|\\s+";
const VIKING: &str = r" ?[^(\s|[.,!?…。，、।۔،])]+";
const DEEPSEEK_CJK: &str = "[一-龥\u{800}-一가-\u{d7ff}]+";
const DEEPSEEK_CASED: &str = "\\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-\u{1f7d}ᾀ-ᾴᾶ-ᾼ\u{1fbe}ῂ-ῄῆ-ῌῐ-\u{1fd3}ῖ-\u{1fdb}ῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤ\u{2126}ℨ\u{212a}-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}𑢠-𑣟\u{1e900}-\u{1e943}]+";
const DEEPSEEK_PUNCTUATION: &str = "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+";

impl Pre {
    const fn new(names: &'static [&'static str], splits: &'static [&'static str]) -> Self {
        Self { names, splits, whole_pieces: false, adds_bos: false, nfc: false }
    }

    const fn whole_pieces(self) -> Self {
        Self { whole_pieces: true, ..self }
    }

    const fn adds_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    const fn nfc(self) -> Self {
        Self { nfc: true, ..self }
    }
}

#[rustfmt::skip]
static TABLE: &[Pre] = &[
    Pre::new(&["gpt-2", "phi-2", "mellum", "a.x-4.0", "trillion", "granite-docling"], &[GPT2]),
    Pre::new(&["smollm", "starcoder", "refact", "minerva-7b", "exaone"], &[DIGIT, GPT2]),
    Pre::new(&["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "midm-2.0"], &[LLAMA3]).whole_pieces().adds_bos(),
    Pre::new(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    Pre::new(&["qwen2", "deepseek-r1-qwen", "f2llmv2"], &[QWEN2]).nfc(),
    Pre::new(&["megrez", "kormo"], &[QWEN2]),
    Pre::new(&["qwen35"], &[QWEN35]).nfc(),
    Pre::new(&["minicpm5"], &[THREE_DIGITS, MINICPM5]).whole_pieces(),
    Pre::new(&["tekken", "pixtral"], &[TEKKEN]).whole_pieces().adds_bos(),
    Pre::new(&["gpt-4o", "llama4", "kanana2"], &[GPT4O]),
    Pre::new(&["seed-coder"], &[SEED_CODER]),
    Pre::new(&["viking"], &[VIKING, DIGIT]),
    Pre::new(&["deepseek-coder"], &["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    Pre::new(&["deepseek-llm"], &["[\r\n]", DEEPSEEK_CASED, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, NUMBER]),
];

pub(crate) fn by_name(name: &str) -> Option<&'static Pre> {
    TABLE.iter().find(|pre| pre.names.contains(&name))
}

/// The entry that cuts text in the given way.
pub(crate) fn by_structure(splits: &[String], whole_pieces: bool) -> Option<&'static Pre> {
    // Files write line breaks in a pattern either raw or escaped.
    let canonical = |split: &str| split.replace('\r', r"\r").replace('\n', r"\n");
    TABLE.iter().find(|pre| {
        let known = pre.splits.iter().map(|split| canonical(split));
        pre.whole_pieces == whole_pieces && known.eq(splits.iter().map(|split| canonical(split)))
    })
}

/// Every supported name, for error messages.
pub(crate) fn names() -> String {
    let names: Vec<_> = TABLE.iter().flat_map(|pre| pre.names).copied().collect();
    names.join(", ")
}
