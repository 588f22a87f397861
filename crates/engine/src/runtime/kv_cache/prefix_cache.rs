//! Prefix caching: a radix tree of token sequences whose KV cache entries are still in the pools, with
//! least-recently-used eviction. Each [`Variant`] has a tree of its own.
//!
//! No node crosses a page boundary. So each node names one page of every full-attention group, which is
//! valid from the page's start to the node's end. Sliding windows and recurrent state cannot be rewound, so
//! a model with either resumes only at the end of a node that has a checkpoint.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weftline_kernels::PAGE_TOKENS;

use super::allocator::Holder;
use super::pools::{Block, Pools, SequenceCache};
use crate::runtime::variant::Variant;

type NodeId = u64;

/// Roughly what a node takes on the host. Counting it bounds the tree even if nodes hold no page.
const NODE_BYTES: u64 = 512;

/// When a node or its checkpoint was last used. These sort in the order of eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct LastUse {
    time: u64,
    node: NodeId,
}

#[derive(Debug, Default)]
struct Node {
    parent: NodeId,
    /// The position of the node's first token.
    start: u32,
    /// Only a root has none.
    tokens: Vec<u32>,
    pages: Vec<Block>,
    /// The children, by their first token.
    children: BTreeMap<u32, NodeId>,
    last_used: u64,
    checkpoint: Option<StateCheckpoint>,
}

/// The sliding windows and recurrent state at the end of a node.
#[derive(Debug)]
struct StateCheckpoint {
    last_used: u64,
    cache: SequenceCache,
}

impl Node {
    fn end(&self) -> u32 {
        self.start + self.tokens.len() as u32
    }

    fn is_root(&self) -> bool {
        self.tokens.is_empty()
    }
}

/// The part of a prompt that need not be computed.
#[derive(Debug)]
pub(crate) struct PrefixHit {
    pub cache: SequenceCache,
    /// How many tokens `cache` holds.
    pub length: u32,
    /// How many tokens the prompt shares with an earlier sequence. Without a checkpoint there, this is more
    /// than `length`.
    pub shared: u32,
}

#[derive(Debug, Default)]
pub(super) struct PrefixCache {
    roots: HashMap<Variant, NodeId>,
    nodes: HashMap<NodeId, Node>,
    leaves: BTreeSet<LastUse>,
    checkpoints: BTreeSet<LastUse>,
    /// A counter that gives both times of use and node ids.
    clock: u64,
}

/// The most host memory that the nodes of one sequence take.
pub(super) fn max_host_bytes(tokens: usize) -> u64 {
    tokens as u64 * NODE_BYTES
}

/// How many tokens `a` and `b` begin with in common.
pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> u32 {
    a.iter().zip(b).take_while(|(a, b)| a == b).count() as u32
}

impl PrefixCache {
    pub fn bytes(&self, pools: &Pools) -> u64 {
        let nodes = (self.nodes.len() - self.roots.len()) as u64;
        pools.bytes(|allocator| allocator.held_by(Holder::PrefixCache)) + nodes * NODE_BYTES
    }

    /// The longest prefix of `tokens` that a sequence can resume from. The result holds references to its
    /// blocks.
    pub fn find(&mut self, pools: &mut Pools, variant: Variant, tokens: &[u32]) -> PrefixHit {
        let root = self.root(variant);
        let (mut path, shared) = self.walk(root, tokens);
        let mut cache = pools.empty_cache();
        let mut length = shared;
        if pools.needs_checkpoints() {
            let can_resume = |id| self.nodes[id].checkpoint.is_some() && self.nodes[id].end() <= shared;
            path.truncate(path.iter().rposition(can_resume).map_or(0, |index| index + 1));
            let last = path.last().copied().unwrap_or(root);
            length = self.nodes[&last].end();
            if let Some(checkpoint) = self.take_checkpoint(last) {
                cache = checkpoint.duplicate();
                self.put_checkpoint(last, checkpoint);
            }
        }
        for id in &path {
            let node = &self.nodes[id];
            for page in &node.pages {
                // Of the nodes within one page, the last has the copy of the page that holds them all.
                let blocks = &mut cache.tables[page.pool].blocks;
                blocks.truncate((node.start / PAGE_TOKENS) as usize);
                blocks.push_back(page.index);
            }
        }
        self.touch(path.last().copied().unwrap_or(root));
        pools.retain(cache.blocks(), Holder::Sequence);
        PrefixHit { cache, length, shared }
    }

    /// Takes references to the full-attention pages that `cache` has for `tokens`. With `checkpoint`, it also
    /// takes the sliding windows and the recurrent state.
    pub fn insert(
        &mut self,
        pools: &mut Pools,
        variant: Variant,
        tokens: &[u32],
        cache: &SequenceCache,
        checkpoint: bool,
    ) {
        let root = self.root(variant);
        let (path, mut start) = self.walk(root, tokens);
        let mut last = path.last().copied().unwrap_or(root);
        let length = tokens.len() as u32;
        if start < self.nodes[&last].end() && (start < length || checkpoint) {
            last = self.split(pools, last, start);
        }
        while start < length {
            let page = start / PAGE_TOKENS;
            let end = length.min((page + 1) * PAGE_TOKENS);
            let mut pages = Vec::new();
            for (pool, spec) in pools.specs.iter().enumerate() {
                if spec.is_full_attention() {
                    pages.push(Block { pool, index: cache.tables[pool].blocks[page as usize] });
                }
            }
            self.replace_page(pools, last, page, &pages);
            let tokens = tokens[start as usize..end as usize].to_vec();
            last = self.add(pools, Node { parent: last, start, tokens, pages, ..Node::default() });
            start = end;
        }
        self.touch(last);

        if checkpoint && last != root {
            let kept = self.take_checkpoint(last).unwrap_or_else(|| {
                let new = pools.checkpoint(cache, length);
                pools.retain(new.blocks(), Holder::PrefixCache);
                new
            });
            self.put_checkpoint(last, kept);
        }
    }

    /// Evicts the least recently used leaf or checkpoint. Returns whether there was any.
    pub fn evict(&mut self, pools: &mut Pools) -> bool {
        match (self.checkpoints.first(), self.leaves.first()) {
            (Some(checkpoint), Some(leaf)) if checkpoint < leaf => self.evict_checkpoint(pools),
            _ => self.evict_leaf(pools),
        }
    }

    /// Evicts the least recently used checkpoint. Returns whether there was any.
    pub fn evict_checkpoint(&mut self, pools: &mut Pools) -> bool {
        let Some(&oldest) = self.checkpoints.first() else { return false };
        self.release_checkpoint(pools, oldest.node);
        true
    }

    /// Evicts the least recently used leaf. Returns whether there was any.
    pub fn evict_leaf(&mut self, pools: &mut Pools) -> bool {
        let Some(oldest) = self.leaves.pop_first() else { return false };
        self.release_checkpoint(pools, oldest.node);
        let leaf = self.nodes.remove(&oldest.node).expect("a leaf is a node");
        pools.release(leaf.pages, Holder::PrefixCache);
        self.update(leaf.parent, |parent| {
            parent.children.remove(&leaf.tokens[0]);
            // A lookup uses every node on its path, but records the time only in the last.
            parent.last_used = parent.last_used.max(oldest.time);
        });
        true
    }

    fn root(&mut self, variant: Variant) -> NodeId {
        if let Some(&root) = self.roots.get(&variant) {
            return root;
        }
        let root = self.tick();
        self.nodes.insert(root, Node::default());
        self.roots.insert(variant, root);
        root
    }

    /// The nodes below `root` that `tokens` passes through, the last perhaps in part, and how many tokens
    /// match.
    fn walk(&self, root: NodeId, tokens: &[u32]) -> (Vec<NodeId>, u32) {
        let mut path = Vec::new();
        let mut node = &self.nodes[&root];
        let mut matched = 0;
        while matched == node.end()
            && let Some(token) = tokens.get(matched as usize)
            && let Some(child) = node.children.get(token)
        {
            path.push(*child);
            node = &self.nodes[child];
            matched += common_prefix(&node.tokens, &tokens[matched as usize..]);
        }
        (path, matched)
    }

    /// Makes node `id` and its ancestors within page number `page` use `pages`, which are fuller copies of
    /// their own. Otherwise a sequence that is resumed often would hold one copy of a page for each time.
    fn replace_page(&mut self, pools: &mut Pools, mut id: NodeId, page: u32, pages: &[Block]) {
        loop {
            let node = self.node_mut(id);
            if node.is_root() || node.start / PAGE_TOKENS != page {
                return;
            }
            pools.retain(pages.iter().copied(), Holder::PrefixCache);
            pools.release(std::mem::replace(&mut node.pages, pages.to_vec()), Holder::PrefixCache);
            id = node.parent;
        }
    }

    /// Moves the tokens of node `id` before `position` to a new parent, which it returns.
    fn split(&mut self, pools: &mut Pools, id: NodeId, position: u32) -> NodeId {
        let node = self.node_mut(id);
        let tokens = node.tokens.drain(..(position - node.start) as usize).collect();
        let parent = Node {
            parent: node.parent,
            start: node.start,
            tokens,
            pages: node.pages.clone(),
            children: BTreeMap::from([(node.tokens[0], id)]),
            last_used: node.last_used,
            checkpoint: None,
        };
        let parent = self.add(pools, parent);
        let node = self.node_mut(id);
        node.parent = parent;
        node.start = position;
        parent
    }

    fn add(&mut self, pools: &mut Pools, node: Node) -> NodeId {
        let id = self.tick();
        pools.retain(node.pages.iter().copied(), Holder::PrefixCache);
        self.update(node.parent, |parent| {
            parent.children.insert(node.tokens[0], id);
        });
        self.nodes.insert(id, node);
        id
    }

    fn touch(&mut self, id: NodeId) {
        let now = self.tick();
        self.update(id, |node| node.last_used = now);
    }

    /// Changes a node, and keeps the set of leaves up to date.
    fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let node = self.nodes.get_mut(&id).expect("ids name nodes");
        self.leaves.remove(&LastUse { time: node.last_used, node: id });
        change(node);
        if !node.is_root() && node.children.is_empty() {
            self.leaves.insert(LastUse { time: node.last_used, node: id });
        }
    }

    fn release_checkpoint(&mut self, pools: &mut Pools, id: NodeId) {
        if let Some(cache) = self.take_checkpoint(id) {
            pools.release(cache.blocks(), Holder::PrefixCache);
        }
    }

    fn take_checkpoint(&mut self, id: NodeId) -> Option<SequenceCache> {
        let checkpoint = self.node_mut(id).checkpoint.take()?;
        self.checkpoints.remove(&LastUse { time: checkpoint.last_used, node: id });
        Some(checkpoint.cache)
    }

    /// Gives a node a checkpoint, which counts as used now.
    fn put_checkpoint(&mut self, id: NodeId, cache: SequenceCache) {
        let now = self.tick();
        self.node_mut(id).checkpoint = Some(StateCheckpoint { last_used: now, cache });
        self.checkpoints.insert(LastUse { time: now, node: id });
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).expect("ids name nodes")
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
