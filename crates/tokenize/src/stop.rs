//! Stop strings over streamed text.

use std::cmp::Reverse;

/// Cuts streamed text at the first stop string, holding back whatever could be the start of one.
///
/// The first stop string to be completed wins, so the result does not depend on the sizes of the pieces.
///
/// ```
/// let mut stop = weftline_tokenize::StopMatcher::new(["##END"]);
/// assert_eq!(stop.push("a#"), "a");
/// assert_eq!(stop.push("#ENDb"), "");
/// assert_eq!(stop.matched(), Some("##END"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct StopMatcher {
    stops: Vec<String>,
    /// The text that may still turn out to be part of a stop string.
    held: String,
    /// The matches that have begun and not failed yet.
    candidates: Vec<Candidate>,
    /// The index of the stop string that has matched.
    matched: Option<usize>,
}

/// The start of a stop string, found at the end of the stream.
#[derive(Clone, Copy, Debug)]
struct Candidate {
    /// The index of the stop string.
    stop: usize,
    /// How many bytes of the stop string have been seen.
    seen: usize,
    /// How many of the bytes seen are visible text. The rest are the names of hidden special tokens.
    text_bytes: usize,
}

impl StopMatcher {
    /// Watches for any of `stops`. An empty string never matches.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty());
        Self { stops: stops.collect(), ..Self::default() }
    }

    /// Takes more text, and returns the text that is safe to show. After a match, the result is always empty.
    pub fn push(&mut self, text: &str) -> String {
        for character in text.split_inclusive(|_| true) {
            if self.matched.is_some() {
                break;
            }
            self.held.push_str(character);
            self.advance(character, character.len());
            self.cut_at_match();
        }
        self.release()
    }

    /// Takes the name of a special token that is hidden from the text, and returns what is now safe to show.
    ///
    /// A stop string matches the whole name or skips it, so `im` does not match inside `<|im_start|>`.
    /// The name is never part of the returned text.
    pub fn push_hidden(&mut self, name: &str) -> String {
        if self.matched.is_none() {
            let skipping = self.candidates.clone();
            self.advance(name, 0);
            self.candidates.extend(skipping);
            // Of two candidates that are equally far into a stop string, the one that began first wins.
            self.candidates.sort_by_key(|found| (found.stop, found.seen, Reverse(found.text_bytes)));
            self.candidates.dedup_by_key(|found| (found.stop, found.seen));
            self.cut_at_match();
        }
        self.release()
    }

    /// Keeps the candidates that continue with `piece`, and adds those that begin with it.
    fn advance(&mut self, piece: &str, text_bytes: usize) {
        self.candidates.extend((0..self.stops.len()).map(|stop| Candidate { stop, seen: 0, text_bytes: 0 }));
        self.candidates.retain_mut(|candidate| {
            let continues = self.stops[candidate.stop][candidate.seen..].starts_with(piece);
            candidate.seen += piece.len();
            candidate.text_bytes += text_bytes;
            continues
        });
    }

    /// If a stop string is complete, ends the text where it begins.
    fn cut_at_match(&mut self) {
        let complete = self.candidates.iter().filter(|found| found.seen == self.stops[found.stop].len());
        if let Some(&earliest) = complete.min_by_key(|found| Reverse(found.text_bytes)) {
            self.matched = Some(earliest.stop);
            self.held.truncate(self.held.len() - earliest.text_bytes);
            self.candidates.clear();
        }
    }

    /// Takes out the text that no candidate covers.
    fn release(&mut self) -> String {
        let covered = self.candidates.iter().map(|candidate| candidate.text_bytes).max().unwrap_or(0);
        self.held.drain(..self.held.len() - covered).collect()
    }

    /// Ends the stream and releases the text that was held back.
    pub fn finish(&mut self) -> String {
        self.candidates.clear();
        self.release()
    }

    /// The stop string that ended the text, once one has.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.stops[index].as_str())
    }
}
