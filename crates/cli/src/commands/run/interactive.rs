//! Interactive chat on a terminal.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use weftline::{CancelHandle, Error, Message, Model};

use super::{Run, reply};
use crate::output;

const HELP: &str = "\
Ctrl-C stops a reply. End a line with \\ to go on to another.
/clear forgets the conversation, /help shows this, and /exit or Ctrl-D leaves.";

pub fn chat(run: &Run, model: &Model) -> Result<()> {
    let mut editor = DefaultEditor::new()?;
    // While a line is being edited Ctrl-C is a key, so the signal comes only during a reply.
    let current = Arc::new(Mutex::new(None::<CancelHandle>));
    let signalled = current.clone();
    let stop_reply = move || {
        if let Some(reply) = &*signalled.lock().unwrap_or_else(PoisonError::into_inner) {
            reply.cancel();
        }
    };
    ctrlc::set_handler(stop_reply).context("cannot catch Ctrl-C")?;

    output::note(HELP);
    let mut history = Vec::new();
    while let Some(message) = read_message(|prompt| editor.readline(prompt))? {
        editor.add_history_entry(&message)?;
        match message.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => break,
            "/help" | "/?" => output::note(HELP),
            "/clear" => {
                history.clear();
                output::note("the conversation is forgotten");
            }
            _ => take_turn(run, model, &mut history, message, &current)?,
        }
    }
    Ok(())
}

/// Reads one message, which may span several lines. Returns `None` when the user leaves.
fn read_message(mut read_line: impl FnMut(&str) -> rustyline::Result<String>) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let line = match read_line(if message.is_empty() { "> " } else { ". " }) {
            Ok(line) => line,
            Err(ReadlineError::Eof) => return Ok(None),
            Err(ReadlineError::Interrupted) => {
                output::note("Ctrl-D leaves");
                return Ok(Some(String::new()));
            }
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                output::error("that message is not UTF-8, so it was dropped; set the terminal to UTF-8");
                return Ok(Some(String::new()));
            }
            Err(error) => return Err(error).context("cannot read from the terminal"),
        };
        match line.strip_suffix('\\') {
            Some(line) => message.extend([line, "\n"]),
            None => return Ok(Some(message + &line)),
        }
    }
}

/// Sends `message` and prints the reply. `current` receives the handle by which Ctrl-C cancels the reply.
fn take_turn(
    run: &Run,
    model: &Model,
    history: &mut Vec<Message>,
    message: String,
    current: &Mutex<Option<CancelHandle>>,
) -> Result<()> {
    history.push(Message::user(message));
    let room = run.max_tokens.unwrap_or(u32::MAX).min(model.context() / 4);
    let request = run.configure(model.chat(&history[..])).drop_oldest_turns(room);
    let mut generation = match request.stream() {
        // Only this message is at fault, so the chat continues without it.
        Err(error @ (Error::ContextExceeded { .. } | Error::Chat(_))) => {
            output::error(error);
            history.pop();
            return Ok(());
        }
        generation => generation?,
    };
    *current.lock().unwrap_or_else(PoisonError::into_inner) = Some(generation.cancel_handle());
    let dropped = generation.dropped_messages();
    if dropped > 0 {
        let context = model.context();
        output::note(format_args!(
            "dropped the {dropped} oldest messages to fit the context of {context} tokens"
        ));
        history.drain(..dropped);
    }
    let (answer, reply) = reply::follow(&mut generation, true)?;
    reply::report(&reply, model);
    output::note("");
    if reply.text.is_empty() {
        history.pop();
    } else {
        history.push(answer);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_not_utf8_costs_only_its_message() {
        let invalid = Err(ReadlineError::Io(ErrorKind::InvalidData.into()));
        let mut lines = [Ok("a\\".into()), invalid, Ok("b\\".into()), Ok("c".into())].into_iter();
        let mut next = || read_message(|_| lines.next().unwrap_or(Err(ReadlineError::Eof))).unwrap();
        assert_eq!([next(), next(), next()], [Some(String::new()), Some("b\nc".into()), None]);
    }
}
