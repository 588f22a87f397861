//! Uploads the samplers that a step starts: their settings, penalties and logit biases.

use weftline_kernels::{MAX_STOP_TOKENS, Result, Step};
use weftline_shaders::shared::{self, Adjustment, NONE, SamplerStart, TokenAdjustment};

use crate::adjustments::AdjustmentTable;
use crate::buffers::Buffers;
use crate::lower::{Bucket, new_samplers};
use crate::resource::Resource;

/// Queues the writes of the settings of the samplers that `step` starts.
pub fn write_settings(queue: &wgpu::Queue, buffers: &Buffers, adjustments: &AdjustmentTable, step: &Step) {
    for (slot, host, stop) in new_samplers(step) {
        let settings = host.settings();
        let sampler = shared::Sampler {
            position: host.position(),
            start: host.position(),
            seed_low: settings.seed as u32,
            seed_high: (settings.seed >> 32) as u32,
            candidates: settings.candidates(host.vocabulary()),
            soft_cap: settings.soft_cap.unwrap_or(0.0),
            adjustments: adjustments.location(slot).map_or(NONE, |location| location.offset),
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
        let offset = u64::from(slot) * size_of::<shared::Sampler>() as u64;
        queue.write_buffer(&buffers[Resource::Samplers], offset, bytemuck::bytes_of(&sampler));
    }
}

/// Makes room in `buffers` for the penalties and logit biases of the samplers that `step` starts, and lists them in
/// the step's `tables` for the kernel `sample_start`.
pub fn write_adjustments(
    buffers: &mut Buffers,
    tables: &mut Buffers,
    adjustments: &AdjustmentTable,
    step: &Step,
    bucket: &Bucket,
) -> Result<()> {
    for shard in 0..bucket.shards {
        let mut starts = Vec::new();
        let mut listed = Vec::new();
        let mut shard_bytes = 0;
        for (slot, host, _) in new_samplers(step) {
            let Some(location) = adjustments.location(slot).filter(|location| location.shard == shard) else {
                continue;
            };
            shard_bytes = adjustments.shard_bytes(location).max(shard_bytes);
            let first = listed.len() as u32;
            listed.extend(host.adjustments().map(|(token, entry)| {
                let bias = if entry.bias.is_finite() { entry.bias.to_bits() } else { NONE };
                TokenAdjustment {
                    token,
                    adjustment: Adjustment { bias, count: entry.count, seen_until: entry.seen_until },
                }
            }));
            starts.push(SamplerStart { adjustments: location.offset, first, end: listed.len() as u32 });
        }
        starts
            .resize(bucket.sequences as usize, SamplerStart { adjustments: NONE, ..SamplerStart::default() });
        buffers.ensure(Resource::Adjustments(shard), shard_bytes)?;
        tables.write(Resource::SamplerStarts(shard), &starts)?;
        tables.write(Resource::TokenAdjustments(shard), &listed)?;
    }
    Ok(())
}
