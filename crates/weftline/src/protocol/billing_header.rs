//! Claude Code's billing header, which proxies forward through every protocol.

use crate::{ChatRequest, Role};

/// Claude Code begins its system prompt with a line that starts so, and that differs in every request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Drops the header from the system messages that begin `chat`. It means nothing to a model, and would leave no
/// two prompts with a prefix to cache.
pub(super) fn drop_billing_header(chat: &mut ChatRequest) {
    let mut is_leading = true;
    chat.messages.retain_mut(|message| {
        is_leading &= matches!(message.role, Role::System | Role::Developer);
        if !is_leading || !message.text().starts_with(BILLING_HEADER) {
            return true;
        }
        let (_header, rest) = message.text().split_once('\n').unwrap_or_default();
        message.content = Some(rest.trim_start_matches('\n').to_owned());
        !message.text().is_empty()
    });
}
