//! The suite can fail: it passes the reference, and catches the reference with one thing done wrong.

use std::sync::Arc;

use weftline_backend_cpu::Reference;
use weftline_kernels::{
    Backend, BoxFuture, Capacity, Device, Draw, Input, Output, Pending, Pool, Precision, Program, Result,
    Runner, Sequence, Step, WeightId,
};
use weftline_parity::{Suite, cases};

/// Changes what goes into a reference and what comes out of it.
#[derive(Clone, Copy)]
struct Fault {
    step: fn(&mut Step),
    sequence: fn(&mut Sequence),
    output: fn(&mut Output),
    rounds_inputs: bool,
}

const NONE: Fault = Fault { step: |_| {}, sequence: |_| {}, output: |_| {}, rounds_inputs: false };

struct Broken(Fault, Device);

impl Backend for Broken {
    fn device(&self) -> &Device {
        &self.1
    }

    fn compile(&self, program: Arc<Program>, capacity: Capacity, _: Precision) -> Result<Box<dyn Runner>> {
        let reference = if self.0.rounds_inputs { Reference::rounding_inputs() } else { Reference::new() };
        Ok(Box::new(BrokenRunner(self.0, reference.compile(program, capacity, Precision::Fast)?)))
    }
}

struct BrokenRunner(Fault, Box<dyn Runner>);

impl Runner for BrokenRunner {
    fn upload(&mut self, weight: WeightId, first_row: u32, bytes: &[u8]) -> Pending<()> {
        self.1.upload(weight, first_row, bytes)
    }

    fn limit(&self, pool: Pool) -> u32 {
        self.1.limit(pool)
    }

    fn reserve(&mut self, pool: Pool, size: u32) -> BoxFuture<'_, Result<()>> {
        self.1.reserve(pool, size)
    }

    fn submit(&mut self, steps: &[Step]) -> Pending<Vec<Output>> {
        let (fault, mut steps) = (self.0, steps.to_vec());
        for step in &mut steps {
            (fault.step)(step);
            step.sequences.iter_mut().for_each(fault.sequence);
        }
        let pending = self.1.submit(&steps);
        Box::pin(async move {
            let mut outputs = pending.await?;
            outputs.iter_mut().for_each(fault.output);
            Ok(outputs)
        })
    }

    fn explain(&mut self, step: &Step) -> Result<Vec<String>> {
        self.1.explain(step)
    }

    fn memory_in_use(&self) -> u64 {
        self.1.memory_in_use()
    }
}

/// The failure of `case` on a backend with `fault`, which it passes without.
#[track_caller]
fn caught(case: &str, fault: Fault) -> String {
    let case = cases().into_iter().find(|other| other.name() == case).unwrap();
    let run = |fault| case.run(&Broken(fault, Device::new("broken")), &Suite::default().seed(5).rounds(0..2));
    run(NONE).unwrap_or_else(|failure| panic!("{failure}"));
    run(fault).expect_err("the fault went unnoticed").to_string()
}

fn change_last(output: &mut Output, change: fn(f32) -> f32) {
    output.hidden.iter_mut().chain(&mut output.logits).last().into_iter().for_each(|x| *x = change(*x));
}

#[test]
fn a_small_error_in_one_number_is_reported_with_all_that_is_needed_to_find_it() {
    let failure = caught("matmul/Q4_K", Fault { output: |out| change_last(out, |x| x + 2e-4), ..NONE });
    for part in [
        "matmul/Q4_K failed on broken (seed 5, round 0)",
        "row 0, column",
        "Q4_K, ",
        "MatMul {",
        "1 rows at 0",
    ] {
        assert!(failure.contains(part), "`{part}` is not in: {failure}");
    }
    assert!(failure.split_once("kernels:").unwrap().1.contains("matmul"), "{failure}");
}

#[test]
fn nans_missing_numbers_and_panics() {
    assert!(caught("add", Fault { output: |out| change_last(out, |_| f32::NAN), ..NONE }).contains("is NaN"));
    assert!(
        caught("add", Fault { output: |out| out.hidden.clear(), ..NONE }).contains("0 numbers came back")
    );
    assert!(caught("add", Fault { step: |_| panic!("a bad index"), ..NONE }).contains("a bad index"));
}

#[test]
fn int8_inputs_under_exact_precision() {
    assert!(caught("matmul/Q8_0", Fault { rounds_inputs: true, ..NONE }).contains("Exact precision"));
}

#[test]
fn positions_that_wrap_at_16_bits() {
    let sequence = |sequence: &mut Sequence| {
        if let Input::Tokens { position, .. } = &mut sequence.input {
            *position %= 1 << 16;
        }
    };
    assert!(caught("rope/Halves", Fault { sequence, ..NONE }).contains("at 100000"));
}

#[test]
fn wrong_pages_slots_and_copies() {
    let ignore_table = |s: &mut Sequence| s.pages[0] = (0..s.pages[0].len() as u32).collect();
    let share_slot = |step: &mut Step| {
        if let [only] = &mut step.sequences[..] {
            only.slot = 0;
        }
    };
    for (case, fault) in [
        ("attention/causal/F16", Fault { sequence: ignore_table, ..NONE }),
        ("conv", Fault { step: share_slot, ..NONE }),
        ("state/copies_and_growth", Fault { step: |step| step.copies.reverse(), ..NONE }),
    ] {
        assert!(caught(case, fault).contains("numbers are wrong"));
    }
}

#[test]
fn ignored_masks_stops_and_faults() {
    let forget_stop = |sequence: &mut Sequence| {
        if let Some(Draw::Start { stop, .. }) = &mut sequence.draw {
            stop.clear();
        }
    };
    let hide_fault = |output: &mut Output| output.drawn.iter_mut().for_each(|drawn| drawn.fault = None);
    for (case, fault) in [
        ("sample/medium", Fault { sequence: |sequence| sequence.mask = None, ..NONE }),
        ("decode/stop", Fault { sequence: forget_stop, ..NONE }),
        ("sample/faults", Fault { output: hide_fault, ..NONE }),
    ] {
        assert!(caught(case, fault).contains("it drew"));
    }
}

#[test]
fn an_invalid_step_that_is_repaired_silently() {
    let failure = caught("refusal/steps", Fault { step: |step| step.repeats = 1, ..NONE });
    assert!(failure.contains("repeats of a prompt"), "{failure}");
}
