//! Pre-tokenizers, by their names in `tokenizer.ggml.pre`: the patterns that split text into pieces before
//! byte-level BPE.

/// The split patterns and defaults of one pre-tokenizer.
pub(crate) struct PreTokenizer {
    /// The names that select this pre-tokenizer. New files get the first name.
    pub names: &'static [&'static str],
    /// The patterns, which are applied in order. They are written exactly as in `tokenizer.json`, so that
    /// they can be recognised there.
    pub splits: &'static [&'static str],
    /// Whether a piece that is in the vocabulary becomes that token without any merging.
    pub ignore_merges: bool,
    /// The default for `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
    /// The default for `tokenizer.ggml.normalizer.nfc`.
    pub nfc: bool,
}

pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const DIGIT: &str = r"\p{N}";
pub(crate) const NUMBER: &str = r"\p{N}+";
/// Gemma's pattern, which no name selects.
pub(crate) const LINE_BREAKS: &str = r"\n+";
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

/// GPT-4o's pattern, which also splits where lower case changes to upper case.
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

impl PreTokenizer {
    const fn new(names: &'static [&'static str], splits: &'static [&'static str]) -> Self {
        Self { names, splits, ignore_merges: false, adds_bos: false, nfc: false }
    }

    const fn ignore_merges(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    const fn adds_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    const fn nfc(self) -> Self {
        Self { nfc: true, ..self }
    }
}

#[rustfmt::skip]
static TABLE: &[PreTokenizer] = &[
    PreTokenizer::new(&["gpt-2", "phi-2", "mellum", "a.x-4.0", "trillion", "granite-docling"], &[GPT2]),
    PreTokenizer::new(&["roberta-bpe"], &[GPT2]).adds_bos(),
    PreTokenizer::new(&["modern-bert"], &[GPT2]).adds_bos().nfc(),
    PreTokenizer::new(&["smollm", "starcoder", "refact", "minerva-7b", "exaone"], &[DIGIT, GPT2]),
    PreTokenizer::new(&["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "midm-2.0"], &[LLAMA3]).ignore_merges().adds_bos(),
    PreTokenizer::new(&["glm4", "glm5"], &[LLAMA3]).ignore_merges(),
    PreTokenizer::new(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    PreTokenizer::new(&["qwen2", "deepseek-r1-qwen", "f2llmv2"], &[QWEN2]).nfc(),
    PreTokenizer::new(&["megrez", "kormo"], &[QWEN2]),
    PreTokenizer::new(&["qwen35"], &[QWEN35]).nfc(),
    PreTokenizer::new(&["minicpm5"], &[THREE_DIGITS, MINICPM5]).ignore_merges(),
    PreTokenizer::new(&["tekken", "pixtral"], &[TEKKEN]).ignore_merges().adds_bos(),
    PreTokenizer::new(&["gpt-4o", "llama4", "kanana2"], &[GPT4O]),
    PreTokenizer::new(&["inkling2"], &[GPT4O]).ignore_merges(),
    PreTokenizer::new(&["seed-coder"], &[SEED_CODER]),
    PreTokenizer::new(&["viking"], &[VIKING, DIGIT]),
    PreTokenizer::new(&["deepseek-coder"], &["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    PreTokenizer::new(&["deepseek-llm"], &["[\r\n]", DEEPSEEK_CASED, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, NUMBER]),
];

/// The table's spelling of a `pattern` from `tokenizer.json`, if it has another one that splits any text alike.
pub(crate) fn usual_spelling(pattern: &str) -> &str {
    // LFM2.5-8B-A1B has this one.
    const LLAMA3_AS_IN_TIKTOKEN: &str = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s";
    if pattern == LLAMA3_AS_IN_TIKTOKEN { LLAMA3 } else { pattern }
}

pub(crate) fn by_name(name: &str) -> Option<&'static PreTokenizer> {
    TABLE.iter().find(|pre| pre.names.contains(&name))
}

/// The pre-tokenizer that has exactly these patterns and this `ignore_merges` setting.
pub(crate) fn by_structure(splits: &[String], ignore_merges: bool) -> Option<&'static PreTokenizer> {
    // Files write line breaks in a pattern either raw or escaped.
    let canonical = |split: &str| split.replace('\r', r"\r").replace('\n', r"\n");
    TABLE.iter().find(|pre| {
        let known = pre.splits.iter().map(|split| canonical(split));
        pre.ignore_merges == ignore_merges && known.eq(splits.iter().map(|split| canonical(split)))
    })
}

/// Every pattern that a GGUF file can ask for. `build.rs` compiles them.
#[allow(dead_code, reason = "only the build script and tests list the patterns")]
pub(crate) fn patterns() -> impl Iterator<Item = &'static str> {
    TABLE.iter().flat_map(|pre| pre.splits).copied().chain([LINE_BREAKS])
}

/// Every supported name, for error messages.
pub(crate) fn names() -> String {
    let names: Vec<_> = TABLE.iter().flat_map(|pre| pre.names).copied().collect();
    names.join(", ")
}
