//! Decides which buffer holds each row of each matrix. Matrices that multiply the same input share a buffer,
//! so that one dispatch can do them all. A matrix that exceeds a binding is cut into shards. A buffer has
//! the rows of all its shards, and then their row factors in the same order.

use std::collections::HashMap;

use weftline_kernels::{Error, Op, Plan, Program, Result, Value, WeightId};

use super::Layout;
use super::row_factor::FACTOR_BYTES;

/// With its inputs and constants, a dispatch then has the eight bindings that every device allows.
const MAX_SIBLINGS: usize = 4;

/// Consecutive rows of one matrix in one buffer.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub layout: Layout,
    pub buffer: usize,
    /// Where its rows begin, in bytes.
    pub offset: u64,
    /// Where its row factors begin, in bytes.
    pub factor_offset: u64,
    pub first_row: u32,
    pub rows: u32,
}

impl Shard {
    pub fn bytes(&self) -> u64 {
        u64::from(self.rows) * u64::from(self.layout.row_bytes())
    }

    /// Where its row factors begin, in the words that a kernel counts.
    pub fn factor_word(&self) -> u32 {
        (self.factor_offset / FACTOR_BYTES) as u32
    }
}

#[derive(Debug, Default)]
pub struct Placement {
    shards: HashMap<WeightId, Vec<Shard>>,
    /// The size of each buffer, and the first matrix in it.
    pub buffers: Vec<(u64, WeightId)>,
}

/// A product's input, its matrix, and the route if it is a product with experts.
pub fn product(op: &Op) -> Option<(Value, WeightId, Option<Value>)> {
    match *op {
        Op::MatMul { x, weight, .. } => Some((x, weight, None)),
        Op::ExpertMatMul { x, weight, route } => Some((x, weight, Some(route))),
        _ => None,
    }
}

/// Groups the products among `ops` that can share a dispatch: they have the same input, treated alike.
pub fn siblings(program: &Program, plan: &Plan, ops: impl Iterator<Item = Value>) -> Vec<Vec<Value>> {
    let mut groups = Vec::<Vec<Value>>::new();
    let mut open = HashMap::new();
    for value in ops {
        let Some((x, weight, route)) = product(plan.op(value)) else { continue };
        let key = (x, route, program[weight].format.coding().is_some());
        match open.get(&key).and_then(|&group: &usize| groups.get_mut(group)) {
            Some(group) if group.len() < MAX_SIBLINGS => group.push(value),
            _ => {
                open.insert(key, groups.len());
                groups.push(vec![value]);
            }
        }
    }
    groups
}

/// The number of experts that `route` chooses among.
pub fn expert_count(plan: &Plan, route: Value) -> u32 {
    plan.op(route).inputs().first().map_or(1, |&logits| plan.width(logits))
}

impl Placement {
    /// Places every matrix of `program` in buffers of at most `limit` bytes.
    pub fn new(program: &Program, limit: u64) -> Result<Self> {
        let mut placement = Self::default();
        // Experts go first, as they alone cannot be cut at any row.
        for experts in [true, false] {
            for (_, plan) in program.plans() {
                for group in siblings(program, plan, plan.ops().map(|(value, _)| value)) {
                    let members = group.iter().filter_map(|&value| product(plan.op(value)));
                    let members = members.filter(|(_, _, route)| route.is_some() == experts);
                    let unit = |weight: WeightId, route: Option<Value>| {
                        route.map_or(1, |route| program[weight].rows / expert_count(plan, route))
                    };
                    placement.place(
                        program,
                        members.map(|(_, id, route)| (id, unit(id, route))).collect(),
                        limit,
                    )?;
                }
            }
        }
        for (_, op) in program.plans().flat_map(|(_, plan)| plan.ops()) {
            if let Op::Embed { table } = *op {
                placement.place(program, vec![(table, 1)], limit)?;
            }
        }
        Ok(placement)
    }

    /// Each matrix comes with the number of rows that must stay together.
    fn place(&mut self, program: &Program, matrices: Vec<(WeightId, u32)>, limit: u64) -> Result<()> {
        // Kernels read a buffer in pieces of 16 bytes.
        let limit = limit / 16 * 16;
        let mut members = Vec::new();
        let mut used = 0;
        for (id, unit) in matrices {
            if self.shards.contains_key(&id) {
                continue;
            }
            self.shards.insert(id, Vec::new());
            let weight = &program[id];
            let layout = Layout::new(weight.format, weight.columns);
            let row_bytes = u64::from(layout.row_bytes()) + FACTOR_BYTES;
            let block_bytes = u64::from(unit) * row_bytes;
            if block_bytes > limit {
                return Err(Error::Unsupported(format!(
                    "`{}` needs {block_bytes} bytes in one piece, but this GPU binds at most {limit}",
                    weight.name
                )));
            }
            let most = ((limit / block_bytes).min((weight.rows / unit).into()) as u32) * unit;
            for first_row in (0..weight.rows).step_by(most as usize) {
                let rows = most.min(weight.rows - first_row);
                let bytes = u64::from(rows) * row_bytes;
                if used + bytes > limit {
                    self.add_buffer(std::mem::take(&mut members));
                    used = 0;
                }
                used += bytes;
                members.push((id, Shard { layout, buffer: 0, offset: 0, factor_offset: 0, first_row, rows }));
            }
        }
        self.add_buffer(members);
        Ok(())
    }

    /// Gives `members` a buffer, if there are any, and fills in their places in it.
    fn add_buffer(&mut self, members: Vec<(WeightId, Shard)>) {
        let Some(&(first, _)) = members.first() else { return };
        let buffer = self.buffers.len();
        let mut offset = 0;
        let mut factor_offset: u64 = members.iter().map(|(_, shard)| shard.bytes()).sum();
        for (id, shard) in members {
            self.shards.entry(id).or_default().push(Shard { buffer, offset, factor_offset, ..shard });
            offset += shard.bytes();
            factor_offset += u64::from(shard.rows) * FACTOR_BYTES;
        }
        self.buffers.push((factor_offset.next_multiple_of(16), first));
    }

    /// None for a weight that is only used as a vector.
    pub fn shards(&self, weight: WeightId) -> &[Shard] {
        self.shards.get(&weight).map_or(&[], Vec::as_slice)
    }
}
