//! The structs and constants that both the host and the kernels use. One declaration makes the Rust
//! item and the WGSL one, which a kernel gets from `{% include "shared" %}`.

use bytemuck::{Pod, Zeroable};

/// A field type, and its name in WGSL. All have four-byte alignment, so the layouts agree.
trait Field {
    fn wgsl() -> String;
}

impl Field for u32 {
    fn wgsl() -> String {
        "u32".into()
    }
}

impl Field for f32 {
    fn wgsl() -> String {
        "f32".into()
    }
}

impl Field for Adjustment {
    fn wgsl() -> String {
        "Adjustment".into()
    }
}

impl<const N: usize> Field for [u32; N] {
    fn wgsl() -> String {
        format!("array<u32, {N}>")
    }
}

macro_rules! shared {
    (
        $($(#[$constant_doc:meta])* const $constant:ident = $value:expr;)*
        ---
        $($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*
    ) => {
        $($(#[$constant_doc])* pub const $constant: u32 = $value;)*
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
            #[repr(C)]
            #[allow(missing_docs, reason = "the fields without a comment are the seam's, by the same names")]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }
        )*

        pub(crate) fn wgsl() -> String {
            let constants = [$(format!("const {} = {}u;\n", stringify!($constant), $constant),)*];
            let structs = [$({
                let fields = [$(format!("{}: {}", stringify!($field), <$type>::wgsl()),)*];
                format!("struct {} {{ {} }}\n", stringify!($name), fields.join(", "))
            },)*];
            constants.concat() + &structs.concat()
        }
    };
}

shared! {
    /// No index, position or token.
    const NONE = u32::MAX;
    /// In place of a drawn token: a logit was not finite.
    const NON_FINITE = u32::MAX - 1;
    /// In place of a drawn token: every token was excluded.
    const NO_CANDIDATE = u32::MAX - 2;
    /// The positions in a page of the cache.
    const PAGE = 32;
    /// The most candidates of a draw. The vocabulary is also cut into this many groups.
    const TOP_K = 256;
    /// The most drafts that a slot proposes, or that a sequence verifies.
    const DRAFTS = 15;
    ---
    /// One row of a step. The host leaves a drawn row's position `NONE`, and `begin` fills it in.
    /// The rows that pad a step to its bucket are all zeros.
    struct Row {
        token: u32,
        position: u32,
        /// The length of its sequence after this pass; 0 if the row must have no effect.
        end: u32,
        /// Where its sequence's page tables begin. They are interleaved: a page for each group in turn.
        table: u32,
        slot: u32,
        state_slot: u32,
        /// The rows that its sequence has in this step.
        count: u32,
        /// If not 0, one more than the slot that proposed the token. The host's `token` is then an index into
        /// that slot's drafts.
        proposer: u32,
        /// The row that it loads from a buffer.
        source: u32,
        /// For a drawn row, the number of passes over which `source` advances.
        decode_steps: u32,
    }
    /// The rows of one sequence.
    struct Span {
        first: u32,
        count: u32,
    }
    /// What the device remembers of a sequence.
    struct Slot {
        length: u32,
        token: u32,
        finished: u32,
        /// How far its row's `source` has advanced. Unless it has finished, it is 0 between steps.
        repeat: u32,
    }
    /// A request for a token. A sequence that verifies has one for each of its rows, in order.
    struct Draw {
        /// `NONE` in the draws that pad a step to its bucket.
        slot: u32,
        /// Its row of the logits.
        row: u32,
        /// Where its mask begins, or `NONE`.
        mask: u32,
        /// The place of its sequence in the step.
        sequence: u32,
        /// The draws of its sequence, and those of them that come before it.
        count: u32,
        ahead: u32,
        /// Where its sequence's drafts begin among the step's rows.
        drafts: u32,
    }
    /// A slot's sampler.
    struct Sampler {
        position: u32,
        /// The position at which it started.
        start: u32,
        seed_low: u32,
        seed_high: u32,
        candidates: u32,
        /// 0 for none.
        soft_cap: f32,
        /// Where the slot's row of one `Adjustment` per token begins in its shard of the table, or `NONE`.
        adjustments: u32,
        repeat_penalty: f32,
        repeat_last_n: u32,
        presence_penalty: f32,
        frequency_penalty: f32,
        temperature: f32,
        top_p: f32,
        min_p: f32,
        /// Padded with `NONE`.
        stop: [u32; 16],
        /// The first tokens that it drew, then zeros.
        drafts: [u32; DRAFTS as usize],
    }
    /// What sets one token apart in one slot.
    struct Adjustment {
        /// The bits of an f32, or `NONE` for a banned token, since WGSL need not have infinities.
        bias: u32,
        count: u32,
        seen_until: u32,
    }
    /// An adjustment that a new sampler begins with.
    struct Listed {
        token: u32,
        adjustment: Adjustment,
    }
    /// A new sampler that adjusts, and its part of the list, which is sorted by token.
    struct Start {
        /// As in its `Sampler`; `NONE` in the starts that pad a step to its bucket.
        adjustments: u32,
        first: u32,
        end: u32,
    }
}
