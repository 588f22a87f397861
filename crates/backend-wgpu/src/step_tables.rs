//! Turns a step into the tables that kernels read.

use weftline_kernels::{self as seam, Input, PAGE_TOKENS, Phase, Result, Sequence, Step};
use weftline_shaders::shared::{self, Adjustment, Draw, NONE, Row, Sampler, Span};

use crate::buffers::{Buffers, Resource};
use crate::lower::Bucket;

const _: () = assert!(shared::PAGE == PAGE_TOKENS && shared::TOP_K == seam::MAX_TOP_K);

/// Queues the writes of everything that the dispatches of `bucket` need to know about `step`.
pub fn write(queue: &wgpu::Queue, buffers: &mut Buffers, step: &Step, bucket: &Bucket) -> Result<()> {
    if step.phase != Phase::Sample {
        write_rows(buffers, step, bucket)?;
    }
    if bucket.outputs.tokens {
        write_draws(queue, buffers, step, bucket)?;
    }
    Ok(())
}

fn write_rows(buffers: &mut Buffers, step: &Step, bucket: &Bucket) -> Result<()> {
    let (mut rows, mut spans, mut tables, mut selected) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for Sequence { lane, input, pages, slot, select, .. } in &step.sequences {
        let (first, count) = (rows.len() as u32, input.rows());
        let row = Row { table: tables.len() as u32, lane: *lane, slot: *slot, count, ..Row::default() };
        match input {
            Input::Drawn => rows.push(Row { position: NONE, ..row }),
            Input::Tokens { position, ids } => {
                let end = position + count;
                rows.extend(ids.iter().zip(*position..).map(|(&token, position)| Row {
                    token,
                    position,
                    end,
                    ..row
                }));
            }
        }
        spans.push(Span { first, count });
        selected.extend(select.iter().map(|row| first + row));
        let length = pages.iter().map(Vec::len).min().unwrap_or(0);
        tables.extend((0..length).flat_map(|index| pages.iter().map(move |table| table[index])));
    }
    rows.resize(bucket.padded_rows() as usize, Row::default());
    spans.resize(bucket.sequences as usize + 1, Span::default());
    selected.resize(bucket.selected as usize, 0);
    buffers.write(Resource::Requests, &rows)?;
    buffers.write(Resource::Spans, &spans)?;
    buffers.write(Resource::Tables, &tables)?;
    buffers.write(Resource::Selected, &selected)
}

fn write_draws(queue: &wgpu::Queue, buffers: &mut Buffers, step: &Step, bucket: &Bucket) -> Result<()> {
    let mut draws = vec![Draw { lane: NONE, row: 0, mask: NONE }; bucket.sequences as usize];
    let (mut masks, mut selected) = (Vec::<u32>::new(), 0);
    for (sequence, draw) in step.sequences.iter().zip(&mut draws) {
        selected += sequence.select.len() as u32;
        let Some(request) = &sequence.draw else { continue };
        (draw.lane, draw.row) = (sequence.lane, selected - 1);
        if let Some(mask) = &sequence.mask {
            draw.mask = masks.len() as u32;
            masks.extend(
                mask.iter()
                    .copied()
                    .chain(std::iter::repeat(0))
                    .take(bucket.vocabulary.div_ceil(32) as usize),
            );
        }
        if let seam::Draw::Start { sampler, stop } = request {
            start_sampler(queue, buffers, sequence.lane.into(), sampler, stop)?;
        }
    }
    buffers.write(Resource::Draws, &draws)?;
    buffers.write(Resource::Masks, &masks)
}

fn start_sampler(
    queue: &wgpu::Queue,
    buffers: &mut Buffers,
    lane: u64,
    host: &weftline_sampling::Sampler,
    stop: &[u32],
) -> Result<()> {
    let settings = host.settings();
    let adjusts = settings.has_penalties() || host.adjustments().len() > 0;
    if adjusts {
        let mut table = vec![Adjustment::default(); host.vocabulary() as usize];
        for (token, own) in host.adjustments() {
            let bias = if own.bias.is_finite() { own.bias.to_bits() } else { NONE };
            table[token as usize] = Adjustment { bias, count: own.count, seen_until: own.seen_until };
        }
        let table: &[u8] = bytemuck::cast_slice(&table);
        let (start, length) = (lane * table.len() as u64, table.len() as u64);
        let roomy = ((lane + 1).next_power_of_two() * length).min(buffers.limit());
        buffers.ensure(Resource::Adjustments, roomy.max(start + length))?;
        queue.write_buffer(&buffers[Resource::Adjustments], start, table);
    }
    let sampler = Sampler {
        position: host.position(),
        seed_low: settings.seed as u32,
        seed_high: (settings.seed >> 32) as u32,
        candidates: settings.candidates(host.vocabulary()),
        soft_cap: settings.soft_cap.unwrap_or(0.0),
        adjusts: adjusts.into(),
        repeat_penalty: settings.repeat_penalty,
        repeat_last_n: settings.repeat_last_n,
        presence_penalty: settings.presence_penalty,
        frequency_penalty: settings.frequency_penalty,
        temperature: settings.temperature,
        top_p: settings.top_p,
        min_p: settings.min_p,
        stop: std::array::from_fn::<_, { seam::MAX_STOP_TOKENS }, _>(|index| {
            stop.get(index).copied().unwrap_or(NONE)
        }),
    };
    queue.write_buffer(
        &buffers[Resource::Samplers],
        lane * size_of::<Sampler>() as u64,
        bytemuck::bytes_of(&sampler),
    );
    Ok(())
}
