//! Keeps the latest output items in memory, so that a request can refer to one by its id.
//!
//! Vercel's AI SDK sends an `item_reference` in place of the assistant's earlier text and reasoning. An id is
//! random, so only a client that has received an item can refer to it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// The most bytes of JSON that are kept.
pub(super) const CAPACITY: usize = 16 << 20;

/// The items of all models, since a conversation may change its model and outlive a loaded one.
static SHARED: LazyLock<Mutex<RecentItems>> = LazyLock::new(Mutex::default);

/// Items as JSON text. The least recently used ones make room for new ones.
#[derive(Default)]
pub(super) struct RecentItems {
    items: HashMap<String, Entry>,
    /// The id of each item, by its `last_use`.
    ids_by_use: BTreeMap<u64, String>,
    uses: u64,
    bytes: usize,
}

struct Entry {
    json: String,
    last_use: u64,
}

impl RecentItems {
    pub fn shared() -> MutexGuard<'static, Self> {
        SHARED.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps an item whose id is not in use.
    pub fn insert(&mut self, id: &str, json: String) {
        self.uses += 1;
        self.bytes += json.len();
        self.ids_by_use.insert(self.uses, id.to_owned());
        self.items.insert(id.to_owned(), Entry { json, last_use: self.uses });
        while self.bytes > CAPACITY
            && let Some((_, oldest)) = self.ids_by_use.pop_first()
        {
            self.bytes -= self.items.remove(&oldest).map_or(0, |entry| entry.json.len());
        }
    }

    /// The item with this id, which becomes the most recently used.
    pub fn get(&mut self, id: &str) -> Option<String> {
        let entry = self.items.get_mut(id)?;
        self.uses += 1;
        self.ids_by_use.remove(&entry.last_use);
        self.ids_by_use.insert(self.uses, id.to_owned());
        entry.last_use = self.uses;
        Some(entry.json.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::{CAPACITY, RecentItems};

    #[test]
    fn the_least_recently_used_item_makes_room() {
        let mut recent = RecentItems::default();
        let half = "x".repeat(CAPACITY / 2);
        recent.insert("used", half.clone());
        recent.insert("unused", half.clone());
        assert!(recent.get("used").is_some());
        recent.insert("new", half);

        assert!(recent.get("unused").is_none());
        assert!(recent.get("used").is_some());
        assert!(recent.get("new").is_some());
        assert_eq!(recent.bytes, CAPACITY);
    }
}
