//! Turns a step into the tables that kernels read.

use weftline_kernels::{self as seam, PAGE_TOKENS, Phase, Result, Sequence, Step, StepInput};
use weftline_shaders::shared::{self, Draw, NONE, Row, Span};

use crate::adjustments::AdjustmentTable;
use crate::buffers::Buffers;
use crate::lower::Bucket;
use crate::resource::Resource;

const _: () = assert!(shared::PAGE == PAGE_TOKENS && shared::TOP_K == seam::MAX_TOP_K);
const _: () = assert!(shared::DRAFTS == seam::MAX_DRAFTS);

/// Queues the writes of everything that the dispatches of `bucket` need to know about `step`, but its samplers.
pub fn write(
    tables: &mut Buffers,
    adjustments: &AdjustmentTable,
    step: &Step,
    bucket: &Bucket,
) -> Result<()> {
    if step.phase != Phase::Sample {
        write_rows(tables, step, bucket)?;
    }
    if bucket.outputs.tokens {
        write_draws(tables, adjustments, step, bucket)?;
    }
    Ok(())
}

/// The draws that one pass makes for `sequence`.
pub fn draw_count(sequence: &Sequence) -> u32 {
    if sequence.verify { sequence.input.tokens() } else { sequence.sampling.is_some().into() }
}

fn write_rows(buffers: &mut Buffers, step: &Step, bucket: &Bucket) -> Result<()> {
    let mut rows = Vec::new();
    let mut spans = Vec::new();
    let mut tables = Vec::new();
    let mut selected = Vec::new();
    for Sequence { slot, input, block_tables: pages, state_slot, select, buffer_row, .. } in &step.sequences {
        let first = rows.len() as u32;
        let count = input.tokens();
        let table = tables.len() as u32;
        let source = buffer_row.unwrap_or(first);
        let row = Row { table, slot: *slot, state_slot: *state_slot, count, source, ..Row::default() };
        let known = |start: u32, index: u32, token: u32| Row {
            token,
            position: start + index,
            end: start + count,
            source: source + index,
            ..row
        };
        match *input {
            StepInput::LastSampled => {
                rows.push(Row {
                    position: NONE,
                    decode_steps: buffer_row.map_or(1, |_| step.decode_steps),
                    ..row
                });
            }
            StepInput::Tokens { position, ref ids } => {
                rows.extend(ids.iter().zip(0..).map(|(&token, index)| known(position, index, token)));
            }
            StepInput::Drafted { position, anchor, slot, count } => {
                rows.push(known(position, 0, anchor));
                rows.extend(
                    (0..count).map(|draft| Row { proposer: slot + 1, ..known(position, draft + 1, draft) }),
                );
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

fn write_draws(
    buffers: &mut Buffers,
    adjustments: &AdjustmentTable,
    step: &Step,
    bucket: &Bucket,
) -> Result<()> {
    let mut draws = Vec::new();
    let mut masks = Vec::<u32>::new();
    let mut rows = 0;
    let mut selected = 0;
    for (sequence, index) in step.sequences.iter().zip(0..) {
        let count = draw_count(sequence);
        let drafts = rows + 1;
        let mask = sequence.mask.as_ref().map_or(NONE, |mask| {
            let start = masks.len();
            masks.extend(mask.iter());
            masks.resize(start + bucket.vocabulary.div_ceil(32) as usize, 0);
            start as u32
        });
        rows += sequence.input.tokens();
        selected += sequence.select.len() as u32;
        draws.extend((0..count).map(|ahead| Draw {
            slot: sequence.slot,
            row: selected - count + ahead,
            mask,
            sequence: index,
            count,
            ahead,
            drafts,
        }));
    }
    let blank = Draw { slot: NONE, ..Draw::default() };
    for shard in 0..bucket.shards {
        let in_shard =
            |&sampling: &Draw| if adjustments.shard_of(sampling.slot) == shard { sampling } else { blank };
        let mut table: Vec<Draw> = draws.iter().map(in_shard).collect();
        table.resize(bucket.draws() as usize, blank);
        buffers.write(Resource::Draws(shard), &table)?;
    }
    buffers.write(Resource::Masks, &masks)
}
