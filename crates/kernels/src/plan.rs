use crate::Op;

/// The result of an op, named by the op's place in its plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// The place of its op in the plan.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Which rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// One for each token of the step, sequence after sequence.
    Tokens,
    /// Only those that the step selects, in the same order.
    Selected,
}

/// What a step wants from a plan, beyond its effects on caches and states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Outputs {
    /// The value [`Plan::hidden`].
    pub hidden: bool,
    /// The value [`Plan::logits`].
    pub logits: bool,
    /// The draw of [`Op::Sample`].
    pub tokens: bool,
}

/// A flat list of ops. Widths are fixed; only the number of rows varies from step to step.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub(crate) ops: Vec<Op>,
    pub(crate) shapes: Vec<(Rows, u32)>,
    pub(crate) hidden: Option<Value>,
    pub(crate) logits: Option<Value>,
}

impl Plan {
    /// The ops in order, each with the value that it makes.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = (Value, &Op)> + ExactSizeIterator {
        self.ops.iter().enumerate().map(|(index, op)| (Value(index as u32), op))
    }

    /// The op that makes `value`.
    pub fn op(&self, value: Value) -> &Op {
        &self.ops[value.index()]
    }

    /// The width of a row of `value`; 0 for an op that makes none.
    pub fn width(&self, value: Value) -> u32 {
        self.shapes[value.index()].1
    }

    /// Which rows `value` has.
    pub fn rows(&self, value: Value) -> Rows {
        self.shapes[value.index()].0
    }

    /// The selected rows that a step can read back as hidden states.
    pub fn hidden(&self) -> Option<Value> {
        self.hidden
    }

    /// The selected rows that a step can read back as logits, or sample from.
    pub fn logits(&self) -> Option<Value> {
        self.logits
    }

    /// The values that must outlive the step for `outputs`.
    pub fn results(&self, outputs: Outputs) -> impl Iterator<Item = Value> + use<> {
        self.hidden.filter(|_| outputs.hidden).into_iter().chain(self.logits.filter(|_| outputs.logits))
    }

    /// The ops that must run, in order: those with effects, and whatever they or `outputs` depend on.
    pub fn needed(&self, outputs: Outputs) -> Vec<Value> {
        let mut needed = vec![false; self.ops.len()];
        self.results(outputs).for_each(|value| needed[value.index()] = true);
        for (value, op) in self.ops().rev() {
            needed[value.index()] |= op.has_effect() || (outputs.tokens && matches!(op, Op::Sample { .. }));
            if needed[value.index()] {
                op.inputs().into_iter().for_each(|input| needed[input.index()] = true);
            }
        }
        self.ops().map(|(value, _)| value).filter(|value| needed[value.index()]).collect()
    }

    /// For each value by index, the needed ops that read it, in order.
    pub fn readers(&self, outputs: Outputs) -> Vec<Vec<Value>> {
        let mut readers = vec![Vec::new(); self.ops.len()];
        for value in self.needed(outputs) {
            self.op(value).inputs().into_iter().for_each(|input| readers[input.index()].push(value));
        }
        readers
    }
}
