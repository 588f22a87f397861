//! The basis cache. A key must depend on more than its token, so a second plan feeds the keys and values through
//! buffers, and the test chooses each so that its difference from its basis rounds in only one way.

use std::collections::HashMap;

use weftline_kernels::{
    Basis, BasisAttention, BasisOp, BlockCopy, CacheEncoding, KvCache, Op, PlanId, Pool, Precision, Result,
    RopeParams, Step, Value,
};

use super::attention::HEADS;
use super::layers::{PAIRINGS, frequencies};
use crate::model::Model;
use crate::pair::Pair;
use crate::storable;
use crate::strand::Strand;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial};

/// The feeding plan's token `CHOICES * b + d` is basis `b` plus difference `d`. Choice 0 of each is zeros.
const CHOICES: u32 = 11;

/// A value whose rows `feeder` has just stored.
fn fed(model: &mut Model, feeder: PlanId, cache: KvCache) -> Result<Value> {
    let width = cache.width();
    let main = std::mem::replace(&mut model.plan, feeder);
    let mut choices = |prepare: fn(Vec<f32>) -> Vec<f32>| {
        let rows = (1..CHOICES).map(|_| prepare(storable::row(&mut model.noise, &cache)));
        [vec![0.0; width as usize]].into_iter().chain(rows).collect::<Vec<_>>()
    };
    let bases = choices(|row| row);
    let differences = choices(storable::nudged);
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
    // Zeros, except for the poisonous tokens.
    let a = model.push(Op::Load { buffer })?;
    let b = model.input_sized(width, &[0.0])?;
    model.push(Op::Add { a, b })
}

struct Talk {
    pair: Pair,
    feeder: PlanId,
    table_rows: u32,
    vocabulary: u32,
    strands: [Strand; 3],
    /// For each strand, the basis that each token in its table was given.
    tables: [HashMap<u32, u32>; 3],
}

impl Talk {
    fn advance(&mut self, rows: [u32; 3]) -> Outcome {
        let mut feeding = Vec::new();
        let mut attending = Vec::new();
        let noise = &mut self.pair.noise;
        for ((strand, table), rows) in self.strands.iter_mut().zip(&mut self.tables).zip(rows) {
            let ids: Vec<_> = (0..rows).map(|_| noise.below(self.vocabulary)).collect();
            let choose = |&id: &u32| match table.get(&id) {
                Some(basis) => CHOICES * basis + noise.below(CHOICES),
                None if table.len() as u32 == self.table_rows => noise.below(CHOICES),
                None => CHOICES * *table.entry(id).or_insert(1 + noise.below(CHOICES - 1)),
            };
            if rows > 0 {
                feeding.push(strand.clone().feed(&ids.iter().map(choose).collect::<Vec<_>>()));
                attending.push(strand.feed(&ids));
            }
        }
        self.pair.check(&[Step::new(self.feeder, feeding), self.pair.reading(attending)]).map(drop)
    }

    /// Makes the second strand a copy of the first.
    fn fork(&mut self) -> Outcome {
        let [source, fork, _] = &mut self.strands;
        let mut step = Step::new(self.pair.plan, Vec::new());
        for pool in self.pair.pools() {
            let places = |strand: &Strand| match pool {
                Pool::StateSlots => vec![strand.state_slot],
                Pool::Pages(group) => strand.pages[group.index()].clone(),
            };
            let pairs = places(source).into_iter().zip(places(fork));
            step.copies.extend(pairs.map(|(from, to)| BlockCopy { pool, from, to }));
        }
        fork.length = source.length;
        self.tables[1] = self.tables[0].clone();
        self.pair.check(&[step]).map(drop)
    }
}

/// With `fills`, there are more tokens than rows in the table.
pub fn run(t: &mut Trial, fills: bool) -> Outcome {
    let (table_rows, vocabulary) =
        t.cycle(if fills { &[(5, 9), (33, 131), (1, 3)] } else { &[(200, 131), (7, 7), (70, 40)] });
    let (head_size, sharing) = t.cycle(HEADS);
    let heads = if head_size > 128 { 1 } else { t.within(1..4) };
    let sharing = sharing.min(t.by_effort(2, 8));
    let mut model = t.model();
    let window = t.cycle(&[None, Some(37), None, None, Some(1)]);
    let group = model.program.add_kv_cache_group(window)?;
    let cache = model.program.add_kv_cache(group, heads, head_size, CacheEncoding::Basis)?;
    let shape = model.program[cache];
    let feeder = model.next_plan();
    let keys = fed(&mut model, feeder, shape)?;
    let values = fed(&mut model, feeder, shape)?;
    let basis = Basis { cache, table: model.program.add_state(table_rows * shape.width())? };
    let state = model.program.add_state(table_rows + 1)?;
    let index = model.push(Op::Basis(BasisOp::Index { state, rows: table_rows }))?;
    model.push(Op::Basis(BasisOp::Write { keys, values, index, basis }))?;

    let frequencies = frequencies(&mut model, t.one_of(&[head_size / 2, head_size / 4]))?;
    let rotation = RopeParams { frequencies, pairing: t.one_of(&PAIRINGS), magnitude: t.one_of(&[1.0, 1.2]) };
    let rotation = Some(rotation).filter(|_| !fills || t.cycle(&[true, false]));
    let queries = model.input_sized(shape.width() * sharing, &[1.0, 0.1])?;
    let scale = (head_size as f32).sqrt().recip();
    let mixed = model.push(Op::Basis(BasisOp::Attention(BasisAttention {
        queries,
        basis,
        scale,
        window,
        rotation,
    })))?;
    model.read(mixed)?;
    model.read_too(index)?;

    let mut pair = t.start(&model, Precision::Fast, Tolerance::CHAIN)?;
    let [_, few, some, many] = t.row_counts();
    let strands = pair.strands([some + many + 2 * few + 8; 3])?;
    let mut talk = Talk { pair, feeder, table_rows, vocabulary, strands, tables: Default::default() };
    [[1, 0, few], [few, 3, 0], [1, 1, 0], [some, 0, 0]]
        .into_iter()
        .try_for_each(|rows| talk.advance(rows))?;
    talk.fork()?;
    [[1, few, 0], [many, 0, 0], [1, 1, 1]].into_iter().try_for_each(|rows| talk.advance(rows))?;
    // A new sequence in a used state slot finds its table empty.
    talk.strands[0].length = 0;
    talk.tables[0] = HashMap::new();
    [[few, 0, 0], [1, 1, 1]].into_iter().try_for_each(|rows| talk.advance(rows))
}
