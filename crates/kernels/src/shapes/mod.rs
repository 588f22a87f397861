//! The shape rule of every op. What passes here is all that a kernel has to handle.

mod caches;

use crate::error::ensure;
use crate::{
    BasisOp, BufferId, DeltaNet, Error, Format, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_SIZE, MAX_TAPS, Op, Plan,
    Program, Result, Rope, RopeParams, Rows, StateId, Value, Weight, WeightId,
};

pub fn head_size(size: u32) -> Result<()> {
    let fits = (8..=MAX_HEAD_SIZE).contains(&size) && size.is_multiple_of(8);
    ensure!(fits, Shape, "heads of {size} are not supported: use a multiple of 8 up to {MAX_HEAD_SIZE}");
    Ok(())
}

/// The rows and width of the value that `op` would make at the end of `plan`.
pub fn infer(program: &Program, plan: &Plan, op: &Op) -> Result<(Rows, u32)> {
    let scope = Scope { program, plan };
    let shape = || {
        let rows = scope.rows(op)?;
        let width = scope.width(op)?;
        ensure!(width <= MAX_SIZE.into(), Shape, "its width of {width} is over the limit of {MAX_SIZE}");
        Ok((rows, width as u32))
    };
    shape().map_err(|error| Error::Shape(format!("{}: {error}", op.name())))
}

fn positive(what: &str, value: f32) -> Result<()> {
    ensure!(value.is_finite() && value > 0.0, Shape, "{what} must be a positive number, not {value}");
    Ok(())
}

fn finite(what: &str, value: f32) -> Result<()> {
    ensure!(value.is_finite(), Shape, "{what} must be finite, not {value}");
    Ok(())
}

fn same(what: &str, found: u32, expected: u64) -> Result<()> {
    ensure!(u64::from(found) == expected, Shape, "{what} is {found}, but should be {expected}");
    Ok(())
}

/// How many `part`s make `whole`.
fn parts(whole: u32, part: u32) -> Result<u32> {
    ensure!(part > 0 && whole.is_multiple_of(part), Shape, "{whole} is not a multiple of {part}");
    Ok(whole / part)
}

struct Scope<'a> {
    program: &'a Program,
    plan: &'a Plan,
}

impl Scope<'_> {
    fn rows(&self, op: &Op) -> Result<Rows> {
        let mut rows = None;
        for input in op.inputs() {
            let exists = matches!(self.plan.shapes.get(input.index()), Some((_, 1..)));
            ensure!(exists, Shape, "{input:?} is not a value of this plan");
            let found = self.plan.rows(input);
            ensure!(*rows.get_or_insert(found) == found, Shape, "it mixes selected rows with the others");
        }
        let rows = rows.unwrap_or(Rows::Tokens);
        let positional = op.has_effect()
            || matches!(
                op,
                Op::Rope(_) | Op::Attention(_) | Op::Basis(BasisOp::Attention(_)) | Op::Select { .. }
            );
        ensure!(!positional || rows == Rows::Tokens, Shape, "it cannot follow a selection of rows");
        Ok(if matches!(op, Op::Select { .. }) { Rows::Selected } else { rows })
    }

    fn width(&self, op: &Op) -> Result<u64> {
        let width = |value| self.plan.width(value);
        Ok(u64::from(match *op {
            Op::Embed { table } => self.weight(table)?.columns,
            Op::Norm { x, weight, size, eps } => {
                parts(width(x), size)?;
                positive("epsilon", eps)?;
                self.vector_of(weight, size)?;
                width(x)
            }
            Op::MatMul { x, weight, bias } => {
                let Weight { name, columns, rows, .. } = self.weight(weight)?;
                same(&format!("the row length of `{name}`"), *columns, width(x).into())?;
                self.vector_of(bias, *rows)?;
                *rows
            }
            Op::Add { a, b } => same("the second width", width(b), width(a).into()).map(|()| width(a))?,
            Op::Scale { x, factor, weight } => {
                finite("the factor", factor)?;
                parts(width(x), weight.map_or(Ok(1), |weight| self.vector(weight))?)?;
                width(x)
            }
            Op::SoftCap { x, cap } => positive("the cap", cap).map(|()| width(x))?,
            Op::Gate { gate, x, .. } if width(gate) == 1 => width(x),
            Op::Gate { gate, x, .. } => {
                same("the gate's width", width(gate), width(x).into()).map(|()| width(x))?
            }
            Op::Slice { x, start, width: taken } => {
                let inside = taken > 0 && start.saturating_add(taken) <= width(x);
                ensure!(inside, Shape, "{taken} values from {start} are not within {}", width(x));
                taken
            }
            Op::Rope(ref rope) => self.rope(rope)?,
            Op::Hadamard { x, size } => {
                let fits = size.is_power_of_two() && (8..=MAX_HEAD_SIZE).contains(&size);
                ensure!(fits, Shape, "its size of {size} is not a power of two from 8 to {MAX_HEAD_SIZE}");
                parts(width(x), size).map(|_| width(x))?
            }
            Op::CacheWrite { keys, values, cache } => {
                self.entry(keys, values, self.plain(cache)?).map(|()| 0)?
            }
            Op::CacheAge { from, to, lag } => self.age(from, to, lag).map(|()| 0)?,
            Op::Attention(ref attention) => self.attention(attention)?,
            Op::Basis(BasisOp::Index { state, rows }) => {
                positive("the number of rows", rows as f32)?;
                self.state(state, u64::from(rows) + 1).map(|()| 2)?
            }
            Op::Basis(BasisOp::Write { keys, values, index, basis }) => {
                self.basis_write(keys, values, index, basis).map(|()| 0)?
            }
            Op::Basis(BasisOp::Attention(ref attention)) => self.basis_attention(attention)?,
            Op::Conv { x, weight, state, .. } => {
                let Weight { ref name, format, columns: taps, rows } = *self.weight(weight)?;
                ensure!(format == Format::F32, Shape, "`{name}` is {format}, but should be F32");
                ensure!(
                    (2..=MAX_TAPS).contains(&taps),
                    Shape,
                    "`{name}` has {taps} taps, not 2 to {MAX_TAPS}"
                );
                same(&format!("the row count of `{name}`"), rows, width(x).into())?;
                self.state(state, u64::from((taps - 1) * rows)).map(|()| rows)?
            }
            Op::DeltaNet(ref net) => self.delta_net(net)?,
            Op::Route { logits, count } => {
                let experts = width(logits);
                ensure!(
                    experts <= MAX_EXPERTS,
                    Shape,
                    "{experts} experts are over the limit of {MAX_EXPERTS}"
                );
                ensure!(
                    (1..=experts).contains(&count),
                    Shape,
                    "{count} of {experts} experts cannot be chosen"
                );
                2 * count
            }
            Op::ExpertMatMul { x, weight, route } => {
                let Weight { name, columns, rows, .. } = self.weight(weight)?;
                let (experts, count) = self.route(route)?;
                let fits = width(x) == *columns || Some(width(x)) == columns.checked_mul(count);
                ensure!(fits, Shape, "`{name}` has rows of {columns}, but its input is {} wide", width(x));
                parts(*rows, experts)? * count
            }
            Op::ExpertSum { x, route, scales } => {
                let (experts, count) = self.route(route)?;
                self.vector_of(scales, experts)?;
                parts(width(x), count)?
            }
            Op::Select { x } => width(x),
            Op::Store { x, buffer, column } => {
                let inside = column.saturating_add(width(x)) <= self.buffer(buffer)?;
                ensure!(inside, Shape, "{} values from column {column} overrun the buffer", width(x));
                0
            }
            Op::Load { buffer } => self.buffer(buffer)?,
            Op::Sample { logits } => {
                ensure!(self.plan.logits == Some(logits), Shape, "it must draw from the plan's logits");
                let first = !self.plan.ops.iter().any(|op| matches!(op, Op::Sample { .. }));
                ensure!(first, Shape, "a plan can draw only once");
                0
            }
        }))
    }

    fn rope(&self, rope: &Rope) -> Result<u32> {
        head_size(rope.head_size)?;
        parts(self.plan.width(rope.x), rope.head_size)?;
        self.rotation(rope.rotation(), rope.head_size)?;
        if let Some(scale) = rope.position_scale {
            finite("the position scale", scale.strength)?;
            positive("the period of the position scale", scale.period as f32)?;
        }
        Ok(self.plan.width(rope.x))
    }

    fn rotation(&self, rotation: RopeParams, head_size: u32) -> Result<()> {
        let turned = 2 * self.vector(rotation.frequencies)?;
        ensure!(turned <= head_size, Shape, "it would turn {turned} values of heads of {head_size}");
        finite("the magnitude", rotation.magnitude)
    }

    fn delta_net(&self, net: &DeltaNet) -> Result<u32> {
        head_size(net.head_size)?;
        positive("epsilon", net.eps)?;
        let heads = self.plan.width(net.alpha);
        parts(heads, net.key_heads)?;
        same("the width of beta", self.plan.width(net.beta), heads.into())?;
        let size = u64::from(net.head_size);
        same(
            "the width of its input",
            self.plan.width(net.qkv),
            u64::from(2 * net.key_heads + heads) * size,
        )?;
        self.vector_of(Some(net.decay), heads)?;
        self.vector_of(Some(net.alpha_bias), heads)?;
        self.state(net.state, u64::from(heads) * size * size)?;
        Ok(heads * net.head_size)
    }

    /// How many experts there are, and how many are chosen.
    fn route(&self, route: Value) -> Result<(u32, u32)> {
        match *self.plan.op(route) {
            Op::Route { logits, count } => Ok((self.plan.width(logits), count)),
            _ => Err(Error::Shape("its route does not come from a route op".into())),
        }
    }

    fn weight(&self, id: WeightId) -> Result<&Weight> {
        ensure!(id.index() < self.program.weights().len(), Shape, "{id:?} belongs to another program");
        Ok(&self.program[id])
    }

    fn vector(&self, id: WeightId) -> Result<u32> {
        let Weight { name, format, columns, rows } = self.weight(id)?;
        ensure!(*format == Format::F32 && *rows == 1, Shape, "`{name}` should be one row of F32");
        Ok(*columns)
    }

    fn vector_of(&self, id: Option<WeightId>, length: u32) -> Result<()> {
        let Some(id) = id else { return Ok(()) };
        let found = self.vector(id)?;
        same(&format!("the length of `{}`", self.program[id].name), found, length.into())
    }

    fn state(&self, id: StateId, size: u64) -> Result<()> {
        ensure!(id.index() < self.program.states().len(), Shape, "{id:?} belongs to another program");
        same("the size of its state", self.program[id], size)
    }

    fn buffer(&self, id: BufferId) -> Result<u32> {
        ensure!(id.index() < self.program.buffers().len(), Shape, "{id:?} belongs to another program");
        Ok(self.program[id].width)
    }
}
