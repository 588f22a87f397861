//! Streams a reply to the terminal, and reports its statistics.

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use weftline::{Event, Finish, Generation, Message, Model, Part, Reply, Speculation};

use crate::output;
use crate::progress::Bar;

/// Reads a generation to its end. With `print`, the text and the reasoning are shown as they arrive, and each
/// ends with a newline.
pub fn follow(generation: &mut Generation, print: bool) -> Result<(Message, Reply)> {
    let mut bar = Bar::default();
    let mut parser = generation.parser();
    let mut message = Message::assistant("");
    let mut has_begun = false;
    let mut is_reasoning = false;
    let mut show = |parts: Vec<Part>| -> Result<()> {
        for part in parts {
            message.push(&part);
            match part {
                Part::Reasoning(text) if print => {
                    is_reasoning = true;
                    output::aside(text);
                }
                Part::Text(text) if print => {
                    if std::mem::take(&mut is_reasoning) {
                        output::note("\n");
                    }
                    output::text(text)?;
                }
                _ => {}
            }
        }
        Ok(())
    };
    let outcome = loop {
        match generation.next() {
            Some(Ok(Event::Prefill(prompt))) => {
                bar.count("reading the prompt", prompt.done as usize, prompt.total as usize)
            }
            Some(Ok(Event::Done(reply))) => break Ok(reply),
            Some(Ok(piece)) => {
                bar.clear();
                has_begun = true;
                show(parser.push(piece.text()))?;
            }
            Some(Err(error)) => break Err(error.into()),
            None => break Err(anyhow!("the reply broke off")),
        }
    };
    show(parser.finish())?;
    if is_reasoning {
        output::note("");
    }
    if print && has_begun {
        output::line("")?;
    }
    outcome.map(|reply| (message, reply))
}

/// Prints the reply's token counts and speeds, and a note if the context cut the reply short.
pub fn report(reply: &Reply, model: &Model) {
    let usage = &reply.usage;
    let context = model.context();
    let is_full = !model.is_endless() && usage.prompt_tokens + usage.generated_tokens >= context;
    if reply.finish == Finish::Length && is_full {
        output::note(format_args!("the reply ends here, since the context of {context} tokens is full"));
    }
    output::note(format_args!(
        "prompt: {} tokens ({} cached), {:.1} tokens/s; reply: {} tokens, {:.1} tokens/s{}",
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.prefill_tps(),
        usage.generated_tokens,
        usage.decode_tps(),
        speculation_summary(usage.speculation).unwrap_or_default(),
    ));
}

/// The statistics of speculative decoding, or `None` if no draft was tried.
fn speculation_summary(speculation: Speculation) -> Option<String> {
    let Speculation { rounds, drafted, accepted, fallbacks, .. } = speculation;
    (rounds + fallbacks > 0).then(|| {
        format!("; drafts: {rounds} rounds, {accepted} of {drafted} accepted, {fallbacks} fallbacks")
    })
}

pub fn as_json(message: &Message, reply: &Reply, generation: &Generation) -> Value {
    let usage = &reply.usage;
    json!({
        "text": message.text(),
        "reasoning": message.reasoning_content,
        "ids": reply.ids,
        "prompt_ids": generation.prompt_ids(),
        "finish_reason": if reply.finish == Finish::Length { "length" } else { "stop" },
        "stats": {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "generated_tokens": usage.generated_tokens,
            "prefill_seconds": usage.prefill.as_secs_f64(),
            "decode_seconds": usage.decode.as_secs_f64(),
            "prefill_tps": usage.prefill_tps(),
            "decode_tps": usage.decode_tps(),
            "seed": generation.seed(),
            "speculation": usage.speculation,
        },
    })
}
