//! Stop strings over streamed text.

/// Cuts streamed text at the first stop string, holding back whatever could be the start of one.
///
/// The stop that is completed first wins, so the result does not depend on how the text was cut.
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
    held: String,
    /// An index into `stops`.
    matched: Option<usize>,
}

impl StopMatcher {
    /// Watches for any of `stops`. An empty string never matches.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty());
        Self { stops: stops.collect(), ..Self::default() }
    }

    /// Takes more text and returns what is now safe to show. After a match that is always empty.
    pub fn push(&mut self, text: &str) -> String {
        if self.matched.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        let matches =
            self.stops.iter().enumerate().filter_map(|(index, stop)| {
                self.held.find(stop).map(|start| (start + stop.len(), start, index))
            });
        if let Some((_, start, index)) = matches.min() {
            self.matched = Some(index);
            self.held.truncate(start);
            return self.finish();
        }
        let could_start_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(could_start_stop);
        self.held.drain(..safe.unwrap_or(self.held.len())).collect()
    }

    /// Ends the stream and releases the text that was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    /// The stop string that ended the text, once one has.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.stops[index].as_str())
    }
}
