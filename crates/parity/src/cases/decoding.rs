//! Generation on a whole model, where drawn tokens stay on the device.

use std::sync::Arc;

use weftline_kernels::{Phase, Precision, Sampling, Sequence, Step};
use weftline_sampling::{Sampler, Settings};

use super::layers::hybrid;
use crate::model::TOKENS;
use crate::pair::Pair;
use crate::strand::Strand;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial, require};

/// A model and a prompt that ends just short of a page's edge.
fn start(t: &mut Trial) -> Outcome<(Pair, Vec<u32>, Arc<Sampler>)> {
    let model = hybrid(t)?;
    let mut pair = t.start(&model, Precision::Exact, Tolerance::CHAIN)?;
    let prompt = pair.tokens(t.within(27..33));
    let mut settings = Settings::default();
    settings.seed = t.any(proptest::num::u64::ANY);
    settings.top_k = 4;
    settings.top_p = 1.0;
    // No token comes twice, so any of them can be the stop.
    settings.presence_penalty = 100.0;
    let sampler = Arc::new(Sampler::new(settings, TOKENS, &prompt)?);
    Ok((pair, prompt, sampler))
}

pub fn prompted(strand: &mut Strand, prompt: &[u32], sampler: &Arc<Sampler>, stop: Vec<u32>) -> Sequence {
    let mut sequence = strand.feed(prompt);
    sequence.select = vec![prompt.len() as u32 - 1];
    sequence.sampling = Some(Sampling::Start { sampler: sampler.clone(), stop });
    sequence
}

pub fn repeated(pair: &Pair, strands: &[&Strand], decode_steps: u32) -> Step {
    let mut step = Step::new(pair.plan, strands.iter().map(|strand| strand.decode()).collect());
    step.decode_steps = decode_steps;
    step
}

/// What the first sequence of each step draws on the backend.
fn reply(pair: &mut Pair, steps: &[Step]) -> Outcome<Vec<u32>> {
    Ok(pair.run(steps)?.into_iter().flat_map(|mut output| output.sampled.remove(0).tokens).collect())
}

/// Feeds the reference the tokens that the backend has consumed by itself, so that their states can be compared.
fn catch_up(pair: &mut Pair, strand: &mut Strand, prompt: &[u32], reply: &[u32]) -> Outcome {
    strand.length = 0;
    let consumed = [prompt, &reply[..reply.len() - 1]].concat();
    pair.run_references(&[Step::new(pair.plan, vec![strand.feed(&consumed)])]).map(drop)
}

/// Eight repeats draw what eight steps do, and both leave the right cache and state.
pub fn decode_steps(t: &mut Trial) -> Outcome {
    let (mut pair, prompt, sampler) = start(t)?;
    let mut strands = pair.strands([64; 2])?;
    let mut replies = Vec::new();
    for (strand, decode_steps) in strands.iter_mut().zip([8, 1]) {
        let mut steps = vec![Step::new(pair.plan, vec![prompted(strand, &prompt, &sampler, Vec::new())])];
        steps.extend(vec![repeated(&pair, &[strand], decode_steps); 8 / decode_steps as usize]);
        let reply = reply(&mut pair, &steps)?;
        require!(reply.len() == 9, "nine draws gave {reply:?}");
        catch_up(&mut pair, strand, &prompt, &reply)?;
        replies.push(reply);
    }
    require!(replies[0] == replies[1], "repeats drew {:?}, but steps {:?}", replies[0], replies[1]);
    pair.advance(&mut strands, &[1, 1])
}

/// A slot that has drawn a stop token draws and writes no more, while its neighbour goes on.
pub fn stop(t: &mut Trial) -> Outcome {
    let (mut pair, prompt, sampler) = start(t)?;
    let mut strands = pair.strands([64; 3])?;
    pair.advance(&mut strands, &[0, 0, 50])?;
    let [stopping, going, bystander] = &mut strands;
    let first = Step::new(pair.plan, vec![prompted(going, &prompt, &sampler, Vec::new())]);
    let steps = [first, repeated(&pair, &[going], 8)];
    let mut free = reply(&mut pair, &steps)?;
    require!(free.len() == 9, "nine draws gave {free:?}");

    let expected = free[..t.cycle(&[4, 1, 9, 2])].to_vec();
    let mut stop: Vec<_> =
        (0..TOKENS).filter(|token| !free.contains(token)).take(t.one_of(&[0, 15])).collect();
    stop.extend(expected.last());
    let first = Step::new(pair.plan, vec![prompted(stopping, &prompt, &sampler, stop)]);
    let second = repeated(&pair, &[stopping, going], 8);
    // An engine may have given a finished slot's pages and state slot to another sequence by now.
    let mut late = repeated(&pair, &[stopping, going], 3);
    late.sequences[0].block_tables = bystander.pages.clone();
    late.sequences[0].state_slot = bystander.state_slot;
    let outputs = pair.run(&[first, second, late])?;
    let stopped: Vec<_> = outputs.iter().flat_map(|output| output.sampled[0].tokens.clone()).collect();
    require!(stopped == expected, "it drew {stopped:?}, not {expected:?} up to the stop");
    free.extend(outputs[1..].iter().flat_map(|output| &output.sampled[1].tokens));
    require!(free.len() == 20, "the other slot's 20 draws gave {free:?}");

    catch_up(&mut pair, stopping, &prompt, &stopped)?;
    catch_up(&mut pair, going, &prompt, &free)?;
    pair.advance(&mut strands, &[1, 1, 1])
}

/// A forward step and a sample step do what a whole one does, with a mask that comes between them.
pub fn phases(t: &mut Trial) -> Outcome {
    let (mut pair, prompt, sampler) = start(t)?;
    let mut strands = pair.strands([64; 2])?;
    let masks: Vec<Arc<[u32]>> = (0..4).map(|_| (0..5).map(|_| t.noise.bits() as u32).collect()).collect();
    let mut replies = Vec::new();
    for (strand, apart) in strands.iter_mut().zip([false, true]) {
        let mut host = Sampler::clone(&sampler);
        let mut tokens = Vec::new();
        for mask in &masks {
            let first = tokens.is_empty();
            let mut sequence =
                if first { prompted(strand, &prompt, &sampler, Vec::new()) } else { strand.decode() };
            sequence.mask = Some(mask.clone());
            let mut step = pair.reading(vec![sequence]);
            let (logits, sampled) = if apart {
                let mut sample = Step::new(pair.plan, step.sequences.clone());
                (step.phase, sample.phase) = (Phase::Forward, Phase::Sample);
                step.sequences[0].sampling = None;
                step.sequences[0].mask = None;
                (pair.run(&[step])?.remove(0).logits, reply(&mut pair, &[sample])?)
            } else {
                let mut output = pair.run(&[step])?.remove(0);
                (output.logits, output.sampled.remove(0).tokens)
            };
            let expected = host.draw(&logits, Some(mask))?;
            require!(sampled == [expected], "it drew {sampled:?} from logits that give the host {expected}");
            host.observe(expected);
            tokens.push(expected);
        }
        catch_up(&mut pair, strand, &prompt, &tokens)?;
        replies.push(tokens);
    }
    require!(replies[0] == replies[1], "whole steps drew {:?}, but split ones {:?}", replies[0], replies[1]);
    pair.advance(&mut strands, &[1, 1])?;

    // A constrained reply may end while its next forward step runs. The sample step then has nothing to sample.
    let mut forward = Step::new(pair.plan, vec![strands[0].feed(&prompt[..1])]);
    forward.phase = Phase::Forward;
    let mut idle = forward.clone();
    idle.phase = Phase::Sample;
    let sampled = reply(&mut pair, &[forward, idle])?;
    require!(sampled.is_empty(), "a sample step that asks for no token gave {sampled:?}");
    Ok(())
}
