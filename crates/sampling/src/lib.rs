//! Token sampling with a reproducible random stream.
