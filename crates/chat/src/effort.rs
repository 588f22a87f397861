//! Maps a level of `reasoning_effort` that a chat template refuses to the nearest one that it accepts.

use crate::{ChatRequest, Error, Result};

const VARIABLE: &str = "reasoning_effort";
/// OpenAI's levels, from least to most.
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Calls `render` with `request`, and if the template fails, with other levels of effort until one works.
/// Of two levels that are equally near, the higher is tried first. No level becomes `none`.
pub(crate) fn with_nearest_effort<T>(
    request: &ChatRequest,
    render: impl Fn(ChatRequest) -> Result<T>,
) -> Result<T> {
    let refusal = match render(request.clone()) {
        Err(refusal @ (Error::Refused(_) | Error::Render(_))) => refusal,
        outcome => return outcome,
    };
    let asked = request.chat_template_kwargs.get(VARIABLE).and_then(|level| level.as_str());
    let Some(asked) = LEVELS.iter().position(|&level| Some(level) == asked) else { return Err(refusal) };
    let mut others: Vec<usize> = (1..LEVELS.len()).filter(|&other| other != asked).collect();
    others.sort_by_key(|&other| (other.abs_diff(asked), other < asked));
    for other in others {
        let mut request = request.clone();
        request.chat_template_kwargs.insert(VARIABLE.to_owned(), LEVELS[other].into());
        match render(request) {
            Err(Error::Refused(_) | Error::Render(_)) => {}
            outcome => return outcome,
        }
    }
    Err(refusal)
}
