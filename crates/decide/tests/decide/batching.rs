//! Calls over many states share their steps, and keep within the engine's queue however short it is.

use std::ops::ControlFlow;

use futures_lite::{StreamExt, future};
use weftline_backend_cpu::Reference;
use weftline_chat::Template;
use weftline_decide::{Decider, Example, ModelInfo, Question, Request, ScanRequest, wait};
use weftline_engine::{Blueprint, BuildOptions};
use weftline_kernels::{Backend, Precision};

use crate::checkpoint;

const STATES: usize = 32;

/// The steps that `call` takes on an engine with no queue. Both run on this thread, so the count is repeatable.
fn steps_without_a_queue(call: impl AsyncFnOnce(&Decider)) -> u64 {
    let checkpoint = checkpoint();
    let backend = Reference::new();
    let blueprint = Blueprint::new(&checkpoint, &BuildOptions::default()).unwrap();
    let builder = blueprint.engine(backend.device()).parallel(16).queue(0);
    let proceed = |_, _| ControlFlow::Continue(());
    let runners =
        wait(blueprint.load(&checkpoint, None, &backend, builder.capacity(), Precision::Exact, proceed));
    let (engine, work) = builder.start(runners.unwrap()).unwrap();
    let template = Template::new("{{ messages[0].content }}").unwrap();
    let info = ModelInfo::new(&checkpoint, &blueprint);
    let decider = Decider::new(engine.clone(), checkpoint.tokenizer().unwrap(), Ok(template), info);
    wait(future::or(call(&decider), work));
    engine.stats().steps
}

fn request(state: usize) -> Request {
    Request::new(state.to_string()).question("q", Question::yes_no("?"))
}

/// One state at a time would take at least a step for each.
#[test]
fn a_short_queue_still_batches_states() {
    let asking = steps_without_a_queue(async |decider| {
        let responses: Vec<_> = decider.ask_all((0..STATES).map(request)).try_collect().await.unwrap();
        assert_eq!(responses.len(), STATES);
    });
    let scanning = steps_without_a_queue(async |decider| {
        let mut scan = ScanRequest::new("a".repeat(STATES), "?");
        scan.window = Some(1);
        assert_eq!(decider.scan(&scan).await.unwrap().windows.len(), STATES);
    });
    let fitting = steps_without_a_queue(async |decider| {
        let examples: Vec<_> =
            (0..STATES).map(|n| Example::new(n.to_string()).label("q", n % 2 == 0)).collect();
        decider.fit(&request(0).questions, &examples, |_, _| ()).await.unwrap();
    });
    assert!(
        [asking, scanning, fitting].iter().all(|&steps| steps < STATES as u64),
        "{asking} {scanning} {fitting}"
    );
}
