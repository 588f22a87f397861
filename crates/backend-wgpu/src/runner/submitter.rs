//! Encodes the dispatches of steps, and cuts them into several submissions if they would run too long as one.
//!
//! The host waits for each submission but the last. That times the submission, and gives a desktop's compositor a
//! turn on the GPU. A browser cannot wait, so it never cuts.

use futures_lite::future::block_on;
use web_time::Instant;
use weftline_kernels::{Output, Pending, Result};

use super::GpuRunner;
use super::outputs::OutputReader;
use crate::lower::Dispatch;
use crate::pace::StepClass;
use crate::record::{Launch, Recording};

const CAN_WAIT: bool = cfg!(not(target_arch = "wasm32"));

/// The submission that is being filled.
pub struct Submitter<'a> {
    runner: &'a GpuRunner,
    class: StepClass,
    commands: Vec<wgpu::CommandBuffer>,
    /// The encoder of the latest dispatches. wgpu's own commands cannot share an encoder with replayed ones.
    encoder: Option<wgpu::CommandEncoder>,
    /// The work in the submission so far.
    cost: f64,
    /// The most work that the submission should hold.
    allowance: f64,
}

impl<'a> Submitter<'a> {
    pub fn new(runner: &'a GpuRunner, class: StepClass) -> Self {
        let allowance = if CAN_WAIT { allowance(runner, class) } else { f64::INFINITY };
        Self { runner, class, commands: Vec::new(), encoder: None, cost: 0.0, allowance }
    }

    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.encoder.get_or_insert_with(|| self.runner.context.device.encoder())
    }

    /// Adds `passes` runs of `recording`, which was made from `dispatches`.
    pub fn add_step(&mut self, recording: &Recording, dispatches: &[Dispatch], passes: u32) -> Result<()> {
        let step_cost = f64::from(passes) * dispatches.iter().map(|dispatch| dispatch.cost).sum::<f64>();
        if !CAN_WAIT || (self.cost + step_cost <= self.allowance && self.runner.receipts.is_none()) {
            recording.encode(self.encoder(), passes);
            self.cost += step_cost;
            return Ok(());
        }

        let mut launches = Vec::new();
        for (index, dispatch) in (0..passes).flat_map(|_| dispatches.iter().enumerate()) {
            // A dispatch is cut into slices of its grid, if the API can start a grid at an offset.
            let axis = recording.divisible_axis(index);
            let slices = axis.map_or(1, |axis| dispatch.grid[axis]);
            let slice_cost = dispatch.cost / f64::from(slices);
            let mut done = 0;
            while done < slices {
                if self.cost > 0.0 && self.cost + slice_cost > self.allowance {
                    self.encode(recording, &std::mem::take(&mut launches));
                    self.submit_and_wait()?;
                }
                let count = (((self.allowance - self.cost) / slice_cost) as u32).clamp(1, slices - done);
                let mut launch = Launch { index, first: [0; 3], grid: dispatch.grid };
                if let Some(axis) = axis {
                    launch.first[axis] = done;
                    launch.grid[axis] = count;
                }
                launches.push(launch);
                self.cost += f64::from(count) * slice_cost;
                done += count;
            }
        }
        self.encode(recording, &launches);
        Ok(())
    }

    /// Makes the last submission, together with the reads of `reader`.
    pub fn finish(mut self, reader: OutputReader<'_>) -> Result<Pending<Vec<Output>>> {
        self.close_encoder();
        let outputs = reader.submit(self.commands)?;
        let is_timed = CAN_WAIT && self.cost > 0.0;
        Ok(if is_timed { self.runner.pace.time(self.class, self.cost, outputs) } else { outputs })
    }

    fn encode(&mut self, recording: &Recording, launches: &[Launch]) {
        let receipt = self.runner.receipts.as_ref().map(|receipts| receipts.request());
        recording.encode_launches(self.encoder(), launches, receipt);
    }

    fn close_encoder(&mut self) {
        if let Some(encoder) = self.encoder.take()
            && !self.runner.context.device.faults.loses_commands()
        {
            self.commands.push(encoder.finish());
        }
    }

    fn submit_and_wait(&mut self) -> Result<()> {
        let device = &self.runner.context.device;
        self.close_encoder();
        // Earlier work must not count towards this submission's time.
        device.wait(None)?;
        let start = Instant::now();
        block_on(device.submit(std::mem::take(&mut self.commands)))?;
        self.runner.pace.record(self.class, self.cost, start.elapsed().as_secs_f64());
        self.allowance = allowance(self.runner, self.class);
        self.cost = 0.0;
        Ok(())
    }
}

fn allowance(runner: &GpuRunner, class: StepClass) -> f64 {
    match runner.context.options.submission_cost {
        Some(cost) => cost.into(),
        None => runner.pace.allowance(class),
    }
}
