//! Decoding on a whole model, where sampled tokens stay on the device.

use std::sync::Arc;

use weftline_kernels::{Phase, Precision, Sampling, Sequence, Step};
use weftline_sampling::{Sampler, Settings};

use super::layers::hybrid;
use crate::harness::Harness;
use crate::model::TOKENS;
use crate::sequences::TestSequence;
use crate::test_round::{Outcome, TestRound, require};
use crate::tolerance::Tolerance;

/// Loads a model, and returns it with a sampler and a prompt that ends just short of a page boundary.
fn start(test: &mut TestRound) -> Outcome<(Harness, Vec<u32>, Arc<Sampler>)> {
    let model = hybrid(test)?;
    let mut harness = test.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    let prompt = harness.tokens(test.within(27..33));
    let mut settings = Settings::default();
    settings.seed = test.any(proptest::num::u64::ANY);
    settings.top_k = 4;
    settings.top_p = 1.0;
    // The penalty keeps any token from occurring twice, so any of them can serve as the stop token.
    settings.presence_penalty = 100.0;
    let sampler = Arc::new(Sampler::new(settings, TOKENS, &prompt)?);
    Ok((harness, prompt, sampler))
}

/// Feeds `prompt`, and starts `sampler` on its last token.
pub fn prompted(seq: &mut TestSequence, prompt: &[u32], sampler: &Arc<Sampler>, stop: Vec<u32>) -> Sequence {
    let mut sequence = seq.feed(prompt);
    sequence.select = vec![prompt.len() as u32 - 1];
    sequence.sampling = Some(Sampling::Start { sampler: sampler.clone(), stop });
    sequence
}

/// Builds a step that decodes `decode_steps` tokens for each sequence.
pub fn multi_step_decode(harness: &Harness, seqs: &[&TestSequence], decode_steps: u32) -> Step {
    let mut step = Step::new(harness.plan, seqs.iter().map(|seq| seq.decode()).collect());
    step.decode_steps = decode_steps;
    step
}

/// Runs `steps` on the backend, and returns the tokens that the first sequence of each step samples.
fn reply(harness: &mut Harness, steps: &[Step]) -> Outcome<Vec<u32>> {
    Ok(harness.run(steps)?.into_iter().flat_map(|mut output| output.sampled.remove(0).tokens).collect())
}

/// Feeds the reference the tokens that the backend has sampled and consumed, so that their states can be compared.
fn catch_up(harness: &mut Harness, seq: &mut TestSequence, prompt: &[u32], reply: &[u32]) -> Outcome {
    seq.length = 0;
    let consumed = [prompt, &reply[..reply.len() - 1]].concat();
    harness.run_references(&[Step::new(harness.plan, vec![seq.feed(&consumed)])]).map(drop)
}

/// A multi-step decode of eight tokens samples the same tokens as eight single steps, and both leave the right KV
/// cache and state.
pub fn decode_steps(test: &mut TestRound) -> Outcome {
    let (mut harness, prompt, sampler) = start(test)?;
    let mut seqs = harness.new_sequences([64; 2])?;
    let mut replies = Vec::new();
    for (seq, decode_steps) in seqs.iter_mut().zip([8, 1]) {
        let mut steps = vec![Step::new(harness.plan, vec![prompted(seq, &prompt, &sampler, Vec::new())])];
        steps.extend(vec![multi_step_decode(&harness, &[seq], decode_steps); 8 / decode_steps as usize]);
        let reply = reply(&mut harness, &steps)?;
        require!(reply.len() == 9, "sampling nine tokens gave {reply:?}");
        catch_up(&mut harness, seq, &prompt, &reply)?;
        replies.push(reply);
    }
    require!(
        replies[0] == replies[1],
        "a multi-step decode sampled {:?}, but single steps {:?}",
        replies[0],
        replies[1]
    );
    harness.advance(&mut seqs, &[1, 1])
}

/// A slot that has sampled a stop token samples and writes nothing more, while its neighbour continues.
pub fn stop(test: &mut TestRound) -> Outcome {
    let (mut harness, prompt, sampler) = start(test)?;
    let mut seqs = harness.new_sequences([64; 3])?;
    harness.advance(&mut seqs, &[0, 0, 50])?;
    let [stopping, going, bystander] = &mut seqs;
    let first = Step::new(harness.plan, vec![prompted(going, &prompt, &sampler, Vec::new())]);
    let steps = [first, multi_step_decode(&harness, &[going], 8)];
    let mut free = reply(&mut harness, &steps)?;
    require!(free.len() == 9, "sampling nine tokens gave {free:?}");

    let expected = free[..test.cycle(&[4, 1, 9, 2])].to_vec();
    let mut stop: Vec<_> =
        (0..TOKENS).filter(|token| !free.contains(token)).take(test.one_of(&[0, 15])).collect();
    stop.extend(expected.last());
    let first = Step::new(harness.plan, vec![prompted(stopping, &prompt, &sampler, stop)]);
    let second = multi_step_decode(&harness, &[stopping, going], 8);
    // An engine may have given a finished slot's pages and state slot to another sequence by now.
    let mut late = multi_step_decode(&harness, &[stopping, going], 3);
    late.sequences[0].block_tables = bystander.block_tables.clone();
    late.sequences[0].state_slot = bystander.state_slot;
    let outputs = harness.run(&[first, second, late])?;
    let stopped: Vec<_> = outputs.iter().flat_map(|output| output.sampled[0].tokens.clone()).collect();
    require!(stopped == expected, "it sampled {stopped:?}, not {expected:?} up to the stop");
    free.extend(outputs[1..].iter().flat_map(|output| &output.sampled[1].tokens));
    require!(free.len() == 20, "sampling 20 tokens in the other slot gave {free:?}");

    catch_up(&mut harness, stopping, &prompt, &stopped)?;
    catch_up(&mut harness, going, &prompt, &free)?;
    harness.advance(&mut seqs, &[1, 1, 1])
}

/// A forward step followed by a sample step equals one whole step, with a grammar mask supplied between the two.
pub fn phases(test: &mut TestRound) -> Outcome {
    let (mut harness, prompt, sampler) = start(test)?;
    let mut seqs = harness.new_sequences([64; 2])?;
    let masks: Vec<Arc<[u32]>> = (0..4).map(|_| (0..5).map(|_| test.rng.bits() as u32).collect()).collect();
    let mut replies = Vec::new();
    for (seq, apart) in seqs.iter_mut().zip([false, true]) {
        let mut host = Sampler::clone(&sampler);
        let mut tokens = Vec::new();
        for mask in &masks {
            let first = tokens.is_empty();
            let mut sequence =
                if first { prompted(seq, &prompt, &sampler, Vec::new()) } else { seq.decode() };
            sequence.mask = Some(mask.clone());
            let mut step = harness.step_with_outputs(vec![sequence]);
            let (logits, sampled) = if apart {
                let mut sample = Step::new(harness.plan, step.sequences.clone());
                step.phase = Phase::Forward;
                sample.phase = Phase::Sample;
                step.sequences[0].sampling = None;
                step.sequences[0].mask = None;
                (harness.run(&[step])?.remove(0).logits, reply(&mut harness, &[sample])?)
            } else {
                let mut output = harness.run(&[step])?.remove(0);
                (output.logits, output.sampled.remove(0).tokens)
            };
            let expected = host.draw(&logits, Some(mask))?;
            require!(
                sampled == [expected],
                "it sampled {sampled:?} from logits that give the host {expected}"
            );
            host.observe(expected);
            tokens.push(expected);
        }
        catch_up(&mut harness, seq, &prompt, &tokens)?;
        replies.push(tokens);
    }
    require!(
        replies[0] == replies[1],
        "whole steps sampled {:?}, but split ones {:?}",
        replies[0],
        replies[1]
    );
    harness.advance(&mut seqs, &[1, 1])?;

    // A constrained reply may end while its next forward step runs. The sample step then has nothing to sample.
    let mut forward = Step::new(harness.plan, vec![seqs[0].feed(&prompt[..1])]);
    forward.phase = Phase::Forward;
    let mut idle = forward.clone();
    idle.phase = Phase::Sample;
    let sampled = reply(&mut harness, &[forward, idle])?;
    require!(sampled.is_empty(), "a sample step that asks for no token gave {sampled:?}");
    Ok(())
}
