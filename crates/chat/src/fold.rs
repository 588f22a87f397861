//! Rewrites a conversation for templates that refuse its order of roles.
//!
//! Each rewrite moves text only into a neighbouring message, so a conversation that grows keeps the
//! prompt's earlier part, and with it the cache.

use crate::{ChatRequest, Message, Role, Template, fresh_id};

/// Tried in turn, each on the result of the one before, until the template accepts.
pub(crate) const FOLDS: [fn(Vec<Message>) -> Vec<Message>; 3] = [one_leading_system, join_users, no_system];

/// Folds the system messages where `template` would drop one without a word.
pub(crate) fn keep_instructions(mut request: ChatRequest, template: &Template) -> ChatRequest {
    if !request.messages.iter().skip(1).any(is_system) {
        return request;
    }
    // Templates rewrite the text that they keep, so it is replaced by a label that can be counted.
    let (mut probe, label) = (request.clone(), fresh_id(16));
    for message in probe.messages.iter_mut().filter(|message| is_system(message)) {
        message.content = Some(label.clone());
    }
    let given = request.messages.iter().filter(|message| is_system(message)).count();
    if template.render(&probe).is_ok_and(|prompt| prompt.text().matches(&label).count() < given) {
        request.messages = one_leading_system(request.messages);
    }
    request
}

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
