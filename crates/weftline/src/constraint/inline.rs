//! Computes a grammar's masks on the engine loop, where there are no threads.

use std::sync::Arc;

use weftline_engine::Constraint;
use weftline_sampling::Matcher;

/// The token masks that make one reply follow a grammar.
pub(crate) struct Masks(Matcher);

impl Masks {
    pub fn new(matcher: Matcher) -> Self {
        Self(matcher)
    }
}

impl Constraint for Masks {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        self.0.mask().map(Some).map_err(|error| error.to_string())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.accept(token).map_err(|error| error.to_string())
    }
}
