use std::ops::Index;

use crate::error::ensure;
use crate::{Format, MAX_HEAD_SIZE, MAX_SIZE, Op, PAGE_TOKENS, Plan, Pool, Result, Rows, Value, shapes};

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

/// Caches that share a page table: page `n` of the group is page `n` of each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// No attention over the group looks further back than this, so older pages can be reused.
    pub window: Option<u32>,
}

/// The keys and values of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cache {
    /// Whose page table it follows.
    pub group: GroupId,
    /// The number of key heads, and of value heads.
    pub heads: u32,
    /// The width of a head: a multiple of 8.
    pub head_size: u32,
    /// How it is stored.
    pub encoding: CacheEncoding,
}

impl Cache {
    /// The size of one page of keys and one of values.
    pub fn page_bytes(&self) -> u64 {
        let bits = match self.encoding {
            CacheEncoding::F32 => 32,
            CacheEncoding::F16 => 16,
        };
        2 * u64::from(PAGE_TOKENS) * u64::from(self.heads * self.head_size) * bits / 8
    }
}

/// How a cache stores its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheEncoding {
    /// Exactly.
    F32,
    /// Rounded to half precision.
    F16,
}

/// Everything that a backend compiles at once: plans, and the weights, caches, recurrent states and
/// buffers that they share. An id is valid only for the program that gave it.
#[derive(Clone, Debug, Default)]
pub struct Program {
    weights: Vec<Weight>,
    groups: Vec<Group>,
    caches: Vec<Cache>,
    states: Vec<u32>,
    buffers: Vec<u32>,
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
    /// Names a [`Group`].
    GroupId => groups: Group;
    /// Names a [`Cache`].
    CacheId => caches: Cache;
    /// Names a recurrent state, which is this many f32 in every slot.
    StateId => states: u32;
    /// Names a buffer that passes rows of this width from one step to another.
    BufferId => buffers: u32;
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
    pub fn add_group(&mut self, window: Option<u32>) -> Result<GroupId> {
        sized("the attention window", window.unwrap_or(1))?;
        Ok(GroupId(append(&mut self.groups, Group { window })))
    }

    /// Declares a key/value cache.
    pub fn add_cache(
        &mut self,
        group: GroupId,
        heads: u32,
        head_size: u32,
        encoding: CacheEncoding,
    ) -> Result<CacheId> {
        ensure!(group.index() < self.groups.len(), Shape, "{group:?} belongs to another program");
        shapes::head_size(head_size)?;
        ensure!((1..=MAX_SIZE / MAX_HEAD_SIZE).contains(&heads), Shape, "a cache cannot have {heads} heads");
        Ok(CacheId(append(&mut self.caches, Cache { group, heads, head_size, encoding })))
    }

    /// Declares a recurrent state of `size` numbers a slot. Each backend chooses their order.
    pub fn add_state(&mut self, size: u32) -> Result<StateId> {
        Ok(StateId(append(&mut self.states, sized("the size of a recurrent state", size)?)))
    }

    /// Declares a buffer for [`Op::Store`] and [`Op::Load`].
    pub fn add_buffer(&mut self, width: u32) -> Result<BufferId> {
        Ok(BufferId(append(&mut self.buffers, sized("the width of a buffer", width)?)))
    }

    /// Starts an empty plan.
    pub fn add_plan(&mut self) -> PlanId {
        PlanId(append(&mut self.plans, Plan::default()))
    }

    /// Appends `op` to `plan` if its shapes fit, and returns the value that it makes.
    pub fn push(&mut self, plan: PlanId, op: Op) -> Result<Value> {
        let shape = shapes::infer(self, self.plan(plan)?, &op)?;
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

    pub(crate) fn plan(&self, plan: PlanId) -> Result<&Plan> {
        ensure!(plan.index() < self.plans.len(), Shape, "{plan:?} belongs to another program");
        Ok(&self[plan])
    }

    /// The bytes of one page or slot of `pool`, over all of its caches or states.
    pub fn unit_bytes(&self, pool: Pool) -> u64 {
        match pool {
            Pool::Pages(group) => {
                self.caches.iter().filter(|c| c.group == group).map(Cache::page_bytes).sum()
            }
            Pool::Slots => self.states.iter().map(|&size| 4 * u64::from(size)).sum(),
        }
    }
}
