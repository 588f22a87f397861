//! Hands the samplers that a step starts to the device.

use weftline_kernels::{Draw, MAX_STOP_TOKENS, Result, Step};
use weftline_sampling::Sampler;
use weftline_shaders::shared::{self, Adjustment, Listed, NONE, Start};

use crate::buffers::Buffers;
use crate::lower::Bucket;
use crate::resource::Resource;

/// Each with its lane and its stop tokens.
pub fn new_samplers(step: &Step) -> impl Iterator<Item = (u32, &Sampler, &[u32])> {
    step.sequences.iter().filter_map(|sequence| match &sequence.draw {
        Some(Draw::Start { sampler, stop }) => Some((sequence.lane, &**sampler, &stop[..])),
        _ => None,
    })
}

/// Whether its lane needs an adjustment for every token.
pub fn adjusts(sampler: &Sampler) -> bool {
    sampler.settings().has_penalties() || sampler.adjustments().len() > 0
}

/// Queues the writes of their settings.
pub fn write_settings(queue: &wgpu::Queue, buffers: &Buffers, step: &Step) {
    for (lane, host, stop) in new_samplers(step) {
        let settings = host.settings();
        let sampler = shared::Sampler {
            position: host.position(),
            start: host.position(),
            seed_low: settings.seed as u32,
            seed_high: (settings.seed >> 32) as u32,
            candidates: settings.candidates(host.vocabulary()),
            soft_cap: settings.soft_cap.unwrap_or(0.0),
            adjusts: adjusts(host).into(),
            repeat_penalty: settings.repeat_penalty,
            repeat_last_n: settings.repeat_last_n,
            presence_penalty: settings.presence_penalty,
            frequency_penalty: settings.frequency_penalty,
            temperature: settings.temperature,
            top_p: settings.top_p,
            min_p: settings.min_p,
            stop: std::array::from_fn::<_, MAX_STOP_TOKENS, _>(|index| {
                stop.get(index).copied().unwrap_or(NONE)
            }),
            drafts: Default::default(),
        };
        let offset = u64::from(lane) * size_of::<shared::Sampler>() as u64;
        queue.write_buffer(&buffers[Resource::Samplers], offset, bytemuck::bytes_of(&sampler));
    }
}

/// Makes room for their adjustments in `buffers`, and lists them in the step's `tables` for `sample_start`.
pub fn write_adjustments(
    buffers: &mut Buffers,
    tables: &mut Buffers,
    step: &Step,
    bucket: &Bucket,
) -> Result<()> {
    let (mut starts, mut listed) = (Vec::new(), Vec::new());
    for (lane, host, _) in new_samplers(step).filter(|(_, host, _)| adjusts(host)) {
        let (lanes, each) =
            (u64::from(lane) + 1, u64::from(bucket.vocabulary) * size_of::<Adjustment>() as u64);
        let roomy = (lanes.next_power_of_two() * each).min(buffers.limit());
        buffers.ensure(Resource::Adjustments, roomy.max(lanes * each))?;

        let first = listed.len() as u32;
        listed.extend(host.adjustments().map(|(token, own)| {
            let bias = if own.bias.is_finite() { own.bias.to_bits() } else { NONE };
            Listed { token, adjustment: Adjustment { bias, count: own.count, seen_until: own.seen_until } }
        }));
        starts.push(Start { lane, first, end: listed.len() as u32 });
    }
    starts.resize(bucket.sequences as usize, Start { lane: NONE, ..Start::default() });
    tables.write(Resource::Starts, &starts)?;
    tables.write(Resource::Listed, &listed)
}
