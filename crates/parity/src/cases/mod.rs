mod attention;
mod basis;
mod buffers;
mod compact;
mod decoding;
mod elementwise;
mod experts;
mod fusion;
mod layers;
mod limits;
mod plans;
mod precision;
mod products;
mod proposals;
mod recurrent;
mod refusals;
mod round;
mod sample;
mod subnormals;
mod verification;

use weftline_kernels::CacheEncoding::{F16, Q4_0, Q8_0};
use weftline_kernels::{CacheEncoding, Format, Pairing};

use self::attention::Reach;
use self::layers::Kind;
use crate::Case;
use crate::trial::{Outcome, Trial};

const QUICK: &str = "select norm/rows norm/heads add scale soft_cap slice hadamard gate/Silu gate/Gelu rope/Halves \
    rope/last_position buffer/rows buffer/repeats embed/Q4_K matmul/F16 matmul/BF16 matmul/Q8_0 matmul/Q4_0 \
    matmul/Q4_K matmul/Q6_K expert_matmul/Q4_K cache_write/F16 attention/causal/F32 attention/deep/F16 \
    attention/non_causal/F16 attention/causal/Q8_0 sinks/F16 tiered/Q4_0 compact/Q4_0 basis/full conv delta_net \
    route/ties expert_sum fusion/feed_forward fusion/attention sample/large decode/repeats verify/stops \
    proposed/inputs range/product range/subnormal/F16 range/subnormal/Q8_0 range/subnormal/Q4_K \
    range/subnormal/Q6_K range/subnormal/cache/Q8_0 range/subnormal/softmax expert_matmul/lopsided";

/// A few of the [`cases`], for a first verdict on a device: every op and cache encoding, and the common formats.
pub fn quick_cases() -> Vec<Case> {
    cases().into_iter().filter(|case| QUICK.split(' ').any(|name| name == case.name())).collect()
}

fn cache_cases() -> Vec<Case> {
    type Body = fn(&mut Trial, Reach, CacheEncoding) -> Outcome;
    let all = &attention::ENCODINGS[..];
    let table: [(&str, Body, Reach, &[CacheEncoding]); 15] = [
        ("cache_write", |t, _, encoding| attention::cache_write(t, encoding), Reach::Windowed, all),
        ("attention/causal", attention::run, Reach::Causal, all),
        ("attention/deep", attention::run, Reach::Deep, all),
        ("attention/windowed", attention::run, Reach::Windowed, all),
        ("attention/non_causal", attention::run, Reach::NonCausal, all),
        ("sinks", attention::run, Reach::Sinks, all),
        ("sinks/chunked", attention::chunked, Reach::Sinks, &[Q8_0]),
        ("far/windowed", attention::far, Reach::Windowed, &[F16]),
        ("far/sinks", attention::far, Reach::Sinks, &[F16, Q4_0]),
        ("tiered", attention::run, Reach::Tiered, &[Q8_0, Q4_0]),
        ("tiered/deep", attention::run, Reach::DeepTiered, &[Q4_0]),
        ("tiered/chunked", attention::chunked, Reach::Tiered, &[Q4_0]),
        ("compact", compact::run, Reach::Causal, &[Q8_0, Q4_0]),
        ("compact/endless", compact::run, Reach::Sinks, &[F16, Q8_0]),
        ("compact/tiered", compact::run, Reach::Tiered, &[Q4_0]),
    ];
    let row = |(name, body, reach, encodings): (&str, Body, Reach, &[CacheEncoding])| {
        let case = |&encoding: &CacheEncoding| {
            Case::new(&format!("{name}/{encoding:?}"), move |t| body(t, reach, encoding))
        };
        encodings.iter().map(case).collect::<Vec<_>>()
    };
    table.into_iter().flat_map(row).collect()
}

/// Every case, single ops first.
pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("select", elementwise::select),
        Case::new("norm/rows", elementwise::norm_rows),
        Case::new("norm/heads", elementwise::norm_heads),
        Case::new("add", elementwise::add),
        Case::new("scale", elementwise::scale),
        Case::new("soft_cap", elementwise::soft_cap),
        Case::new("slice", elementwise::slice),
        Case::new("hadamard", elementwise::hadamard),
        Case::new("buffer/store_load", buffers::store_load),
        Case::new("buffer/rows", buffers::rows),
        Case::new("buffer/repeats", buffers::decode_steps),
        Case::new("rope/last_position", |t| {
            elementwise::rope(t, Pairing::Halves, Some(t.cycle(&[41, 0, 2995])))
        }),
    ];
    for activation in elementwise::ACTIVATIONS {
        cases.push(Case::new(&format!("gate/{activation:?}"), move |t| elementwise::gate(t, activation)));
    }
    for pairing in layers::PAIRINGS {
        cases.push(Case::new(&format!("rope/{pairing:?}"), move |t| elementwise::rope(t, pairing, None)));
    }
    for &format in Format::ALL {
        cases.push(Case::new(&format!("embed/{format}"), move |t| products::embed(t, format)));
        cases.push(Case::new(&format!("matmul/{format}"), move |t| products::matmul(t, format)));
        cases.push(Case::new(&format!("expert_matmul/{format}"), move |t| experts::matmul(t, format)));
    }
    cases.extend(cache_cases());
    for kind in [Kind::Dense, Kind::Hybrid, Kind::Experts] {
        cases.push(Case::new(&format!("plan/{kind:?}"), move |t| plans::whole(t, kind)));
    }
    cases.extend([
        Case::new("basis/roomy", |t| basis::run(t, false)),
        Case::new("basis/full", |t| basis::run(t, true)),
        Case::new("conv", recurrent::conv),
        Case::new("delta_net", recurrent::delta_net),
        Case::new("expert_matmul/lopsided", experts::lopsided),
        Case::new("route/ties", experts::route),
        Case::new("route/non_finite", experts::route_non_finite),
        Case::new("expert_sum", experts::sum),
        Case::new("fusion/projections", fusion::projections),
        Case::new("fusion/residual", fusion::residual),
        Case::new("fusion/feed_forward", |t| fusion::feed_forward(t, false)),
        Case::new("fusion/feed_forward_tapped", |t| fusion::feed_forward(t, true)),
        Case::new("fusion/attention", |t| fusion::attention(t, false)),
        Case::new("fusion/attention_tapped", |t| fusion::attention(t, true)),
        Case::new("state/chunked_prefill", plans::chunked_prefill),
        Case::new("state/copies_and_growth", plans::copies_and_growth),
        Case::new("state/release", plans::release),
        Case::new("state/call_order", plans::call_order),
        Case::new("state/exact_steps", precision::exact_steps),
        Case::new("sample/small", |t| sample::settings(t, 19)),
        Case::new("sample/medium", |t| sample::settings(t, 1531)),
        Case::new("sample/large", |t| sample::settings(t, 70_001)),
        Case::new("sample/history", sample::history),
        Case::new("sample/faults", sample::faults),
        Case::new("decode/repeats", decoding::decode_steps),
        Case::new("decode/stop", decoding::stop),
        Case::new("decode/phases", decoding::phases),
        Case::new("verify/acceptance", verification::acceptance),
        Case::new("verify/mixed", |t| verification::mixed(t, 19, false)),
        Case::new("verify/stops", |t| verification::mixed(t, 1531, true)),
        Case::new("verify/large", |t| verification::mixed(t, t.by_effort(9001, 70_001), false)),
        Case::new("verify/rollback", verification::rollback),
        Case::new("verify/faults", proposals::faults),
        Case::new("proposed/inputs", proposals::inputs),
        Case::new("proposed/round", round::run),
        Case::new("refusal/steps", refusals::steps),
        Case::new("refusal/uploads", refusals::uploads),
        Case::new("range/norm", limits::large_norm),
        Case::new("range/product", limits::large_product),
    ]);
    for format in subnormals::FORMATS {
        cases.push(Case::new(&format!("range/subnormal/{format}"), move |t| subnormals::weights(t, format)));
    }
    cases.extend([
        Case::new("range/subnormal/cache/Q8_0", |t| subnormals::cache_scales(t, Q8_0)),
        Case::new("range/subnormal/cache/Q4_0", |t| subnormals::cache_scales(t, Q4_0)),
        Case::new("range/subnormal/softmax", subnormals::softmax_weights),
        Case::new("tall/tied", limits::tied),
        Case::new("tall/gated", limits::gated),
        Case::new("tall/experts", limits::experts),
        Case::new("huge/vocabulary", limits::vocabulary),
        Case::new("huge/table", limits::table).heavy(),
    ]);
    cases
}
