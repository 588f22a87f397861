mod attention;
mod decoding;
mod elementwise;
mod experts;
mod fusion;
mod layers;
mod limits;
mod plans;
mod products;
mod recurrent;
mod refusals;
mod sample;

use weftline_kernels::{CacheEncoding, Format};

use self::layers::Kind;
use crate::Case;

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
        Case::new("store_load", elementwise::store_load),
    ];
    for activation in elementwise::ACTIVATIONS {
        cases.push(Case::new(&format!("gate/{activation:?}"), move |t| elementwise::gate(t, activation)));
    }
    for pairing in layers::PAIRINGS {
        cases.push(Case::new(&format!("rope/{pairing:?}"), move |t| elementwise::rope(t, pairing)));
    }
    for &format in Format::ALL {
        cases.push(Case::new(&format!("embed/{format}"), move |t| products::embed(t, format)));
        cases.push(Case::new(&format!("matmul/{format}"), move |t| products::matmul(t, format)));
        cases.push(Case::new(&format!("expert_matmul/{format}"), move |t| experts::matmul(t, format)));
    }
    for encoding in [CacheEncoding::F32, CacheEncoding::F16] {
        cases.push(Case::new(&format!("cache_write/{encoding:?}"), move |t| {
            attention::cache_write(t, encoding)
        }));
        for (name, reach) in attention::REACHES {
            cases.push(Case::new(&format!("attention/{name}/{encoding:?}"), move |t| {
                attention::run(t, reach, encoding)
            }));
        }
    }
    for kind in [Kind::Dense, Kind::Hybrid, Kind::Experts] {
        cases.push(Case::new(&format!("plan/{kind:?}"), move |t| plans::whole(t, kind)));
    }
    cases.extend([
        Case::new("conv", recurrent::conv),
        Case::new("delta_net", recurrent::delta_net),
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
        Case::new("state/call_order", plans::call_order),
        Case::new("sample/small", |t| sample::settings(t, 19)),
        Case::new("sample/medium", |t| sample::settings(t, 1531)),
        Case::new("sample/large", |t| sample::settings(t, 70_001)),
        Case::new("sample/history", sample::history),
        Case::new("sample/faults", sample::faults),
        Case::new("decode/repeats", decoding::repeats),
        Case::new("decode/stop", decoding::stop),
        Case::new("decode/phases", decoding::phases),
        Case::new("refusal/steps", refusals::steps),
        Case::new("refusal/uploads", refusals::uploads),
        Case::new("range/norm", limits::large_norm),
        Case::new("range/product", limits::large_product),
        Case::new("tall/tied", limits::tied),
        Case::new("tall/gated", limits::gated),
        Case::new("tall/experts", limits::experts),
        Case::new("huge/vocabulary", limits::vocabulary),
        Case::new("huge/table", limits::table).heavy(),
    ]);
    cases
}
