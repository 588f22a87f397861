//! Lets temporaries whose lives do not overlap share a buffer. They cannot share one arena: a buffer cannot be
//! both read and written by a dispatch, and wgpu's barriers cover whole buffers.

use std::collections::HashMap;

use super::{Dispatch, Lowered};
use crate::resource::Resource;

/// Renames each temporary to the first buffer of its width that is free for all of its life.
pub fn share(mut dispatches: Vec<Dispatch>, sizes: &HashMap<Resource, u64>) -> Lowered {
    let mut last_use = HashMap::new();
    for (at, dispatch) in dispatches.iter().enumerate() {
        last_use.extend(dispatch.resources.iter().map(|&resource| (resource, at)));
    }
    // For each width, the dispatch until which each of its buffers is taken.
    let mut taken = HashMap::<u32, Vec<usize>>::new();
    let (mut names, mut needs) = (HashMap::new(), HashMap::<Resource, u64>::new());
    for (at, dispatch) in dispatches.iter_mut().enumerate() {
        for resource in &mut dispatch.resources {
            let Some(&size) = sizes.get(resource) else { continue };
            if let Resource::Scratch { width, .. } = *resource {
                *resource = *names.entry(*resource).or_insert_with(|| {
                    let buffers = taken.entry(width).or_default();
                    let index = buffers.iter().position(|&until| until < at).unwrap_or(buffers.len());
                    buffers.resize(buffers.len().max(index + 1), 0);
                    buffers[index] = last_use[resource];
                    Resource::Scratch { width, index: index as u32 }
                });
            }
            let need = needs.entry(*resource).or_default();
            *need = size.max(*need);
        }
    }
    Lowered { dispatches, needs: needs.into_iter().collect() }
}
