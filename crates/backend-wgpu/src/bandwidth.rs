//! Measures the device's memory bandwidth, which bounds the speed of decoding.

use web_time::Instant;
use weftline_kernels::Result;
use weftline_shaders::kernels::Bandwidth;

use crate::context::Context;
use crate::lower::Dispatch;
use crate::resource::Resource;

/// The 16-byte loads that a workgroup makes.
const GROUP_LOADS: u32 = 2048;
const GROUP_BYTES: u64 = GROUP_LOADS as u64 * 16;
/// The number of timed submissions, of which the fastest counts.
const SAMPLES: u32 = 8;
/// A submission that runs for this many seconds hides its own fixed cost.
const SAMPLE_SECONDS: f64 = 0.05;

/// Returns the bandwidth in GB/s: the best of several reads of a buffer that is far larger than any cache.
pub async fn measure(context: &Context) -> Result<f64> {
    let device = &context.device;
    let groups = context.capabilities.binding.min(1 << 30) / GROUP_BYTES;
    let x = device.allocate("the bandwidth test", groups * GROUP_BYTES).await?;
    let out = device.allocate("the result of the bandwidth test", 16).await?;
    // A driver could compress zeros, or back them all with one shared page.
    let noise: Vec<u32> =
        (0..GROUP_BYTES as u32 * 64).map(|i| i.wrapping_mul(0x9e37_79b9).rotate_left(i)).collect();
    let noise: &[u8] = bytemuck::cast_slice(&noise);
    for offset in (0..x.size()).step_by(noise.len()) {
        device.queue.write_buffer(&x, offset, &noise[..noise.len().min((x.size() - offset) as usize)]);
        device.submit(Vec::new()).await?;
    }

    let threads = context.capabilities.usual_threads();
    let dispatch = Dispatch::new(Bandwidth { threads, loads: GROUP_LOADS / threads }, [groups as u32, 1, 1]);
    let dispatch = dispatch.reads("x", Resource::Inputs).writes("out", Resource::SampledTokens);
    let recording = context
        .pipelines
        .record(&[dispatch], |resource| if resource == Resource::Inputs { &x } else { &out })?;
    let mut best = 0.0_f64;
    let mut passes = 1;
    for _ in 0..SAMPLES {
        let start = Instant::now();
        let mut encoder = device.encoder();
        recording.encode(&mut encoder, passes);
        device.submit(vec![encoder.finish()]).await?;
        let seconds = start.elapsed().as_secs_f64() / f64::from(passes);
        best = best.max(x.size() as f64 / seconds / 1e9);
        passes = ((SAMPLE_SECONDS / seconds) as u32).clamp(1, 256);
    }
    Ok(best)
}
