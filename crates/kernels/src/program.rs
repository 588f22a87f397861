use std::ops::Index;

use crate::error::ensure;
use crate::{
    Attention, CacheEncoding, Format, KvCache, KvCacheGroup, MAX_HEAD_SIZE, MAX_SIZE, Op, Plan, Pool, Result,
    Rows, Value, shapes,
};

/// A matrix of a model's parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Weight {
    /// For error messages and profiles.
    pub name: String,
    /// How the rows that are uploaded are stored.
    pub format: Format,
    /// The length of a row.
    pub columns: u32,
    /// The number of rows.
    pub rows: u32,
}

impl Weight {
    /// The stored size of one row.
    pub fn row_bytes(&self) -> usize {
        self.format.bytes_for(self.columns.into()) as usize
    }

    /// The stored size of all rows.
    pub fn bytes(&self) -> u64 {
        self.row_bytes() as u64 * u64::from(self.rows)
    }
}

/// Rows of f32 that outlive the op that stored them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Buffer {
    /// The length of a row.
    pub width: u32,
    /// The number of rows, which may be fewer or more than a step can have.
    pub rows: u32,
}

/// Everything that a backend compiles at once: plans, and the weights, caches, recurrent states and
/// buffers that they share. An id is valid only for the program that gave it.
#[derive(Clone, Debug, Default)]
pub struct Program {
    weights: Vec<Weight>,
    kv_cache_groups: Vec<KvCacheGroup>,
    kv_caches: Vec<KvCache>,
    states: Vec<u32>,
    buffers: Vec<Buffer>,
    plans: Vec<Plan>,
}

macro_rules! ids {
    ($($(#[$doc:meta])* $id:ident => $list:ident: $item:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $id(u32);

        impl $id {
            /// Counts from 0, in the order of adding.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl Index<$id> for Program {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$list[id.index()]
            }
        }

        impl Program {
            #[doc = concat!("Every [`", stringify!($id), "`] and what it names.")]
            pub fn $list(&self) -> impl ExactSizeIterator<Item = ($id, &$item)> {
                self.$list.iter().enumerate().map(|(index, item)| ($id(index as u32), item))
            }
        }
    )*};
}

ids! {
    /// Names a [`Weight`].
    WeightId => weights: Weight;
    /// Names a [`KvCacheGroup`].
    KvCacheGroupId => kv_cache_groups: KvCacheGroup;
    /// Names a [`KvCache`].
    KvCacheId => kv_caches: KvCache;
    /// Names a recurrent state, which is this many f32 in every state slot.
    StateId => states: u32;
    /// Names a [`Buffer`].
    BufferId => buffers: Buffer;
    /// Names a [`Plan`].
    PlanId => plans: Plan;
}

fn append<T>(list: &mut Vec<T>, item: T) -> u32 {
    list.push(item);
    list.len() as u32 - 1
}

fn sized(what: &str, size: u32) -> Result<u32> {
    ensure!((1..=MAX_SIZE).contains(&size), Shape, "{what} is {size}, but must be from 1 to {MAX_SIZE}");
    Ok(size)
}

impl Program {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a weight, whose rows are uploaded after compiling.
    pub fn add_weight(&mut self, name: &str, format: Format, columns: u32, rows: u32) -> Result<WeightId> {
        sized(&format!("the row length of `{name}`"), columns)?;
        sized(&format!("the row count of `{name}`"), rows)?;
        let whole = (columns as usize).is_multiple_of(format.block_weights());
        ensure!(whole, Shape, "`{name}` has rows of {columns}, which are not whole {format} blocks");
        Ok(WeightId(append(&mut self.weights, Weight { name: name.into(), format, columns, rows })))
    }

    /// Declares a group of caches. Every sequence of a step has a page table for each group.
    pub fn add_kv_cache_group(&mut self, window: Option<u32>) -> Result<KvCacheGroupId> {
        sized("the attention window", window.unwrap_or(1))?;
        Ok(KvCacheGroupId(append(
            &mut self.kv_cache_groups,
            KvCacheGroup { window, keeps_first_page: false },
        )))
    }

    /// Declares a key/value cache.
    pub fn add_kv_cache(
        &mut self,
        group: KvCacheGroupId,
        heads: u32,
        head_size: u32,
        encoding: CacheEncoding,
    ) -> Result<KvCacheId> {
        ensure!(group.index() < self.kv_cache_groups.len(), Shape, "{group:?} belongs to another program");
        shapes::head_size(head_size)?;
        ensure!((1..=MAX_SIZE / MAX_HEAD_SIZE).contains(&heads), Shape, "a cache cannot have {heads} heads");
        Ok(KvCacheId(append(&mut self.kv_caches, KvCache { group, heads, head_size, encoding })))
    }

    /// Declares a recurrent state of `size` numbers a state slot. Each backend chooses their order.
    pub fn add_state(&mut self, size: u32) -> Result<StateId> {
        Ok(StateId(append(&mut self.states, sized("the size of a recurrent state", size)?)))
    }

    /// Declares a buffer for [`Op::Store`] and [`Op::Load`].
    pub fn add_buffer(&mut self, width: u32, rows: u32) -> Result<BufferId> {
        sized("the width of a buffer", width)?;
        sized("the row count of a buffer", rows)?;
        Ok(BufferId(append(&mut self.buffers, Buffer { width, rows })))
    }

    /// Starts an empty plan.
    pub fn add_plan(&mut self) -> PlanId {
        PlanId(append(&mut self.plans, Plan::default()))
    }

    /// Appends `op` to `plan` if its shapes fit, and returns the value that it makes.
    pub fn push(&mut self, plan: PlanId, op: Op) -> Result<Value> {
        let shape = shapes::infer(self, self.plan(plan)?, &op)?;
        if let Op::Attention(Attention { cache, policy, .. }) = op
            && policy.sinks.is_some()
        {
            let group = self[cache].group;
            self.kv_cache_groups[group.index()].keeps_first_page = true;
        }
        let plan = &mut self.plans[plan.index()];
        plan.shapes.push(shape);
        Ok(Value(append(&mut plan.ops, op)))
    }

    /// Names the value that steps read back as hidden states.
    pub fn set_hidden(&mut self, plan: PlanId, value: Value) -> Result<()> {
        self.check_result(plan, value, self.plan(plan)?.hidden)?;
        self.plans[plan.index()].hidden = Some(value);
        Ok(())
    }

    /// Names the value that steps read back as logits, and that [`Op::Sample`] may draw from.
    pub fn set_logits(&mut self, plan: PlanId, value: Value) -> Result<()> {
        self.check_result(plan, value, self.plan(plan)?.logits)?;
        self.plans[plan.index()].logits = Some(value);
        Ok(())
    }

    fn check_result(&self, plan: PlanId, value: Value, earlier: Option<Value>) -> Result<()> {
        ensure!(earlier.is_none(), Shape, "a plan's results can be named only once");
        let selected = matches!(self[plan].shapes.get(value.index()), Some((Rows::Selected, 1..)));
        ensure!(selected, Shape, "a plan's results must be selected rows");
        Ok(())
    }

    fn plan(&self, plan: PlanId) -> Result<&Plan> {
        ensure!(plan.index() < self.plans.len(), Shape, "{plan:?} belongs to another program");
        Ok(&self[plan])
    }

    /// The bytes of one page or state slot of `pool`, over all of its caches or states.
    pub fn block_bytes(&self, pool: Pool) -> u64 {
        match pool {
            Pool::Pages(group) => {
                self.kv_caches.iter().filter(|c| c.group == group).map(KvCache::page_bytes).sum()
            }
            Pool::StateSlots => self.states.iter().map(|&size| 4 * u64::from(size)).sum(),
        }
    }
}
