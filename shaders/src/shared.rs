//! The structs and constants that both the host and the kernels use. One declaration makes both the Rust
//! item and the WGSL item, which a kernel gets from `{% include "shared" %}`.

use bytemuck::{Pod, Zeroable};

/// A type that a shared struct can hold. Every such type is aligned to four bytes, so the two layouts agree.
trait Field {
    /// The name of the type in WGSL.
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

/// Declares `u32` constants, and after `---` structs, together with `wgsl`, which declares the same items in WGSL.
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
    /// Stands for no index, position or token.
    const NONE = u32::MAX;
    /// Stands in for a sampled token if a logit was not finite.
    const NON_FINITE = u32::MAX - 1;
    /// Stands in for a sampled token if every token was excluded.
    const NO_CANDIDATE = u32::MAX - 2;
    /// The positions in a page of the KV cache.
    const PAGE_TOKENS = 32;
    /// The most candidates that the device samples from. The vocabulary is also cut into this many groups.
    const MAX_TOP_K = 256;
    /// The most draft tokens that a slot proposes, or that a sequence verifies.
    const MAX_DRAFTS = 15;
    ---
    /// One token of a step. The rows that pad a step to its bucket are all zeros.
    struct TokenRow {
        /// The token's id.
        token: u32,
        /// The token's position. For a sequence that continues with its last sampled token, the host writes `NONE`,
        /// and the kernel `begin` fills in the token and the position.
        position: u32,
        /// The length of the token's sequence after this forward pass, or 0 if the row must have no effect.
        sequence_length: u32,
        /// Where the sequence's block tables start. They are interleaved, with a page for each KV cache group in turn.
        block_table: u32,
        /// The sequence's slot.
        slot: u32,
        /// The slot of the sequence's recurrent state.
        state_slot: u32,
        /// The number of tokens that the sequence has in this step.
        sequence_tokens: u32,
        /// For a draft token, one more than the slot that proposed it, and otherwise 0. The host's `token` is then an
        /// index into the drafts of that slot's sampler.
        draft_slot: u32,
        /// The row that the token loads from a program's buffer.
        buffer_row: u32,
        /// For a sequence that continues with its last sampled token, the number of decode steps over which
        /// `buffer_row` advances.
        decode_steps: u32,
    }
    /// The token rows of one sequence in a step.
    struct Span {
        /// The sequence's first row.
        first: u32,
        /// The number of rows.
        count: u32,
    }
    /// A sequence slot: what the device remembers about a sequence between forward passes.
    struct Slot {
        /// The number of tokens that have been computed.
        length: u32,
        /// The sequence's last token, which is the sampled token once there is one.
        token: u32,
        /// 1 if the sequence has sampled a stop token or failed, and otherwise 0.
        finished: u32,
        /// How far multi-step decoding has advanced the token's `buffer_row`. Unless the sequence has finished, this is
        /// 0 between steps.
        decode_step: u32,
    }
    /// A request to sample one token. A sequence that verifies drafts has a request for each of its tokens, in order.
    struct SampleRequest {
        /// The sequence's slot, or `NONE` in the requests that pad a step to its bucket.
        slot: u32,
        /// The row of the logits to sample from.
        logits_row: u32,
        /// Where the mask of allowed tokens starts, or `NONE`.
        mask: u32,
        /// The index of the sequence in the step.
        sequence: u32,
        /// The number of requests that the sequence has.
        count: u32,
        /// The index of this request among the sequence's requests.
        index: u32,
        /// The token row of the sequence's first draft.
        first_draft: u32,
    }
    /// The settings and the state of a slot's sampler. The settings mean what they do in `weftline_sampling`.
    struct Sampler {
        /// The position of the next token to sample.
        position: u32,
        /// The position at which the sampler started.
        start: u32,
        /// The low word of the seed.
        seed_low: u32,
        /// The high word of the seed.
        seed_high: u32,
        /// The k of top-k, at most `MAX_TOP_K`.
        candidates: u32,
        /// The soft cap of the logits, or 0 for none.
        soft_cap: f32,
        /// Where the slot's row, with an `Adjustment` for each token, starts in its shard of the table, or `NONE`.
        adjustments: u32,
        /// The repetition penalty.
        repeat_penalty: f32,
        /// The number of latest tokens that the repetition penalty applies to.
        repeat_last_n: u32,
        /// The presence penalty.
        presence_penalty: f32,
        /// The frequency penalty.
        frequency_penalty: f32,
        /// The temperature.
        temperature: f32,
        /// The share of the probability that top-p (nucleus) sampling keeps.
        top_p: f32,
        /// The least probability that min-p sampling keeps, relative to the best token's.
        min_p: f32,
        /// The stop tokens, padded with `NONE`.
        stop: [u32; 16],
        /// The first tokens that the sampler sampled, and then zeros. Another sequence can verify these as drafts.
        drafts: [u32; MAX_DRAFTS as usize],
    }
    /// The logit bias and the penalty state of one token in one slot.
    struct Adjustment {
        /// The bits of the f32 bias, or `NONE` for a banned token, since WGSL need not have infinities.
        bias: u32,
        /// How often the token counts for the presence and frequency penalties.
        count: u32,
        /// One more than the latest position of the token, for the repetition penalty, or 0 if it has not occurred.
        seen_until: u32,
    }
    /// An adjustment that a new sampler starts with.
    struct TokenAdjustment {
        /// The token to adjust.
        token: u32,
        /// The token's adjustment.
        adjustment: Adjustment,
    }
    /// A new sampler with penalties or biases, and its range in the list of `TokenAdjustment`s, sorted by token.
    struct SamplerStart {
        /// The `adjustments` of the `Sampler`, or `NONE` in the entries that pad a step to its bucket.
        adjustments: u32,
        /// The start of the range.
        first: u32,
        /// The end of the range.
        end: u32,
    }
}
