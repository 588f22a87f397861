//! Ids for calls and replies.

use std::hash::{BuildHasher, RandomState};

/// Mistral's templates accept only call ids of nine letters and digits.
pub(crate) const CALL_ID_LENGTH: usize = 9;

const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

/// Random letters and digits. They ignore the sampling seed, since a conversation's ids must differ.
pub(crate) fn fresh_id(length: usize) -> String {
    // In a browser the hasher's keys are only a counter, so the time goes in as well.
    let (hasher, now) = (RandomState::new(), web_time::UNIX_EPOCH.elapsed().unwrap_or_default());
    let letter = |index| ALPHABET[(hasher.hash_one((now, index)) % ALPHABET.len() as u64) as usize];
    (0..length).map(letter).map(char::from).collect()
}
