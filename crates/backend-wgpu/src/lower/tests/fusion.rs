//! Checks which dispatches the layers of recurrent models and of Gemma become.

use weftline_kernels::Format;

use super::{Model, NVIDIA};
use crate::lower::Lowered;

/// The kernel and the fused ops of each dispatch between the embedding and the selection of rows. A split-K
/// GEMM counts as one.
pub fn layers(lowered: &Lowered) -> Vec<String> {
    let mut layers = Vec::new();
    for dispatch in &lowered.dispatches {
        let mut words = dispatch.label.split(' ');
        let kernel = words.next().unwrap();
        if kernel == "matmul_reduce" {
            continue;
        }
        let kernel = if kernel.starts_with("mat") { &kernel[..6] } else { kernel };
        let fused = words.filter(|word| word.contains('+'));
        layers.push([kernel].into_iter().chain(fused).collect::<Vec<_>>().join(" "));
    }
    let first = layers.iter().position(|label| label == "embed").unwrap() + 1;
    let last = layers.iter().rposition(|label| label.ends_with("+add")).unwrap();
    layers[first..=last].to_vec()
}

#[test]
fn a_delta_net_layer_has_no_pass_for_its_convolution_or_its_norm() {
    let mut model = Model::new(Format::Q4_K);
    let x = model.embed(1024);
    let x = model.gated_delta_net(x, 128);
    let x = model.feed_forward(x, 2048);
    let [decode, prefill] = [[1, 1, 256], [128, 1, 256]].map(model.finish(x, &NVIDIA));
    assert_eq!(
        layers(&decode)[..4],
        ["matvec", "delta_step conv+", "matvec norm+gate+ +add", "conv_history"]
    );
    assert_eq!(
        layers(&prefill)[2..6],
        ["delta_prepare conv+", "delta_scan", "quantize_activations norm+gate+", "matmul norm+gate+ +add"]
    );
}

#[test]
fn drafts_go_through_the_delta_rule_token_by_token() {
    let mut model = Model::new(Format::Q4_K);
    let x = model.embed(1024);
    let x = model.gated_delta_net(x, 128);
    let steps = [[4, 1, 256], [16, 4, 256], [32, 1, 256]].map(model.finish(x, &NVIDIA));
    let takes_steps =
        steps.map(|step| step.dispatches.iter().any(|dispatch| dispatch.shader.file() == "delta_step"));
    assert_eq!(takes_steps, [true, true, false]);
}

#[test]
fn post_norms_scales_and_slices_are_prologues() {
    let mut model = Model::new(Format::Q4_K);
    let inputs = model.embed(1024);
    let x = model.per_layer_input(inputs, inputs);
    let x = model.per_layer_input(x, inputs);
    let x = model.feed_forward(x, 2048);
    assert_eq!(
        layers(&model.finish(x, &NVIDIA)([1, 1, 256])),
        [
            "matvec",
            "matvec slice+gate+",
            "matvec norm+add+scale+",
            "matvec slice+gate+",
            "matvec norm+add+scale+norm+ +gate",
            "matvec +add"
        ]
    );
}

#[test]
fn lora_adds_no_dispatch_to_a_decoded_layer() {
    let mut model = Model::new(Format::Q4_K);
    model.lora_adapters = 2;
    let x = model.embed(4096);
    let x = model.feed_forward(x, 14_336);
    let x = model.feed_forward(x, 14_336);
    let block = ["matvec norm+ +lora +gate", "matvec +lora +add"];
    assert_eq!(
        layers(&model.finish(x, &NVIDIA)([1, 1, 256])),
        [&["lora/clear"][..], &block, &block].concat()
    );
}
