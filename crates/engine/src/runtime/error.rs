/// The result of a call to an [`Engine`](crate::Engine).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an engine could not start, or a request was refused or failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(
        "the prompt has {tokens} tokens, but the context holds {context}; shorten it or raise the context"
    )]
    PromptTooLong { tokens: usize, context: u32 },
    #[error("the prompt has no tokens; give at least one")]
    EmptyPrompt,
    #[error("token {token} is outside the vocabulary of {vocabulary}")]
    Token { token: u32, vocabulary: u32 },
    #[error("position {position} is out of range; it must be below {end}")]
    Position { position: u32, end: u32 },
    /// A setting is out of range, or no token could be sampled.
    #[error(transparent)]
    Sampling(weftline_sampling::Error),
    #[error(
        "the model produced a number that is not finite; try an f32 cache (--cache-type f32) in case its \
         keys or values outgrow f16, or else download it again"
    )]
    NonFinite,
    #[error("the constraint on the reply failed: {0}")]
    Constraint(String),
    /// Code that the request brought along panicked. Other requests are not affected.
    #[error("the request's {culprit} panicked: {message}")]
    Panicked { culprit: &'static str, message: String },
    #[error("the snapshot belongs to another model; take it again with this one")]
    ForeignSnapshot,
    #[error("the prompt must begin with the {tokens} tokens of its snapshot, and add at least one")]
    SnapshotMismatch { tokens: usize },
    #[error("the queue is full, with {limit} requests open; try again when some have ended")]
    QueueFull { limit: usize },
    #[error(
        "a context of {context} tokens does not fit in memory, which has room for {fits}; use a smaller context or model"
    )]
    ContextTooLarge { context: u32, fits: u32 },
    #[error("out of memory for a sequence of {tokens} tokens; use a shorter text or a smaller model")]
    OutOfMemory { tokens: usize },
    /// An option is out of range, or needs something that the model lacks.
    #[error("{0}")]
    Invalid(String),
    #[error("the request was cancelled")]
    Cancelled,
    /// Every pending and later call fails with this.
    #[error("the device was lost ({0}); load the model again")]
    DeviceLost(String),
    /// A step failed. That ends the requests that were running, and no others.
    #[error(transparent)]
    Backend(weftline_kernels::Error),
    #[error("the engine's loop has stopped; load the model again")]
    Stopped,
}

impl From<weftline_kernels::Error> for Error {
    fn from(error: weftline_kernels::Error) -> Self {
        match error {
            weftline_kernels::Error::DeviceLost(cause) => Self::DeviceLost(cause),
            other => Self::Backend(other),
        }
    }
}

impl From<weftline_sampling::Error> for Error {
    fn from(error: weftline_sampling::Error) -> Self {
        match error {
            weftline_sampling::Error::NonFinite => Self::NonFinite,
            weftline_sampling::Error::Token { token, vocabulary } => Self::Token { token, vocabulary },
            other => Self::Sampling(other),
        }
    }
}
