//! Finds room for a model before it loads, by unloading other models or by waiting for them.

use futures_lite::future::block_on;
use weftline::protocol::ApiError;
use weftline::{Error, Model, Room};

use super::keeper::Keeper;
use super::state::{Phase, State};

/// Other models are unloaded until a model has room for a context this long, or for its own if that is shorter.
const WANTED_CONTEXT: u32 = 16_384;
/// No model is unloaded for one that would lack room for a context this long even alone on the device.
const LEAST_CONTEXT: u32 = 2048;

/// What was known of the first choice of device when a load was allowed to begin.
pub(super) struct Admission {
    device: String,
    /// Whether the model would fit on the device if all others were unloaded.
    may_fit_alone: bool,
}

/// The memory that a model needs, and a fresh reading of the memory that is free.
struct Needs {
    wanted: Room,
    least_bytes: u64,
}

/// Why a model cannot begin to load yet.
enum Obstacle {
    /// As many models are in memory as the server allows.
    TooManyModels,
    /// Other models hold memory that is needed on the device with this name.
    CrowdedDevice(String),
    /// Whether the model fits is unknown until other loads have ended.
    UnfinishedLoads,
}

impl Keeper {
    /// Waits until the model may load, and marks it as loading. An earlier attempt may have shown that
    /// `crowded_device` needs a model unloaded, whatever its free memory seems to be.
    pub(super) async fn wait_for_room(
        &self,
        mut crowded_device: Option<String>,
    ) -> Result<Admission, ApiError> {
        let _turn = self.pool.admission.lock().await;
        loop {
            self.check_still_wanted()?;
            let room_changes = self.pool.state.borrow().room_changes;
            // This comes before any unloading, so a damaged or unsupported model displaces no other.
            let needs = self.measure_needs().await?;
            let obstacle = {
                let state = self.pool.state.borrow();
                if state.room_changes != room_changes {
                    continue;
                }
                self.find_obstacle(&state, &needs, crowded_device.take())
            };
            match obstacle {
                Some(obstacle) => self.clear(&obstacle, room_changes).await,
                None => return Ok(self.begin_load(&needs)),
            }
        }
    }

    /// The device on which other models left too little memory, if that is why the model failed to open or fell
    /// back to the CPU. Not every GPU reports its free memory, so opening can be the first sign of that.
    pub(super) fn crowded_device(
        &self,
        admission: &Admission,
        opened: &Result<Model, Error>,
    ) -> Option<String> {
        let state = self.pool.state.borrow();
        let (device, would_fit) = match opened {
            Ok(model) if model.device().name != admission.device => {
                (&admission.device, admission.may_fit_alone)
            }
            Err(Error::Device(weftline::kernels::Error::OutOfMemory(_))) => {
                (&admission.device, admission.may_fit_alone)
            }
            Err(Error::DoesNotFit { device, needed, free, .. }) => {
                (device, *needed <= free.saturating_add(self.bytes_of_others(&state, device)))
            }
            _ => return None,
        };
        (would_fit && self.bytes_of_others(&state, device) > 0).then(|| device.clone())
    }

    /// Gives up the room of an attempt that found its device crowded.
    pub(super) fn return_to_waiting(&self) {
        self.pool.update(|state| {
            state.get_mut(self.id).phase = Phase::Waiting;
            state.room_changes += 1;
        });
    }

    /// Ends a load whose clients have all left, so that no model is unloaded for nobody.
    fn check_still_wanted(&self) -> Result<(), ApiError> {
        self.pool.update(|state| {
            let resident = state.get_mut(self.id);
            if resident.leases > 0 {
                return Ok(());
            }
            resident.retire();
            Err(self.failure_of("every client that asked for it has left"))
        })
    }

    async fn measure_needs(&self) -> Result<Needs, ApiError> {
        let needs = self.with_files(|builder, path| {
            let mut header = builder.inspect(path)?;
            let least_bytes = block_on(header.room(LEAST_CONTEXT))?.needed.total();
            Ok(Needs { wanted: block_on(header.room(WANTED_CONTEXT))?, least_bytes })
        });
        needs.await?.map_err(|error| self.failure(error))
    }

    fn find_obstacle(
        &self,
        state: &State,
        needs: &Needs,
        crowded_device: Option<String>,
    ) -> Option<Obstacle> {
        if let Some(device) = crowded_device
            && self.bytes_of_others(state, &device) > 0
        {
            return Some(Obstacle::CrowdedDevice(device));
        }
        let Room { device, needed, free, .. } = &needs.wanted;
        if let Some(free) = *free
            && self.bytes_of_others(state, &device.name) > 0
            && self.may_fit_alone(state, needs)
        {
            if needed.total() > free {
                return Some(Obstacle::CrowdedDevice(device.name.clone()));
            }
            // The reading of free memory lacks whatever other loads have yet to allocate.
            let loading = state
                .occupants(Some(&device.name))
                .filter(|(_, other)| matches!(other.phase, Phase::Loading));
            let promised_bytes: u64 = loading.map(|(_, other)| other.fixed_bytes).sum();
            if needed.total() > free.saturating_sub(promised_bytes) {
                return Some(Obstacle::UnfinishedLoads);
            }
        }
        (state.occupants(None).count() >= self.pool.limits.max_models).then_some(Obstacle::TooManyModels)
    }

    /// Retires a model that is in the way as soon as there is one to retire. Returns when a load or an unload has
    /// ended since `room_changes` was read, or when no client waits any more.
    async fn clear(&self, obstacle: &Obstacle, room_changes: u64) {
        let is_over = |state: &State| state.room_changes != room_changes || state.get(self.id).leases == 0;
        let victim = |state: &State| match obstacle {
            Obstacle::TooManyModels => state.choose_victim(self.id, None),
            Obstacle::CrowdedDevice(device) => state.choose_victim(self.id, Some(device)),
            Obstacle::UnfinishedLoads => None,
        };
        loop {
            self.pool.wait_until(|state| is_over(state) || victim(state).is_some()).await;
            let has_ended = self.pool.update(|state| {
                if !is_over(state)
                    && let Some(id) = victim(state)
                {
                    state.get_mut(id).retire();
                }
                is_over(state)
            });
            if has_ended {
                return;
            }
        }
    }

    fn begin_load(&self, needs: &Needs) -> Admission {
        let Room { device, needed, .. } = &needs.wanted;
        self.pool.update(|state| {
            let resident = state.get_mut(self.id);
            resident.phase = Phase::Loading;
            resident.device.clone_from(&device.name);
            resident.fixed_bytes = needed.weights + needed.working;
            Admission { device: device.name.clone(), may_fit_alone: self.may_fit_alone(state, needs) }
        })
    }

    fn may_fit_alone(&self, state: &State, needs: &Needs) -> bool {
        let reclaimable_bytes = self.bytes_of_others(state, &needs.wanted.device.name);
        needs.wanted.free.is_none_or(|free| needs.least_bytes <= free.saturating_add(reclaimable_bytes))
    }

    /// The bytes that unloading every other model on `device` would free.
    fn bytes_of_others(&self, state: &State, device: &str) -> u64 {
        let others = state.occupants(Some(device)).filter(|&(id, _)| id != self.id);
        others.map(|(_, other)| other.fixed_bytes).sum()
    }
}
