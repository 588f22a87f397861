//! Checks the reference against closed-form answers, for the ops that no outside model has.

use std::sync::Arc;

use futures_lite::future::block_on;
use weftline_backend_cpu::Reference;
use weftline_kernels::{
    Attention, Backend, Basis, BasisAttention, BasisOp, CacheEncoding, Capacity, Format, KvCacheId, Op,
    Pairing, PlanId, Pool, PositionScale, Precision, Program, Rope, RopeParams, Sequence, Sinks, Step,
    StepInput, Value, WeightId,
};

/// A program of one plan, with the values of its weights.
struct Model {
    program: Program,
    plan: PlanId,
    weights: Vec<Vec<f32>>,
}

impl Model {
    fn new() -> Self {
        let mut program = Program::new();
        let plan = program.add_plan();
        Self { program, plan, weights: Vec::new() }
    }

    fn push(&mut self, op: Op) -> Value {
        self.program.push(self.plan, op).unwrap()
    }

    fn weight(&mut self, columns: u32, values: Vec<f32>) -> WeightId {
        let id = self.program.add_weight("weight", Format::F32, columns, values.len() as u32 / columns);
        self.weights.push(values);
        id.unwrap()
    }

    /// Adds an input whose entries are `at(token, column)`, for tokens below 128.
    fn input(&mut self, width: u32, at: impl Fn(u32, u32) -> f32) -> Value {
        let table =
            self.weight(width, (0..128 * width).map(|index| at(index / width, index % width)).collect());
        self.push(Op::Embed { table })
    }

    fn cache(&mut self, window: Option<u32>, head_size: u32, encoding: CacheEncoding) -> KvCacheId {
        let group = self.program.add_kv_cache_group(window).unwrap();
        self.program.add_kv_cache(group, 1, head_size, encoding).unwrap()
    }

    /// Returns the rows of `x` for `ids`, which are fed five at a time.
    fn run(mut self, x: Value, ids: &[u32]) -> Vec<Vec<f32>> {
        let selected = self.push(Op::Select { x });
        let Self { mut program, plan, weights } = self;
        program.set_hidden(plan, selected).unwrap();
        let program = Arc::new(program);
        let capacity = Capacity { tokens: 5, selected: 5, slots: 1, decode_steps: 1 };
        let mut runner = Reference::new().compile(program.clone(), capacity, Precision::Exact).unwrap();
        for ((id, _), values) in program.weights().zip(weights) {
            block_on(runner.upload(id, 0, &Format::F32.encode(&values).unwrap())).unwrap();
        }
        for pool in program.kv_cache_groups().map(|(group, _)| Pool::Pages(group)).chain([Pool::StateSlots]) {
            block_on(runner.reserve(pool, 4)).unwrap();
        }
        let step = |(ids, position): (&[u32], u32)| {
            let pages = vec![vec![2, 0, 3, 1]; program.kv_cache_groups().len()];
            let mut sequence = Sequence::new(0, StepInput::Tokens { position, ids: ids.to_vec() }, pages);
            sequence.select = (0..ids.len() as u32).collect();
            let mut step = Step::new(plan, vec![sequence]);
            step.read_hidden = true;
            step
        };
        let outputs =
            block_on(runner.submit(&ids.chunks(5).zip((0..).step_by(5)).map(step).collect::<Vec<_>>()));
        let numbers: Vec<_> = outputs.unwrap().into_iter().flat_map(|output| output.hidden).collect();
        assert_eq!(numbers.len(), ids.len() * program[plan].width(x) as usize);
        numbers.chunks(program[plan].width(x) as usize).map(<[f32]>::to_vec).collect()
    }

    /// Checks that row `p` of `x` is `expected(p, column)` for the tokens 0, 1, 2 and so on.
    #[track_caller]
    fn gives(self, x: Value, rows: u32, expected: impl Fn(u32, u32) -> f32) {
        assert_near(&self.run(x, &(0..rows).collect::<Vec<_>>()), expected);
    }
}

#[track_caller]
fn assert_near(rows: &[Vec<f32>], expected: impl Fn(u32, u32) -> f32) {
    for (row, position) in rows.iter().zip(0..) {
        for (found, column) in row.iter().zip(0..) {
            let expected = expected(position, column);
            assert!(
                (found - expected).abs() < 1e-5,
                "row {position}, column {column} is {found}, not {expected}"
            );
        }
    }
}

fn one_hot(token: u32, column: u32) -> f32 {
    f32::from(token == column)
}

#[test]
fn the_hadamard_transform_of_a_unit_vector_is_a_walsh_function() {
    let mut model = Model::new();
    let x = model.input(128, one_hot);
    let y = model.push(Op::Hadamard { x, size: 64 });
    model.gives(y, 128, |j, i| {
        one_hot(j / 64, i / 64) * (-1.0_f32).powi((i & j & 63).count_ones() as i32) / 8.0
    });
}

#[test]
fn rope_stops_rotating_and_scaling_at_its_last_position() {
    let mut model = Model::new();
    let x = model.input(8, |_, column| one_hot(0, column));
    let frequencies = model.weight(1, vec![0.25]);
    let position_scale = Some(PositionScale { strength: 0.5, period: 4 });
    let last_position = Some(9);
    let y = model.push(Op::Rope(Rope {
        position_scale,
        last_position,
        ..Rope::new(x, 8, frequencies, Pairing::Adjacent)
    }));
    model.gives(y, 20, |position, column| {
        let (sin, cos) = (0.25 * position.min(9) as f32).sin_cos();
        (1.0 + 0.5 * ((position.min(9) / 4) as f32).ln_1p())
            * (cos * one_hot(0, column) + sin * one_hot(1, column))
    })
}

#[test]
fn blocks_round_to_their_own_grids() {
    // Heads of 24 have blocks of 8. Here the scales are 1, 2 and 0, and some values lie between two codes.
    for (encoding, block, rounded) in [
        (CacheEncoding::Q8_0, [-127.0, 0.5, 1.5, 2.5, -2.5, 126.6, 3.4, 0.0], [-127, 0, 2, 2, -2, 127, 3, 0]),
        (CacheEncoding::Q4_0, [-8.0, 8.0, 0.5, 1.5, -2.5, 6.6, -7.6, 0.0], [-8, 7, 0, 2, -2, 7, -8, 0]),
        (CacheEncoding::Q4_0, [8.0, -7.9, 0.5, 1.5, -2.5, 6.6, 7.6, 0.0], [8, -7, 0, 2, -2, 7, 8, 0]),
    ] {
        let mut model = Model::new();
        let scale = |column: u32| [1.0, 2.0, 0.0][column as usize / 8];
        let x = model.input(24, |_, column| scale(column) * block[column as usize % 8]);
        let cache = model.cache(None, 24, encoding);
        model.push(Op::CacheWrite { keys: x, values: x, cache });
        let y = model.push(Op::Attention(Attention::new(x, cache, 1.0).with_window(Some(1))));
        model.gives(y, 1, |_, column| scale(column) * rounded[column as usize % 8] as f32);
    }
}

/// Position `j` has the value `1` in column `j`, so a result shows the softmax weight of each position. The plain
/// queries score 0, and the queries for the sinks score ln 3. Column 127 holds 1/32 beside a 1 in column 126, and
/// `Q4_0` rounds that to zero.
#[test]
fn a_row_sees_its_window_the_sinks_and_the_older_positions_once_each() {
    const WINDOW: u32 = 7;
    for (count, is_tiered) in [(3, false), (3, true), (0, true), (32, true)] {
        let mut model = Model::new();
        let queries = model.input(128, |_, _| 0.0);
        let keys = model.input(128, |_, column| one_hot(0, column));
        let for_sinks = model.input(128, |_, column| 3.0_f32.ln() * one_hot(0, column));
        let values = model
            .input(128, |j, column| one_hot(j, column) + one_hot(126, column) + one_hot(127, column) / 32.0);
        let cache = model.cache(Some(WINDOW + 1), 128, CacheEncoding::F16);
        model.push(Op::CacheWrite { keys, values, cache });
        let older = is_tiered.then(|| model.cache(None, 128, CacheEncoding::Q4_0));
        older.map(|to| model.push(Op::CacheAge { from: cache, to, lag: WINDOW }));
        let window = Some(WINDOW);
        let sinks = (count > 0).then_some(Sinks { count, queries: for_sinks });
        let y = model.push(Op::Attention(
            Attention::new(queries, cache, 1.0).with_window(window).with_sinks(sinks).with_older(older),
        ));
        model.gives(y, 90, |p, column| {
            let is_old = |j: u32| j >= count && j + WINDOW <= p;
            let weight = |j: u32| match j {
                _ if j > p => 0.0,
                _ if is_old(j) => f32::from(is_tiered),
                _ if j + WINDOW <= p => 3.0,
                _ => 1.0,
            };
            let total: f32 = (0..=p).map(weight).sum();
            match column {
                126 => 1.0,
                127 => (0..=p).filter(|&j| !is_old(j)).map(weight).sum::<f32>() / total / 32.0,
                j => weight(j) / total,
            }
        });
    }
}

/// The basis table has two rows. The value of a token with a row comes back exactly, and the value of a token
/// without one loses its small column. Keys are `(1, 0)` rotated by the position, and every query is `(1, 0)`.
#[test]
fn a_basis_keeps_the_first_tokens_whole_and_rotates_their_keys() {
    let ids = [5, 5, 3, 5, 2, 3, 2, 4];
    let table_rows = [0, 0, 1, 0, 2, 1, 2, 2];
    let model = |reads_index: bool| {
        let mut model = Model::new();
        let keys = model.input(8, |_, column| one_hot(0, column));
        let values = model.input(8, |token, column| one_hot(token, column) + one_hot(7, column) / 32.0);
        let cache = model.cache(None, 8, CacheEncoding::Basis);
        let state = model.program.add_state(3).unwrap();
        let table = model.program.add_state(16).unwrap();
        let index = model.push(Op::Basis(BasisOp::Index { state, rows: 2 }));
        let basis = Basis { cache, table };
        model.push(Op::Basis(BasisOp::Write { keys, values, index, basis }));
        let rotation = Some(RopeParams {
            frequencies: model.weight(1, vec![0.5]),
            pairing: Pairing::Halves,
            magnitude: 1.0,
        });
        let y = model.push(Op::Basis(BasisOp::Attention(BasisAttention {
            queries: keys,
            basis,
            scale: 1.0,
            window: None,
            rotation,
        })));
        model.run(if reads_index { index } else { y }, &ids)
    };
    assert_near(&model(true), |p, column| {
        [table_rows[p as usize] as f32, f32::from(p == 0 || p == 2)][column as usize]
    });
    assert_near(&model(false), |p, column| {
        let weight = |j: usize| (0.5 * j as f32).cos().exp();
        let value =
            |j: usize| one_hot(ids[j], column) + one_hot(7, column) * f32::from(table_rows[j] < 2) / 32.0;
        (0..=p as usize).map(|j| weight(j) * value(j)).sum::<f32>()
            / (0..=p as usize).map(weight).sum::<f32>()
    });
}
