//! Encoding of text that holds no added token: normalise, split, spell, merge.

use std::ops::Range;

use tokenizers::NormalizedString;
use tokenizers::normalizer::Range::Normalized;

use crate::merge::Merger;
use crate::spec::{SPACE_MARK, SpacePrefix, Spec, Spelling};
use crate::split::Split;
use crate::vocab::Vocab;
use crate::{Encoding, Result, byte_level};

pub(crate) struct TextEncoder {
    nfc: bool,
    splits: Vec<Split>,
    spelling: Spelling,
    /// For byte-level vocabularies. A few lack some control bytes, which their models never saw.
    byte_chars: [Option<char>; 256],
    merger: Merger,
}

/// A piece in the vocabulary's spelling.
#[derive(Default)]
struct Spelled {
    text: String,
    /// For each byte of `text`, the bytes of the source that it spells.
    sources: Vec<Range<usize>>,
}

impl Spelled {
    fn push(&mut self, character: char, source: Range<usize>) {
        self.text.push(character);
        self.sources.resize(self.text.len(), source);
    }
}

impl TextEncoder {
    pub fn new(spec: &Spec, vocab: &Vocab) -> Result<Self> {
        let merger = Merger::new(spec, vocab)?;
        Ok(Self {
            nfc: spec.nfc,
            splits: spec.splits.iter().map(|pattern| Split::new(pattern)).collect::<Result<_>>()?,
            spelling: spec.spelling,
            byte_chars: byte_level::CHARS.map(|character| merger.has(character).then_some(character)),
            merger,
        })
    }

    /// Whether encoding puts a space before the text.
    pub fn prefixes_space(&self) -> bool {
        matches!(self.spelling, Spelling::SpaceMark(prefix) if prefix != SpacePrefix::Never)
    }

    /// Appends the tokens of `whole[span]`.
    pub fn encode(&self, whole: &str, span: Range<usize>, out: &mut Encoding) {
        let source = &whole[span.clone()];
        let composed = (self.nfc && !source.is_ascii()).then(|| {
            let mut composed = NormalizedString::from(source);
            composed.nfc();
            composed
        });
        let text = composed.as_ref().map_or(source, NormalizedString::get);

        let mut spelled = Spelled::default();
        for piece in self.pieces(text) {
            spelled.text.clear();
            spelled.sources.clear();
            if piece.start == 0 && self.wants_space(text, span.start == 0) {
                spelled.push(SPACE_MARK, 0..0);
            }
            self.spell(text, piece, &mut spelled);
            self.merger.merge(&spelled.text, |id, start, end| {
                let range = spelled.sources[start].start..spelled.sources[end - 1].end;
                let range = match &composed {
                    Some(composed) => before_composing(composed, range),
                    None => range,
                };
                out.push(id, span.start + range.start..span.start + range.end);
            });
        }
    }

    /// Cuts `text` at both ends of every match of every split.
    fn pieces(&self, text: &str) -> Vec<Range<usize>> {
        let mut pieces = Vec::from_iter((!text.is_empty()).then_some(0..text.len()));
        for split in &self.splits {
            let mut finer = Vec::with_capacity(pieces.len());
            for piece in pieces {
                let mut from = piece.start;
                let mut cut = |at: usize| {
                    finer.extend((from < at).then_some(from..at));
                    from = at;
                };
                split.for_each_cut(&text[piece.clone()], |at| cut(piece.start + at));
                cut(piece.end);
            }
            pieces = finer;
        }
        pieces
    }

    fn wants_space(&self, text: &str, is_first: bool) -> bool {
        let absent = !text.starts_with([' ', SPACE_MARK]);
        match self.spelling {
            Spelling::ByteLevel | Spelling::SpaceMark(SpacePrefix::Never) => false,
            Spelling::SpaceMark(SpacePrefix::Always) => true,
            Spelling::SpaceMark(SpacePrefix::IfAbsent) => absent,
            Spelling::SpaceMark(SpacePrefix::FirstIfAbsent) => absent && is_first,
        }
    }

    fn spell(&self, text: &str, piece: Range<usize>, spelled: &mut Spelled) {
        for (offset, character) in text[piece.clone()].char_indices() {
            let start = piece.start + offset;
            let source = start..start + character.len_utf8();
            if self.spelling != Spelling::ByteLevel {
                spelled.push(if character == ' ' { SPACE_MARK } else { character }, source);
                continue;
            }
            for byte in text[source.clone()].bytes() {
                if let Some(character) = self.byte_chars[usize::from(byte)] {
                    spelled.push(character, source.clone());
                }
            }
        }
    }
}

/// The bytes of the original that became `range`, including marks that were composed away.
fn before_composing(composed: &NormalizedString, range: Range<usize>) -> Range<usize> {
    let origin = |at: usize| {
        let character = composed.convert_offsets(Normalized(at..at + 1));
        character.map_or(composed.len_original(), |character| character.start)
    };
    let start = origin(range.start);
    start..origin(range.end).max(start)
}
