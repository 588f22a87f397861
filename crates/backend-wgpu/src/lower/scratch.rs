//! Memory planning for temporaries: those whose lifetimes do not overlap share a buffer. They cannot share one arena,
//! because a dispatch cannot both read and write a buffer, and wgpu's barriers cover whole buffers.

use std::collections::HashMap;

use super::{Dispatch, Lowered};
use crate::resource::Resource;

/// Renames each temporary to the first buffer of its width that is free for the temporary's whole lifetime. `sizes` has
/// the bytes of each resource that grows with the bucket.
pub fn share(mut dispatches: Vec<Dispatch>, sizes: &HashMap<Resource, u64>) -> Lowered {
    let mut last_use = HashMap::new();
    for (at, dispatch) in dispatches.iter().enumerate() {
        for &resource in &dispatch.resources {
            last_use.insert(resource, at);
        }
    }

    let mut pools = HashMap::<u32, Pool>::new();
    let mut new_names = HashMap::new();
    let mut needs = HashMap::<Resource, u64>::new();
    for (at, dispatch) in dispatches.iter_mut().enumerate() {
        for resource in &mut dispatch.resources {
            let Some(&size) = sizes.get(resource) else { continue };
            if let Resource::Scratch { width, .. } = *resource {
                let until = last_use[resource];
                *resource = *new_names.entry(*resource).or_insert_with(|| {
                    let index = pools.entry(width).or_default().reserve(at, until);
                    Resource::Scratch { width, index }
                });
            }
            let need = needs.entry(*resource).or_default();
            *need = size.max(*need);
        }
    }
    Lowered { dispatches, needs: needs.into_iter().collect() }
}

/// The buffers for the temporaries of one width.
#[derive(Default)]
struct Pool {
    /// For each buffer, the last dispatch that uses its current temporary.
    taken_until: Vec<usize>,
}

impl Pool {
    /// Reserves a buffer for the dispatches `from..=until`, and returns the buffer's index.
    fn reserve(&mut self, from: usize, until: usize) -> u32 {
        if let Some(index) = self.taken_until.iter().position(|&last| last < from) {
            self.taken_until[index] = until;
            return index as u32;
        }
        self.taken_until.push(until);
        self.taken_until.len() as u32 - 1
    }
}
