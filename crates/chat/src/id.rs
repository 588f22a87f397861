//! Random ids for tool calls and responses.

use std::hash::{BuildHasher, RandomState};

/// Mistral's templates accept only call ids of nine letters and digits.
pub(crate) const CALL_ID_LENGTH: usize = 9;

const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

/// An id of `length` random letters and digits. It ignores the sampling seed, because ids in a conversation must differ.
pub fn fresh_id(length: usize) -> String {
    // In a browser the hasher's keys are only a counter, so the time is hashed too.
    let hasher = RandomState::new();
    let now = web_time::UNIX_EPOCH.elapsed().unwrap_or_default();
    let letter = |index| ALPHABET[(hasher.hash_one((now, index)) % ALPHABET.len() as u64) as usize];
    (0..length).map(letter).map(char::from).collect()
}
