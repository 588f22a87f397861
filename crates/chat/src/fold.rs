//! Rewrites a conversation for templates that refuse its order of roles.
//!
//! Each rewrite moves text only into a neighbouring message, so a conversation that grows keeps the
//! prompt's earlier part, and with it the cache.

use crate::{Message, Role};

/// Tried in turn, each on the result of the one before, until the template accepts.
pub(crate) const FOLDS: [fn(Vec<Message>) -> Vec<Message>; 3] = [one_leading_system, join_users, no_system];

/// Joins the opening system messages; a later one opens the user's turn that follows it.
fn one_leading_system(mut messages: Vec<Message>) -> Vec<Message> {
    let opening = messages.iter().take_while(|message| is_system(message)).count();
    let rest = messages.split_off(opening);
    let mut messages = join_where(messages, |_, _| true);
    messages.iter_mut().for_each(|message| message.role = Role::System);
    messages.extend(no_system(rest));
    messages
}

/// Joins neighbouring user messages.
fn join_users(messages: Vec<Message>) -> Vec<Message> {
    join_where(messages, |first, second| first.role == Role::User && second.role == Role::User)
}

/// Every system message opens the user's turn that follows it, or else is a user's turn itself.
fn no_system(messages: Vec<Message>) -> Vec<Message> {
    let mut messages = join_where(messages, |first, second| {
        is_system(first) && (is_system(second) || second.role == Role::User)
    });
    for message in messages.iter_mut().filter(|message| is_system(message)) {
        message.role = Role::User;
    }
    messages
}

fn is_system(message: &Message) -> bool {
    matches!(message.role, Role::System | Role::Developer)
}

/// Joins neighbours with a blank line between. The result has the role of the second.
fn join_where(messages: Vec<Message>, joins: impl Fn(&Message, &Message) -> bool) -> Vec<Message> {
    let mut joined: Vec<Message> = Vec::with_capacity(messages.len());
    for mut message in messages {
        if let Some(previous) = joined.pop_if(|previous| joins(previous, &message)) {
            message.content = Some(previous.content.unwrap_or_default() + "\n\n" + message.text());
        }
        joined.push(message);
    }
    joined
}
