//! The prefix cache: a radix tree of token sequences whose keys and values are still in the pools.
//!
//! No node crosses a page's edge, so each names one page of every global group, valid from that page's
//! start to the node's end. Windows and recurrent state cannot be cut back, so a program with either
//! resumes only at the end of a node that has a checkpoint.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weftline_kernels::PAGE_TOKENS;

use super::allocator::Holder;
use super::pools::{Pools, State, Unit};

type NodeId = u64;
/// A time of last use, and what was used. Sets of these are in order of eviction.
type Stamp = (u64, NodeId);

const ROOT: NodeId = 0;
/// Roughly what a node takes on the host. Counting it bounds the tree even if nodes hold no page.
const NODE_BYTES: u64 = 512;

#[derive(Debug, Default)]
struct Node {
    parent: NodeId,
    /// The position of its first token.
    start: u32,
    tokens: Vec<u32>,
    pages: Vec<Unit>,
    /// By their first token.
    children: BTreeMap<u32, NodeId>,
    used: u64,
    checkpoint: Option<(u64, State)>,
}

impl Node {
    fn end(&self) -> u32 {
        self.start + self.tokens.len() as u32
    }
}

/// Where a sequence can begin.
#[derive(Debug)]
pub(crate) struct Start {
    pub state: State,
    /// The tokens that `state` has consumed.
    pub length: u32,
    /// The tokens that some earlier sequence shares, which may be more.
    pub shared: u32,
}

#[derive(Debug)]
pub(super) struct PrefixCache {
    nodes: HashMap<NodeId, Node>,
    leaves: BTreeSet<Stamp>,
    checkpoints: BTreeSet<Stamp>,
    /// Gives both times and node ids.
    clock: u64,
}

/// The most that the nodes of one sequence take.
pub(super) fn host_bytes(tokens: usize) -> u64 {
    tokens as u64 * NODE_BYTES
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> u32 {
    a.iter().zip(b).take_while(|(a, b)| a == b).count() as u32
}

impl PrefixCache {
    pub fn new() -> Self {
        let nodes = HashMap::from([(ROOT, Node::default())]);
        Self { nodes, leaves: BTreeSet::new(), checkpoints: BTreeSet::new(), clock: 0 }
    }

    pub fn bytes(&self, pools: &Pools) -> u64 {
        pools.bytes(|pool| pool.held_by(Holder::Cache)) + (self.nodes.len() as u64 - 1) * NODE_BYTES
    }

    /// The longest prefix of `tokens` that a sequence can resume from.
    pub fn find(&mut self, pools: &mut Pools, tokens: &[u32]) -> Start {
        let (mut path, shared) = self.walk(tokens);
        let (mut state, mut length) = (pools.empty_state(), shared);
        if !pools.shapes.iter().all(|shape| shape.is_global()) {
            let usable = |id| self.nodes[id].checkpoint.is_some() && self.nodes[id].end() <= shared;
            path.truncate(path.iter().rposition(usable).map_or(0, |last| last + 1));
            let last = path.last().copied().unwrap_or(ROOT);
            length = self.nodes[&last].end();
            if let Some(checkpoint) = self.take_checkpoint(last) {
                state = checkpoint.duplicate();
                self.put_checkpoint(last, checkpoint);
            }
        }
        for node in path.iter().map(|id| &self.nodes[id]) {
            for &(pool, page) in &node.pages {
                // Of the nodes within one page, the last has the copy that holds them all.
                state.tables[pool].units.truncate((node.start / PAGE_TOKENS) as usize);
                state.tables[pool].units.push_back(page);
            }
        }
        self.touch(path.last().copied().unwrap_or(ROOT));
        pools.retain(state.units(), Holder::Sequence);
        Start { state, length, shared }
    }

    /// Shares the pages that `state` has for `tokens`, and its windows and slot too if `checkpoint`.
    pub fn insert(&mut self, pools: &mut Pools, tokens: &[u32], state: &State, checkpoint: bool) {
        let (path, mut start) = self.walk(tokens);
        let (mut last, length) = (path.last().copied().unwrap_or(ROOT), tokens.len() as u32);
        if start < self.nodes[&last].end() && (start < length || checkpoint) {
            last = self.split(pools, last, start);
        }
        while start < length {
            let page = start / PAGE_TOKENS;
            let end = length.min((page + 1) * PAGE_TOKENS);
            let global = (0..pools.shapes.len()).filter(|&pool| pools.shapes[pool].is_global());
            let pages: Vec<_> = global.map(|pool| (pool, state.tables[pool].units[page as usize])).collect();
            self.move_to(pools, last, page, &pages);
            let tokens = tokens[start as usize..end as usize].to_vec();
            last = self.add(pools, Node { parent: last, start, tokens, pages, ..Node::default() });
            start = end;
        }
        self.touch(last);
        if checkpoint && last != ROOT {
            let kept = self.take_checkpoint(last).unwrap_or_else(|| {
                let new = pools.checkpoint(state, length);
                pools.retain(new.units(), Holder::Cache);
                new
            });
            self.put_checkpoint(last, kept);
        }
    }

    /// Drops the leaf or checkpoint that was used least recently, if there is any.
    pub fn evict(&mut self, pools: &mut Pools) -> bool {
        match (self.checkpoints.first(), self.leaves.first()) {
            (Some(checkpoint), Some(leaf)) if checkpoint < leaf => self.evict_checkpoint(pools),
            _ => self.evict_leaf(pools),
        }
    }

    pub fn evict_checkpoint(&mut self, pools: &mut Pools) -> bool {
        let Some(&(_, id)) = self.checkpoints.first() else { return false };
        pools.release(self.take_checkpoint(id).iter().flat_map(State::units), Holder::Cache);
        true
    }

    pub fn evict_leaf(&mut self, pools: &mut Pools) -> bool {
        let Some((used, id)) = self.leaves.pop_first() else { return false };
        pools.release(self.take_checkpoint(id).iter().flat_map(State::units), Holder::Cache);
        let leaf = self.nodes.remove(&id).expect("a leaf is a node");
        pools.release(leaf.pages, Holder::Cache);
        self.update(leaf.parent, |parent| {
            parent.children.remove(&leaf.tokens[0]);
            // Using a node uses all before it, but only the last is stamped.
            parent.used = parent.used.max(used);
        });
        true
    }

    /// The nodes that `tokens` passes through, the last perhaps in part, and how many tokens match.
    fn walk(&self, tokens: &[u32]) -> (Vec<NodeId>, u32) {
        let (mut path, mut node, mut matched) = (Vec::new(), &self.nodes[&ROOT], 0);
        while matched == node.end()
            && let Some(child) = tokens.get(matched as usize).and_then(|token| node.children.get(token))
        {
            path.push(*child);
            node = &self.nodes[child];
            matched += common_prefix(&node.tokens, &tokens[matched as usize..]);
        }
        (path, matched)
    }

    /// Points node `id` and those before it in `page` at `pages`, a longer copy of theirs. Without this, a
    /// sequence that is resumed often would hold one copy of a page for each time.
    fn move_to(&mut self, pools: &mut Pools, mut id: NodeId, page: u32, pages: &[Unit]) {
        while id != ROOT && self.nodes[&id].start / PAGE_TOKENS == page {
            let node = self.node(id);
            pools.retain(pages.iter().copied(), Holder::Cache);
            pools.release(std::mem::replace(&mut node.pages, pages.to_vec()), Holder::Cache);
            id = node.parent;
        }
    }

    /// Moves the tokens of node `id` before `position` to a new parent, which it returns.
    fn split(&mut self, pools: &mut Pools, id: NodeId, position: u32) -> NodeId {
        let node = self.node(id);
        let tokens = node.tokens.drain(..(position - node.start) as usize).collect();
        let (start, children) = (node.start, BTreeMap::from([(node.tokens[0], id)]));
        let (parent, pages, used) = (node.parent, node.pages.clone(), node.used);
        let head = self.add(pools, Node { parent, start, tokens, pages, children, used, checkpoint: None });
        let node = self.node(id);
        (node.parent, node.start) = (head, position);
        head
    }

    fn add(&mut self, pools: &mut Pools, node: Node) -> NodeId {
        let id = self.tick();
        pools.retain(node.pages.iter().copied(), Holder::Cache);
        self.update(node.parent, |parent| {
            parent.children.insert(node.tokens[0], id);
        });
        self.nodes.insert(id, node);
        id
    }

    fn touch(&mut self, id: NodeId) {
        let now = self.tick();
        self.update(id, |node| node.used = now);
    }

    /// Changes a node, and keeps `leaves` true.
    fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let node = self.nodes.get_mut(&id).expect("ids name nodes");
        self.leaves.remove(&(node.used, id));
        change(node);
        if id != ROOT && node.children.is_empty() {
            self.leaves.insert((node.used, id));
        }
    }

    fn take_checkpoint(&mut self, id: NodeId) -> Option<State> {
        let (used, state) = self.node(id).checkpoint.take()?;
        self.checkpoints.remove(&(used, id));
        Some(state)
    }

    fn put_checkpoint(&mut self, id: NodeId, state: State) {
        let now = self.tick();
        self.node(id).checkpoint = Some((now, state));
        self.checkpoints.insert((now, id));
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).expect("ids name nodes")
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
