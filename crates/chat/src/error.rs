//! Why a prompt could not be made.

/// The result of loading or rendering a template.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a prompt could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files hold no template.
    #[error("the model has no chat template; supply one, or prompt it with raw text")]
    NoTemplate,
    /// The template's GGUF key has the wrong type.
    #[error(transparent)]
    Metadata(#[from] weftline_gguf::Error),
    /// The template does not parse.
    #[error("the chat template is not valid Jinja: {0}; supply another template")]
    Syntax(String),
    /// The template broke down on this request.
    #[error("the chat template failed on this request: {0}; change the request or supply another template")]
    Render(String),
    /// The template called `raise_exception` with this message.
    #[error("the model's chat template refused the request: {0}")]
    Refused(String),
    /// The template did more work than any sensible request needs.
    #[error(
        "the chat template passed its limit of {0} steps; shorten the conversation or supply another template"
    )]
    TooMuchWork(u64),
    /// The template, or what it made of this request, is longer than any real one.
    #[error("the chat template {what} {bytes} bytes, over the limit of {limit}; supply another template")]
    Limit {
        /// `has` or `printed`.
        what: &'static str,
        /// The length.
        bytes: usize,
        /// The most that it may be.
        limit: usize,
    },
    /// The request is not one that any template could render.
    #[error("invalid chat request: {0}")]
    Request(String),
    /// The template transformed a quoted marker so that it cannot be told from the template's own.
    #[error(
        "the request quotes the model's markers in a way that this template cannot keep as plain text; remove them"
    )]
    QuotedMarker,
    /// The date given for `strftime_now` does not parse.
    #[error("`{0}` is not a date; write it as YYYY-MM-DD")]
    Date(String),
}
