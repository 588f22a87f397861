use serde::Serialize;

/// MoE routing: chooses each token's top-k experts, and their softmax weights.
///
/// Grid: tokens. Buffers: reads `logits`, and writes `out`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Route {
    /// The threads of a workgroup.
    pub threads: u32,
    /// The number of experts.
    pub experts: u32,
    /// The number of experts that each token chooses.
    pub chosen: u32,
}
