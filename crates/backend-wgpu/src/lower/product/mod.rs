//! Matrix products. One dispatch multiplies an input with all the matrices that read it. It takes in the norm
//! or gate before them, and the gate or residual sum after.

mod emit;
mod experts;
mod matvec;
mod segments;
mod tiling;

use std::collections::HashMap;

use weftline_kernels::{Activation, Op, Result, Value, WeightId};

use self::experts::Routing;
use super::Lowering;
use crate::rules::{Kernel, Rule, Work};
use crate::weights::{CHUNK, product, siblings};

/// Products with one input, and the ops that their dispatch takes in.
pub struct Fusion {
    rule: Rule,
    input: Input,
    members: Vec<Member>,
    routing: Option<Routing>,
    ending: Ending,
}

/// One matrix, and the value that its results go to.
#[derive(Clone, Copy)]
struct Member {
    weight: WeightId,
    bias: Option<WeightId>,
    out: Value,
}

#[derive(Clone, Copy)]
enum Input {
    Plain(Value),
    Normed { x: Value, weight: Option<WeightId>, eps: f32 },
    Gated { x: Value, gate: Value, activation: Activation },
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Plain,
    /// Adds this value to the one member's results.
    Residual(Value),
    /// The first member gates the second.
    Gate(Activation),
}

impl Lowering<'_> {
    /// Finds the fusions, each under the first of its products.
    pub(super) fn fuse_products(&mut self, ops: &[Value]) -> Result<HashMap<Value, Fusion>> {
        let mut fusions = HashMap::new();
        // The gates that are made at the end of one dispatch, and so cannot be at the start of another.
        let mut made = Vec::new();
        for group in siblings(self.program, self.plan, ops.iter().copied()) {
            let Some((x, weight, route)) = product(self.plan.op(group[0])) else { continue };
            let quantized = self.program[weight].format.coding().is_some();
            let chunks = self.program[weight].columns.div_ceil(CHUNK);
            let fills_subgroup = self.target.device.subgroup.is_some_and(|threads| chunks >= threads);
            let routing = route.map(|route| self.routing(route));
            let expert_rows = routing.map(|routing| routing.share(self.rows(x)));
            let work = Work::Product { quantized, expert_rows, fills_subgroup };
            let rule = self.choose(work, self.rows(x))?;
            let mut members: Vec<_> = group.iter().filter_map(|&value| self.member(value)).collect();
            let ending = self.take_in_ending(&mut members, rule.kernel, route.is_some());
            let input = if made.contains(&x) { Input::Plain(x) } else { self.take_in_input(x) };
            made.extend(members.iter().map(|member| member.out));
            self.fused.extend(members.iter().map(|member| member.out));
            fusions.insert(group[0], Fusion { rule, input, members, routing, ending });
        }
        Ok(fusions)
    }

    fn member(&self, out: Value) -> Option<Member> {
        match *self.plan.op(out) {
            Op::MatMul { weight, bias, .. } => Some(Member { weight, bias, out }),
            Op::ExpertMatMul { weight, .. } => Some(Member { weight, bias: None, out }),
            _ => None,
        }
    }

    /// Takes in the op that makes `value`, if only products need it.
    fn take_in_input(&mut self, value: Value) -> Input {
        let width = self.plan.width(value);
        let matrix_of =
            |reader: &Value| product(self.plan.op(*reader)).map(|(_, weight, _)| &self.program[weight]);
        let readers = &self.readers[value.index()];
        if self.is_result(value) || !readers.iter().all(|reader| matrix_of(reader).is_some()) {
            return Input::Plain(value);
        }
        // An expert that takes only a part of the row could not norm it.
        let whole_rows = readers.iter().filter_map(matrix_of).all(|matrix| matrix.columns == width);
        let input = match *self.plan.op(value) {
            Op::Norm { x, weight, size, eps } if size == width && whole_rows => {
                Input::Normed { x, weight, eps }
            }
            Op::Gate { gate, x, activation } if self.plan.width(gate) == width => {
                Input::Gated { x, gate, activation }
            }
            _ => return Input::Plain(value),
        };
        self.fused.insert(value);
        input
    }

    /// Takes in the one op that reads the members' results, and points them at its value.
    fn take_in_ending(&self, members: &mut [Member], kernel: Kernel, experts: bool) -> Ending {
        let reader = self.only_reader(members[0].out);
        let Some(reader) =
            reader.filter(|_| members.iter().all(|member| self.only_reader(member.out) == reader))
        else {
            return Ending::Plain;
        };
        let ending = match (self.plan.op(reader), &*members) {
            (&Op::Add { a, b }, [member]) if a.max(b) == member.out && !experts => Ending::Residual(a.min(b)),
            (&Op::Gate { gate, activation, .. }, [first, second])
                if kernel.is_matvec() && self.are_twins(first, second) =>
            {
                if second.out == gate {
                    members.swap(0, 1);
                }
                Ending::Gate(activation)
            }
            _ => return Ending::Plain,
        };
        members.iter_mut().for_each(|member| member.out = reader);
        ending
    }

    /// Whether one thread can read the same row of both matrices with the same code.
    fn are_twins(&self, first: &Member, second: &Member) -> bool {
        match (self.placement.shards(first.weight), self.placement.shards(second.weight)) {
            ([a], [b]) => {
                (a.buffer, a.layout, a.rows) == (b.buffer, b.layout, b.rows)
                    && first.bias.or(second.bias).is_none()
            }
            _ => false,
        }
    }
}
