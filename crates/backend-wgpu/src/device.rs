//! The open device, and the ways to use it that turn wgpu's failures into typed errors.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use futures_channel::oneshot;
use futures_lite::future;
use weftline_kernels::{Error, Pending, Result};

use crate::faults::Faults;
use crate::patience::Patience;

/// A cheap handle on the device and its queue.
#[derive(Clone)]
pub struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The first failure that nothing can run after.
    failure: Arc<OnceLock<Error>>,
    patience: Arc<Patience>,
    pub faults: Arc<Faults>,
}

/// Nothing here is left half changed by a panic, so a poisoned lock is as good as any.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Device {
    pub fn new(raw: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self { raw, queue, failure: Arc::default(), patience: Arc::default(), faults: Arc::default() }
    }

    /// Learns the reason when the device is lost. This would replace the callback of a lender.
    pub fn watch_for_loss(&self) {
        let failure = self.failure.clone();
        self.raw.set_device_lost_callback(move |reason, message| {
            let _ = failure.set(Error::DeviceLost(if message.is_empty() {
                format!("{reason:?}")
            } else {
                message
            }));
        });
    }

    /// Records a failure for good, and returns the first that was recorded.
    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Runs `work`, and catches the errors that wgpu would panic on. Natively the verdict is ready at once;
    /// in a browser it comes later.
    pub fn guarded<T>(&self, what: &str, work: impl FnOnce() -> T) -> (T, Pending<()>) {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [first, second, third] =
            [Validation, Internal, OutOfMemory].map(|kind| self.raw.push_error_scope(kind));
        let value = work();
        let is_injected = self.faults.take_fired();
        // The lack of memory comes first, since it is the cause of the validation errors that follow it.
        let scopes = [third.pop(), second.pop(), first.pop()];
        let device = self.clone();
        let what = what.to_owned();
        let verdict = async move {
            for scope in scopes {
                let Some(error) = scope.await else { continue };
                device.check()?;
                return Err(match error {
                    wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory(what),
                    _ if is_injected => Error::OutOfMemory(what),
                    other => Error::Device(format!(
                        "{what}: {}",
                        other.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
                    )),
                });
            }
            device.check()
        };
        (value, Box::pin(verdict))
    }

    /// Creates an object on the device. Natively, a failure is returned at once. A browser gives an invalid object
    /// instead, and reports the failure in the verdict of the call of [`guarded`](Self::guarded) around this one.
    pub fn create<T>(&self, what: &str, create: impl FnOnce() -> T) -> Result<T> {
        if cfg!(target_arch = "wasm32") || self.faults.are_late() {
            return Ok(create());
        }
        let (value, verdict) = self.guarded(what, create);
        future::block_on(verdict).map(|()| value)
    }

    pub fn buffer(&self, what: &str, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        // A buffer without a usage is invalid, just like one for which there was no memory.
        let usage = if self.faults.fails_allocation() { wgpu::BufferUsages::empty() } else { usage };
        let descriptor = wgpu::BufferDescriptor { label: Some(what), size, usage, mapped_at_creation: false };
        self.create(what, || self.raw.create_buffer(&descriptor))
    }

    pub fn storage(&self, what: &str, size: u64) -> Result<wgpu::Buffer> {
        use wgpu::BufferUsages as Usages;
        self.buffer(what, size, Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST)
    }

    /// Like [`storage`](Self::storage), but it waits for a browser to confirm the buffer.
    pub async fn allocate(&self, what: &str, size: u64) -> Result<wgpu::Buffer> {
        let (buffer, verdict) = self.guarded(what, || self.storage(what, size));
        verdict.await.and(buffer)
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&wgpu::CommandEncoderDescriptor::default())
    }

    /// Submits, and returns a future of the end of the work.
    pub fn submit(&self, commands: Vec<wgpu::CommandBuffer>) -> Pending<()> {
        let submission = self.queue.submit(commands);
        let number = self.patience.count();
        let (sender, mut done) = oneshot::channel();
        self.queue.on_submitted_work_done(move || {
            let _ = sender.send(());
        });
        let device = self.clone();
        Box::pin(async move {
            // A browser gives no index to wait for.
            if cfg!(target_arch = "wasm32") {
                done.await.map_err(|_| device.lost())?;
                return device.check();
            }
            let submission = submission.ok_or_else(|| device.lost())?;
            let is_running = || device.poll(wgpu::PollType::Poll).is_ok() && done.try_recv() == Ok(None);
            device.patience.wait(number, is_running, || device.wait(Some(submission)))
        })
    }

    /// Blocks until `submission`, or else all work, is done, and runs its callbacks. A browser does both itself.
    pub fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        if cfg!(target_arch = "wasm32") {
            return self.check();
        }
        self.poll(wgpu::PollType::Wait { submission_index, timeout: None })
    }

    fn poll(&self, how: wgpu::PollType) -> Result<()> {
        // wgpu panics if the driver reports the loss of the device here.
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.raw.poll(how))) {
            Ok(Ok(_)) => self.check(),
            _ => Err(self.lost()),
        }
    }

    pub fn lost(&self) -> Error {
        self.fail(Error::DeviceLost("it stopped answering".into()))
    }
}
