//! Turns a fusion of products into dispatches.

use weftline_kernels::{Result, Value};
use weftline_shaders::{Params, params};

use super::segments::{self, Segment};
use super::tiling::{Product, Tiling};
use super::{Ending, Fusion, Input};
use crate::lower::{Dispatch, Lowering, activation_name};
use crate::resource::Resource;
use crate::rules::Encoding;
use crate::weights::{CHUNK, Constant, Constants};

const OUTPUT_NAMES: [&str; 4] = ["out0", "out1", "out2", "out3"];

/// The length of a staged row, in quads of words. `stage.wgsl` has the layouts.
fn staged_quads(encoding: Encoding, chunks: u32) -> u32 {
    match encoding {
        Encoding::Int8 => 2 * chunks + chunks.div_ceil(4),
        Encoding::F32 => 8 * chunks,
        // The factor takes a whole line of the cache, so that rows stay aligned.
        Encoding::F16 => 4 * chunks + 8,
    }
}

impl Input {
    fn x(self) -> Value {
        let (Self::Plain(x) | Self::Normed { x, .. } | Self::Gated { x, .. }) = self;
        x
    }
}

impl Lowering<'_> {
    pub(in crate::lower) fn product(&mut self, fusion: &Fusion) -> Result<()> {
        let x = fusion.input.x();
        let columns = self.program[fusion.members[0].weight].columns;
        let chunks = columns.div_ceil(CHUNK);
        let encoding = fusion.rule.kernel.encoding();
        let quads = staged_quads(encoding, chunks);
        let shape = params! { columns, chunks, encoding: format!("{encoding:?}").to_lowercase(), staged_quads: quads };
        let chosen = fusion.routing.map_or(1, |routing| routing.chosen);
        let rows = self.rows(x);

        let mut staged = None;
        for (buffer, segments) in segments::of(fusion, self.placement) {
            let count = |segment: &Segment| {
                if segment.experts {
                    self.plan.width(segment.parts[0].0.out) / chosen
                } else {
                    segment.rows()
                }
            };
            let counts: Vec<_> = segments.iter().map(count).collect();
            let product = Product {
                rows,
                chunks,
                outputs: counts.iter().sum(),
                matrices: segments[0].offsets.len() as u32,
                bits: segments.iter().map(|segment| segment.layout.bits()).max().unwrap_or(8),
                routing: fusion.routing,
            };
            let tiling = Tiling::new(&self.target.device, fusion.rule.kernel, &product);
            let groups: Vec<_> = counts.iter().map(|count| count.div_ceil(tiling.outputs)).collect();
            // Workgroups that run together should share weights, which are the larger input.
            let grid = [product.row_tiles(tiling.rows), groups.iter().sum(), 1];

            let mut constants = Constants::default();
            let mut dispatch = Dispatch::new(tiling.file, shape.clone(), grid)
                .with(tiling.params)
                .reads("weights", Resource::Weights(buffer));
            dispatch = if tiling.prepares_input {
                self.with_input(dispatch, fusion.input, &mut constants)
            } else {
                let input_rows = rows * (self.plan.width(x) / columns);
                let staged =
                    *staged.get_or_insert_with(|| self.stage(fusion, &shape, input_rows, quads, chunks));
                // A tile may be taller than a small step.
                dispatch
                    .reads("staged", self.sized(staged, 4 * quads, input_rows.next_multiple_of(tiling.rows)))
            };
            dispatch = self.with_outputs(
                dispatch,
                &segments,
                (&counts, &groups),
                rows.next_multiple_of(tiling.rows),
                &mut constants,
            );
            dispatch = match fusion.ending {
                Ending::Plain => dispatch,
                Ending::Gate(activation) => {
                    dispatch.with(params! { activation: activation_name(activation) })
                }
                Ending::Residual(residual) => {
                    let home = self.home(residual);
                    dispatch.reads(
                        "residual",
                        self.sized(home, self.plan.width(residual), rows.next_multiple_of(tiling.rows)),
                    )
                }
            };
            if let Some(routing) = fusion.routing {
                let (member, shard) = segments[0].parts[0];
                let each = self.program[member.weight].rows / routing.experts;
                let experts = params! {
                    chosen, first: shard.first_row / each, count: shard.rows / each, tiles: grid[0],
                    shared_input: self.plan.width(x) == columns,
                };
                dispatch = dispatch.with(params! { experts });
                dispatch = if fusion.rule.kernel.is_matvec() {
                    dispatch.reads("route", self.home(routing.route))
                } else {
                    dispatch.reads("tiles", self.tile_table(routing, tiling.rows))
                };
            }

            let weights = |(segment, &count): (&Segment, &u32)| {
                u64::from(count * product.matrices * chosen) * u64::from(segment.layout.row_bytes())
            };
            dispatch.bytes = segments.iter().zip(&counts).map(weights).sum();
            dispatch.flops = 2
                * u64::from(rows * chosen)
                * u64::from(columns)
                * u64::from(product.outputs * product.matrices);
            let dispatch = dispatch
                .labelled(label(fusion, &segments, &product, columns))
                .reads("constants", self.constants(constants));
            self.dispatches.push(dispatch);
        }
        Ok(())
    }

    /// Prepares the input in a dispatch of its own.
    fn stage(&mut self, fusion: &Fusion, shape: &Params, rows: u32, quads: u32, chunks: u32) -> Resource {
        let staged = self.temporary(4 * quads, rows);
        let mut constants = Constants::default();
        let threads = (8 * chunks).next_power_of_two().clamp(32, 256);
        let input = fusion.input;
        let passes = (8 * chunks).div_ceil(threads);
        // A few rows leave the GPU idle, so each is cut up, unless a norm needs it whole.
        let is_cut = fusion.rule.kernel.is_matvec() && !matches!(input, Input::Normed { .. });
        let pieces = if is_cut { passes } else { 1 };
        let params = params! { threads, pieces, unroll: (passes / pieces).min(8) };
        let stage = Dispatch::new("stage", shape.clone(), [rows, pieces, 1])
            .with(params)
            .labelled(format!("stage {}", chunks * CHUNK));
        let stage =
            self.with_input(stage, input, &mut constants).reads("constants", self.constants(constants));
        self.dispatches.push(stage.writes("staged", staged));
        staged
    }

    /// Gives `dispatch` what `parts/input.wgsl` needs.
    fn with_input(&mut self, dispatch: Dispatch, input: Input, constants: &mut Constants) -> Dispatch {
        let dispatch = dispatch.reads("x", self.home(input.x()));
        match input {
            Input::Plain(_) => dispatch,
            Input::Normed { weight, eps, .. } => {
                let weight = weight.map(|weight| constants.add(self.program, Constant::Floats(weight)));
                dispatch.with(params! { norm: params! { weight, eps } })
            }
            Input::Gated { gate, activation, .. } => dispatch
                .reads("gate", self.home(gate))
                .with(params! { gate_activation: activation_name(activation) }),
        }
    }

    /// Gives `dispatch` what `parts/weights.wgsl` and `parts/output.wgsl` need. Each segment has a count of
    /// results and of workgroups.
    fn with_outputs(
        &mut self,
        mut dispatch: Dispatch,
        segments: &[Segment],
        (counts, groups): (&[u32], &[u32]),
        rows: u32,
        constants: &mut Constants,
    ) -> Dispatch {
        let mut formats = Vec::new();
        let mut described = Vec::new();
        let mut names = OUTPUT_NAMES.into_iter();
        let mut first_group = 0;
        for ((segment, &count), &groups) in segments.iter().zip(counts).zip(groups) {
            let mut outputs = Vec::new();
            let mut first = 0;
            for ((member, shard), name) in segment.parts.iter().zip(&mut names) {
                let home = self.home(member.out);
                let width = self.plan.width(member.out);
                dispatch = dispatch.writes(name, self.sized(home, width, rows));
                let bias = member.bias.map(|bias| constants.add(self.program, Constant::Floats(bias)));
                // The results of a row's experts lie side by side, as if each were a row.
                let (count, column, width) =
                    if segment.experts { (count, 0, count) } else { (shard.rows, shard.first_row, width) };
                outputs.push(params! { name, first, count, column, width, bias });
                first += count;
            }
            described.push(params! {
                format: segment.layout.format.to_string(), stride: segment.layout.row_bytes() / 16, count, first_group, groups, outputs,
                offsets: segment.offsets.iter().map(|offset| (offset / 16) as u32).collect::<Vec<_>>(),
                factor_words: segment.factor_words.clone(),
            });
            first_group += groups;
            if !formats.contains(&segment.layout.params()) {
                formats.push(segment.layout.params());
            }
        }
        dispatch.with(params! { formats, segments: described })
    }
}

/// Such as `matvec_int8 2048x6144x2 Q8_0 +norm +gate`.
fn label(fusion: &Fusion, segments: &[Segment], product: &Product, columns: u32) -> String {
    let formats: Vec<_> = segments.iter().map(|segment| segment.layout.format.to_string()).collect();
    let before = match fusion.input {
        Input::Plain(_) => "",
        Input::Normed { .. } => " norm+",
        Input::Gated { .. } => " gate+",
    };
    let after = match fusion.ending {
        Ending::Plain => "",
        Ending::Residual(_) => " +add",
        Ending::Gate(_) => " +gate",
    };
    let experts = product.routing.map(|own| format!(" of {} experts", own.chosen)).unwrap_or_default();
    format!(
        "{} {columns}x{} {}{experts}{before}{after}",
        fusion.rule.name,
        product.outputs * product.matrices,
        formats.join("/")
    )
}
