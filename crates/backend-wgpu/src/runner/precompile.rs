//! Compiles shaders in the background, before steps need them. A driver can take a second over one shader, and a
//! step that waits for it holds up every request.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use web_time::Instant;
use weftline_kernels::Result;
use weftline_shaders::Shader;

use crate::context::Context;
use crate::device::lock;
use crate::lower::{Bucket, Lowerer};

/// Shader compilers recurse deeply, so each thread gets as much stack as a main thread.
const STACK_BYTES: usize = 8 << 20;
/// There is a compiling thread for this many cores. The other cores are left to the requests.
const CORES_PER_THREAD: usize = 4;
const MAX_THREADS: usize = 8;

/// The threads that compile. Dropping this waits only for the shaders that they have begun.
pub struct Precompiler {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    context: Arc<Context>,
    queue: Mutex<ShaderQueue>,
    is_stopped: AtomicBool,
}

/// The distinct shaders of a list of buckets, which are lowered as the shaders are taken.
struct ShaderQueue {
    lowerer: Lowerer,
    buckets: std::vec::IntoIter<Bucket>,
    seen: HashSet<Shader>,
    ready: Vec<Shader>,
}

impl Precompiler {
    /// Starts on the shaders in `ready`, and then on those of `buckets`, in order. A failure here is no error, because a
    /// step compiles whatever it lacks and reports its own failures.
    pub fn start(
        context: Arc<Context>,
        lowerer: &Lowerer,
        ready: Vec<Shader>,
        buckets: Vec<Bucket>,
    ) -> Option<Self> {
        let lowerer = lowerer.fresh_copy().ok()?;
        let queue = ShaderQueue { lowerer, buckets: buckets.into_iter(), seen: HashSet::new(), ready };
        let shared =
            Arc::new(Shared { context, queue: Mutex::new(queue), is_stopped: AtomicBool::new(false) });
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut threads = Vec::new();
        for _ in 0..(cores / CORES_PER_THREAD).clamp(1, MAX_THREADS) {
            let shared = shared.clone();
            let builder = thread::Builder::new().name("weftline-compile".into()).stack_size(STACK_BYTES);
            threads.extend(builder.spawn(move || shared.work()).ok());
        }
        Some(Self { shared, threads })
    }
}

impl Drop for Precompiler {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            drop(thread.join());
        }
    }
}

impl Shared {
    fn work(&self) {
        let began = Instant::now();
        let outcome = self.compile_until_stopped();
        self.context.pipelines.save();
        tracing::debug!(?outcome, elapsed = ?began.elapsed(), "a thread has ended its background compilation");
    }

    fn compile_until_stopped(&self) -> Result<()> {
        while !self.is_stopped.load(Relaxed) {
            let mut queue = lock(&self.queue);
            if let Some(shader) = queue.ready.pop() {
                drop(queue);
                self.context.pipelines.compile(&shader)?;
            } else if let Some(bucket) = queue.buckets.next() {
                queue.add(bucket)?;
            } else {
                break;
            }
        }
        Ok(())
    }
}

impl ShaderQueue {
    /// Queues the shaders of `bucket` that no earlier bucket had.
    fn add(&mut self, bucket: Bucket) -> Result<()> {
        for dispatch in &self.lowerer.lower(bucket)?.dispatches {
            if self.seen.insert(dispatch.shader.clone()) {
                self.ready.push(dispatch.shader.clone());
            }
        }
        Ok(())
    }
}
