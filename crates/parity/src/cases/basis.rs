//! The `basis` KV cache. A key must depend on more than its token, so a second plan feeds the keys and values
//! through buffers. The test chooses each of them so that its difference from its basis vector rounds in only one
//! way.

use std::collections::HashMap;

use weftline_kernels::{
    Basis, BasisAttention, BasisOp, BlockCopy, CacheEncoding, KvCache, Op, PlanId, Pool, Precision, Result,
    RopeParams, Step, Value,
};

use super::attention::HEADS;
use super::layers::{PAIRINGS, frequencies};
use crate::harness::Harness;
use crate::kv_rows;
use crate::model::Model;
use crate::sequences::TestSequence;
use crate::test_round::{Outcome, TestRound};
use crate::tolerance::Tolerance;

/// The feeding plan's token `CHOICES * b + d` is basis `b` plus difference `d`. Choice 0 of each is zeros.
const CHOICES: u32 = 11;

/// Adds a value to the current plan whose rows the plan `feeder` has just stored.
fn add_fed_value(model: &mut Model, feeder: PlanId, cache: KvCache) -> Result<Value> {
    let width = cache.width();
    let main = std::mem::replace(&mut model.plan, feeder);
    let mut choices = |prepare: fn(Vec<f32>) -> Vec<f32>| {
        let rows = (1..CHOICES).map(|_| prepare(kv_rows::row(&mut model.rng, &cache)));
        [vec![0.0; width as usize]].into_iter().chain(rows).collect::<Vec<_>>()
    };
    let bases = choices(|row| row);
    let differences = choices(kv_rows::nudged);
    let x = model.input_rows(width, |_, token| {
        let basis = token / CHOICES % CHOICES;
        let difference = token % CHOICES;
        bases[basis as usize]
            .iter()
            .zip(&differences[difference as usize])
            .map(|(b, d)| b + d / 2.0)
            .collect()
    })?;
    let buffer = model.program.add_buffer(width, model.capacity.tokens)?;
    model.push(Op::Store { x, buffer, column: 0 })?;
    model.plan = main;
    // `b` is all zeros, except for the poison tokens.
    let a = model.push(Op::Load { buffer })?;
    let b = model.input_sized(width, &[0.0])?;
    model.push(Op::Add { a, b })
}

/// Three sequences on a model with a `basis` cache.
struct BasisSequences {
    harness: Harness,
    feeder: PlanId,
    table_rows: u32,
    vocabulary: u32,
    seqs: [TestSequence; 3],
    /// For each sequence, the basis vector that each token in its table was given.
    tables: [HashMap<u32, u32>; 3],
}

impl BasisSequences {
    fn advance(&mut self, rows: [u32; 3]) -> Outcome {
        let mut feeding = Vec::new();
        let mut attending = Vec::new();
        let rng = &mut self.harness.rng;
        for ((seq, table), rows) in self.seqs.iter_mut().zip(&mut self.tables).zip(rows) {
            let ids: Vec<_> = (0..rows).map(|_| rng.below(self.vocabulary)).collect();
            let choose = |&id: &u32| match table.get(&id) {
                Some(basis) => CHOICES * basis + rng.below(CHOICES),
                None if table.len() as u32 == self.table_rows => rng.below(CHOICES),
                None => CHOICES * *table.entry(id).or_insert(1 + rng.below(CHOICES - 1)),
            };
            if rows > 0 {
                feeding.push(seq.clone().feed(&ids.iter().map(choose).collect::<Vec<_>>()));
                attending.push(seq.feed(&ids));
            }
        }
        self.harness
            .check(&[Step::new(self.feeder, feeding), self.harness.step_with_outputs(attending)])
            .map(drop)
    }

    /// Makes the second sequence a copy of the first.
    fn fork(&mut self) -> Outcome {
        let [source, fork, _] = &mut self.seqs;
        let mut step = Step::new(self.harness.plan, Vec::new());
        for pool in self.harness.pools() {
            let blocks = |seq: &TestSequence| match pool {
                Pool::StateSlots => vec![seq.state_slot],
                Pool::Pages(group) => seq.block_tables[group.index()].clone(),
            };
            let pairs = blocks(source).into_iter().zip(blocks(fork));
            step.copies.extend(pairs.map(|(from, to)| BlockCopy { pool, from, to }));
        }
        fork.length = source.length;
        self.tables[1] = self.tables[0].clone();
        self.harness.check(&[step]).map(drop)
    }
}

/// With `fills`, there are more distinct tokens than rows in the basis table.
pub fn run(test: &mut TestRound, fills: bool) -> Outcome {
    let (table_rows, vocabulary) =
        test.cycle(if fills { &[(5, 9), (33, 131), (1, 3)] } else { &[(200, 131), (7, 7), (70, 40)] });
    let (head_size, gqa_ratio) = test.cycle(HEADS);
    let heads = if head_size > 128 { 1 } else { test.within(1..4) };
    let gqa_ratio = gqa_ratio.min(test.by_effort(2, 8));
    let mut model = test.model();
    let window = test.cycle(&[None, Some(37), None, None, Some(1)]);
    let group = model.program.add_kv_cache_group(window)?;
    let cache = model.program.add_kv_cache(group, heads, head_size, CacheEncoding::Basis)?;
    let shape = model.program[cache];
    let feeder = model.next_plan();
    let keys = add_fed_value(&mut model, feeder, shape)?;
    let values = add_fed_value(&mut model, feeder, shape)?;
    let basis = Basis { cache, table: model.program.add_state(table_rows * shape.width())? };
    let state = model.program.add_state(table_rows + 1)?;
    let index = model.push(Op::Basis(BasisOp::Index { state, rows: table_rows }))?;
    model.push(Op::Basis(BasisOp::Write { keys, values, index, basis }))?;

    let frequencies = frequencies(&mut model, test.one_of(&[head_size / 2, head_size / 4]))?;
    let rotation =
        RopeParams { frequencies, pairing: test.one_of(&PAIRINGS), magnitude: test.one_of(&[1.0, 1.2]) };
    let rotation = Some(rotation).filter(|_| !fills || test.cycle(&[true, false]));
    let queries = model.input_sized(shape.width() * gqa_ratio, &[1.0, 0.1])?;
    let scale = (head_size as f32).sqrt().recip();
    let attended = model.push(Op::Basis(BasisOp::Attention(BasisAttention {
        queries,
        basis,
        scale,
        window,
        rotation,
    })))?;
    model.read(attended)?;
    model.read_too(index)?;

    let mut harness = test.start(&model, Precision::Fast, Tolerance::CHAIN)?;
    let [_, few, some, many] = test.row_counts();
    let seqs = harness.new_sequences([some + many + 2 * few + 8; 3])?;
    let mut sequences =
        BasisSequences { harness, feeder, table_rows, vocabulary, seqs, tables: Default::default() };
    for rows in [[1, 0, few], [few, 3, 0], [1, 1, 0], [some, 0, 0]] {
        sequences.advance(rows)?;
    }
    sequences.fork()?;
    for rows in [[1, few, 0], [many, 0, 0], [1, 1, 1]] {
        sequences.advance(rows)?;
    }
    // A new sequence in a used state slot finds its table empty.
    sequences.seqs[0].length = 0;
    sequences.tables[0] = HashMap::new();
    sequences.advance([few, 0, 0])?;
    sequences.advance([1, 1, 1])
}
