//! Tests against a live server on loopback. Those with OpenAI's own client are in `../python`.

mod client;
mod events;
mod guards;
mod lifecycle;
mod limits;
mod log_probs;
mod replies;
mod requests;
mod rig;
