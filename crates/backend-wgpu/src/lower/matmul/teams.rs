//! Chooses the sizes of a GEMV's workgroups and of their teams, which are the threads that share weight rows.

use super::shape::MatmulShape;
use crate::capabilities::Capabilities;

/// Rows of more chunks than this are long. A team that held such rows whole would take too many registers, so it
/// loops over them with few loads in flight.
const LONG_ROW_CHUNKS: u32 = 256;

/// A workgroup of `threads` threads, in teams of `lanes` threads that each make `team_outputs` outputs of
/// `tokens` tokens.
#[derive(Clone, Copy)]
pub struct Teams {
    pub threads: u32,
    pub lanes: u32,
    pub team_outputs: u32,
    pub tokens: u32,
    /// The most chunks of each weight row that a thread has in flight.
    pub max_prefetch: u32,
}

impl Teams {
    /// A team of 32 usually reads two weight rows.
    pub fn for_one_token(device: &Capabilities, shape: &MatmulShape) -> Self {
        let weight_rows = shape.outputs.saturating_mul(shape.matrices * shape.top_k());
        // Whether teams of `lanes` threads with two rows each would keep too few loads in flight.
        let is_small = |lanes: u32| weight_rows / 2 < 768 * device.busy_workgroups() / lanes;
        let large_workgroup = device.threads.min(512);

        let team_outputs = 2 / shape.matrices;
        if shape.chunks > LONG_ROW_CHUNKS && weight_rows >= 16 * device.busy_workgroups() {
            let max_prefetch = if 2 * shape.chunks > 3 * LONG_ROW_CHUNKS { 2 } else { 1 };
            return Self { threads: large_workgroup, lanes: 32, team_outputs, tokens: 1, max_prefetch };
        }

        // With one chunk in flight a thread has so few registers that all workgroups run at once, and then they all
        // prepare their input at the same time. An LM head has too many workgroups for that.
        let can_run_at_once = !is_small(32) && weight_rows <= 512 * device.busy_workgroups();
        if shape.chunks > 64 && can_run_at_once && shape.routing.is_none() {
            let threads = if shape.chunks >= 128 { large_workgroup } else { device.usual_threads() };
            let lanes = if ends_in_half_a_pass(shape) || !is_small(16) { 16 } else { 32 };
            return Self { threads, lanes, team_outputs, tokens: 1, max_prefetch: 1 };
        }

        let max_lanes = if is_small(32) {
            64
        } else if ends_in_half_a_pass(shape) {
            16
        } else {
            32
        };
        let lanes = shape.chunks.next_power_of_two().clamp(8, max_lanes);
        let is_wide_and_small = shape.chunks >= 128 && is_small(32);
        let team_outputs = if is_small(lanes) || is_wide_and_small { 1 } else { team_outputs };
        // A long input takes more threads to quantize, and larger workgroups repeat a fused routing less often.
        let is_large = shape.chunks > 128 || is_wide_and_small || shape.router.is_some();
        let threads = if is_large { large_workgroup } else { device.usual_threads() };
        Self { threads, lanes, team_outputs, tokens: 1, max_prefetch: u32::MAX }
    }

    /// A team reads two weight rows. The sums of several tokens take registers too, so teams loop over shorter rows.
    pub fn for_several_tokens(device: &Capabilities, shape: &MatmulShape, tokens: u32) -> Self {
        let team_outputs = 2 / shape.matrices;
        if shape.chunks <= 64 {
            let lanes = shape.chunks.next_power_of_two().max(8);
            return Self { threads: 128, lanes, team_outputs, tokens, max_prefetch: u32::MAX };
        }
        // Whether teams of `lanes` threads would leave a multiprocessor with few threads.
        let is_small = |lanes: u32| shape.outputs / team_outputs < 512 * device.busy_workgroups() / lanes;
        if is_small(32) || (shape.matrices == 1 && shape.chunks > LONG_ROW_CHUNKS) {
            let tokens = if is_small(32) { tokens.min(4) } else { tokens };
            return Self {
                threads: device.usual_threads(),
                lanes: 64,
                team_outputs,
                tokens,
                max_prefetch: 1,
            };
        }
        let lanes = if ends_in_half_a_pass(shape) && !is_small(16) { 16 } else { 32 };
        Self { threads: 128, lanes, team_outputs, tokens, max_prefetch: 1 }
    }
}

/// Whether half of a team of 32 lanes would idle in the last of its few passes over a weight row.
fn ends_in_half_a_pass(shape: &MatmulShape) -> bool {
    shape.chunks % 32 == 16 && shape.chunks < 128
}
