//! A backend in a crate of its own, checked with the parity suite. It has five ops, and no KV caches or states.

use std::future::ready;
use std::sync::Arc;

use weftline_kernels::{
    Backend, BoxFuture, Capacity, Checker, Device, Error, Op, Output, Pending, Pool, Precision, Program,
    Result, Runner, SampledTokens, Step, StepInput, Value, WeightId,
};
use weftline_parity::{Suite, cases};

type Rows = Vec<Vec<f32>>;

struct Toy {
    device: Device,
    /// The fault that the suite must find.
    ignores_epsilon: bool,
}

impl Backend for Toy {
    fn device(&self) -> &Device {
        &self.device
    }

    fn compile(&self, program: Arc<Program>, capacity: Capacity, _: Precision) -> Result<Box<dyn Runner>> {
        for (_, op) in program.plans().flat_map(|(_, plan)| plan.ops()) {
            if !["embed", "add", "norm", "matmul", "select"].contains(&op.name()) {
                return Err(Error::Unsupported(format!("the toy has no `{}`", op.name())));
            }
        }
        let checker = Checker::new(program.clone(), capacity)?;
        let weights = vec![Rows::new(); program.weights().len()];
        Ok(Box::new(ToyRunner { program, checker, weights, ignores_epsilon: self.ignores_epsilon }))
    }
}

struct ToyRunner {
    program: Arc<Program>,
    checker: Checker,
    weights: Vec<Rows>,
    ignores_epsilon: bool,
}

impl ToyRunner {
    fn store(&mut self, id: WeightId, first_row: u32, bytes: &[u8]) -> Result<()> {
        self.checker.upload(id, first_row, bytes.len())?;
        let weight = &self.program[id];
        let values = weight.format.decode(bytes).expect("the checker admits only whole rows");
        self.weights[id.index()].extend(values.chunks(weight.columns as usize).map(<[f32]>::to_vec));
        Ok(())
    }

    fn run(&self, step: &Step) -> Output {
        let plan = &self.program[step.plan];
        let mut output =
            Output { sampled: vec![SampledTokens::default(); step.sequences.len()], ..Output::default() };
        for sequence in &step.sequences {
            let StepInput::Tokens { ids, .. } = &sequence.input else {
                unreachable!("no plan here can sample")
            };
            let mut values = Vec::new();
            for (_, op) in plan.ops() {
                values.push(self.compute(op, &values, ids, &sequence.select));
            }
            let read =
                |value: Option<Value>| value.map_or(Vec::new(), |value| values[value.index()].concat());
            output.hidden.extend(read(plan.hidden().filter(|_| step.read_hidden)));
            output.logits.extend(read(plan.logits().filter(|_| step.read_logits)));
        }
        output
    }

    fn compute(&self, op: &Op, values: &[Rows], ids: &[u32], select: &[u32]) -> Rows {
        let rows = |value: Value| values[value.index()].iter();
        let pick = |rows: &Rows, indices: &[u32]| indices.iter().map(|&i| rows[i as usize].clone()).collect();
        let entry = |vector: Option<WeightId>, i: usize| vector.map(|id| self.weights[id.index()][0][i]);
        match *op {
            Op::Embed { table } => pick(&self.weights[table.index()], ids),
            Op::Select { x } => pick(&values[x.index()], select),
            Op::Add { a, b } => {
                rows(a).zip(rows(b)).map(|(a, b)| a.iter().zip(b).map(|(a, b)| a + b).collect()).collect()
            }
            Op::Norm { x, weight, size, eps } => {
                let eps = if self.ignores_epsilon { f32::MIN_POSITIVE } else { eps };
                let norm = |run: &[f32]| -> Vec<f32> {
                    let root = (dot(run, run) / size as f32 + eps).sqrt();
                    run.iter().enumerate().map(|(i, x)| x / root * entry(weight, i).unwrap_or(1.0)).collect()
                };
                rows(x).map(|row| row.chunks(size as usize).flat_map(norm).collect()).collect()
            }
            Op::MatMul { x, weight, bias } => {
                let matrix = || self.weights[weight.index()].iter().enumerate();
                rows(x)
                    .map(|x| matrix().map(|(i, row)| dot(x, row) + entry(bias, i).unwrap_or(0.0)).collect())
                    .collect()
            }
            _ => unreachable!("`compile` refuses it"),
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

impl Runner for ToyRunner {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        Box::pin(ready(self.store(weight, first_row, bytes)))
    }

    fn limit(&self, _: Pool) -> u32 {
        0
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        Box::pin(ready(if size == 0 { Ok(()) } else { Err(Error::OutOfMemory(format!("{pool:?}"))) }))
    }

    fn release(&mut self, _: Pool) {}

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        Box::pin(ready(self.checker.submit(steps).map(|_| steps.iter().map(|step| self.run(step)).collect())))
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        Ok(self.checker.plan(step)?.ops().map(|(_, op)| op.name().into()).collect())
    }

    fn memory_in_use(&self) -> u64 {
        self.weights.iter().flatten().map(|row| 4 * row.len() as u64).sum()
    }
}

fn main() {
    let cases = cases();
    let suite = Suite::default().light(true);
    let run = |name: &str, ignores_epsilon| {
        let case = cases.iter().find(|case| case.name() == name).expect("there is such a case");
        case.run(&Toy { device: Device::new("a toy"), ignores_epsilon }, &suite)
    };
    for name in ["select", "add", "norm/rows", "norm/heads", "embed/Q4_K", "matmul/Q8_0", "refusal/uploads"] {
        run(name, false).unwrap_or_else(|failure| panic!("{failure}"));
        println!("{name} passes");
    }
    for (name, ignores_epsilon, problem) in [
        ("norm/rows", true, "numbers are wrong"),
        ("norm/heads", true, "numbers are wrong"),
        ("conv", false, "the toy has no `conv`"),
    ] {
        let failure = run(name, ignores_epsilon).expect_err("the suite has missed a fault");
        assert!(failure.problem.contains(problem), "{failure}");
        println!("{name} fails as it should: {}", failure.problem);
    }
}
