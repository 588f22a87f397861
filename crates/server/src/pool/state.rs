//! The record of which models are in memory and in use, and the choice of the next one to unload.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline::Stats;
use weftline::protocol::{ApiError, ServedModel};

use super::ModelReport;
use crate::catalog::Entry;

/// How many later requests may overtake a model that waits for room. After that a busy model is retired for it,
/// since a model under steady load would never become idle.
const MAX_OVERTAKES: u64 = 16;

/// Ids grow in the order in which the residents were asked for.
pub(super) type ResidentId = u64;

#[derive(Default)]
pub(super) struct State {
    residents: BTreeMap<ResidentId, Resident>,
    histories: BTreeMap<String, History>,
    last_id: ResidentId,
    /// How many requests have found their model loaded.
    immediate_leases: u64,
    /// Counts the ends of loads and of unloads, after which a waiting model should look for room again.
    pub room_changes: u64,
}

/// One stay of a model in memory.
pub(super) struct Resident {
    name: String,
    pub phase: Phase,
    pub leases: usize,
    /// When a lease last began or ended.
    pub last_used: Instant,
    pub idle_timeout: Option<Duration>,
    pub is_retired: bool,
    /// Whether the model has files to be loaded from. A model with none stays until the server stops.
    can_reload: bool,
    /// The name of the model's device, from when its load begins.
    pub device: String,
    /// The bytes of the weights and the working memory. The KV cache is left out, since it gives way by itself.
    pub fixed_bytes: u64,
    /// [`State::immediate_leases`] when this resident was asked for.
    earlier_immediate_leases: u64,
}

pub(super) enum Phase {
    /// The model waits for room.
    Waiting,
    Loading,
    Loaded(Box<ServedModel>),
    Unloading,
    /// The load failed. The resident stays until each waiting request has read the error.
    Failed(ApiError),
}

/// What is remembered of a model from one stay in memory to the next.
#[derive(Default)]
struct History {
    loads: u64,
    /// The counters of the stays that have ended.
    counters: Stats,
    /// The error with which the model lost its device, until it has been loaded again.
    loss: Option<ApiError>,
}

impl Resident {
    pub fn served(&self) -> Option<&ServedModel> {
        if let Phase::Loaded(served) = &self.phase { Some(served) } else { None }
    }

    pub fn retire(&mut self) {
        self.is_retired |= self.can_reload;
    }

    /// Whether the resident is retired and its last lease has ended.
    pub fn is_unneeded(&self) -> bool {
        self.is_retired && self.leases == 0
    }

    /// How much longer the model may be idle before it is retired, if there is a limit.
    pub fn idle_time_left(&self) -> Option<Duration> {
        let timeout = self.idle_timeout.filter(|_| self.can_reload)?;
        let idle_time = if self.leases == 0 { self.last_used.elapsed() } else { Duration::ZERO };
        Some(timeout.saturating_sub(idle_time))
    }

    pub fn retire_if_idle_too_long(&mut self) {
        if self.leases == 0 && self.idle_time_left() == Some(Duration::ZERO) {
            self.retire();
        }
    }
}

impl State {
    pub fn new(entries: &[Arc<Entry>]) -> Self {
        let histories = entries.iter().map(|entry| (entry.name().to_owned(), History::default()));
        Self { histories: histories.collect(), ..Self::default() }
    }

    pub fn get(&self, id: ResidentId) -> &Resident {
        &self.residents[&id]
    }

    pub fn get_mut(&mut self, id: ResidentId) -> &mut Resident {
        self.residents.get_mut(&id).expect("a resident outlives its task and its leases")
    }

    fn history(&mut self, id: ResidentId) -> &mut History {
        self.histories.entry(self.residents[&id].name.clone()).or_default()
    }

    /// Adds a resident that waits for room.
    pub fn add(&mut self, entry: &Entry, idle_timeout: Option<Duration>) -> ResidentId {
        self.last_id += 1;
        let resident = Resident {
            name: entry.name().to_owned(),
            phase: Phase::Waiting,
            leases: 0,
            last_used: Instant::now(),
            idle_timeout,
            is_retired: false,
            can_reload: entry.stored.path.is_some(),
            device: String::new(),
            fixed_bytes: 0,
            earlier_immediate_leases: self.immediate_leases,
        };
        self.histories.entry(entry.name().to_owned()).or_default();
        self.residents.insert(self.last_id, resident);
        self.last_id
    }

    /// The resident that takes new requests for the model `name`.
    pub fn current(&mut self, name: &str) -> Option<ResidentId> {
        let (&id, _) = self.residents.iter().find(|(_, other)| other.name == name && !other.is_retired)?;
        self.retire_if_lost(id);
        if self.get(id).is_retired { None } else { Some(id) }
    }

    /// The resident in which the model `name` is loaded, whether or not it is retired.
    pub fn loaded(&self, name: &str) -> Option<(&Resident, &ServedModel)> {
        let mut stays = self.residents.values().filter(|resident| resident.name == name);
        stays.find_map(|resident| Some((resident, resident.served()?)))
    }

    /// Whether an earlier stay of the same model has yet to end.
    pub fn has_predecessor(&self, id: ResidentId) -> bool {
        self.residents.range(..id).any(|(_, earlier)| earlier.name == self.get(id).name)
    }

    pub fn begin_lease(&mut self, id: ResidentId) {
        let resident = self.get_mut(id);
        resident.leases += 1;
        resident.last_used = Instant::now();
        if resident.served().is_some() {
            self.immediate_leases += 1;
        }
    }

    pub fn finish_load(&mut self, id: ResidentId, outcome: Result<ServedModel, ApiError>) {
        self.room_changes += 1;
        let resident = self.get_mut(id);
        resident.last_used = Instant::now();
        match outcome {
            Ok(served) => {
                resident.device.clone_from(&served.model().device().name);
                resident.phase = Phase::Loaded(Box::new(served));
                let history = self.history(id);
                history.loads += 1;
                history.loss = None;
            }
            Err(error) => {
                resident.phase = Phase::Failed(error);
                resident.is_retired = true;
            }
        }
    }

    /// Takes the model out of a resident, unless its load failed.
    pub fn begin_unload(&mut self, id: ResidentId) -> Option<ServedModel> {
        let served = self.get(id).served()?.clone();
        self.get_mut(id).phase = Phase::Unloading;
        add_counters(&mut self.history(id).counters, &served.model().stats());
        Some(served)
    }

    pub fn remove(&mut self, id: ResidentId) {
        self.room_changes += 1;
        self.residents.remove(&id);
    }

    pub fn retire_if_lost(&mut self, id: ResidentId) {
        if let Some(served) = self.get(id).served()
            && let Err(error) = served.model().health()
        {
            self.history(id).loss = Some(error.into());
            self.get_mut(id).retire();
        }
    }

    pub fn retire_all(&mut self) {
        for resident in self.residents.values_mut() {
            resident.is_retired = true;
        }
    }

    /// The residents that hold memory on `device`, or on any device.
    pub fn occupants(&self, device: Option<&str>) -> impl Iterator<Item = (ResidentId, &Resident)> {
        self.residents.iter().map(|(&id, resident)| (id, resident)).filter(move |(_, resident)| {
            let holds_memory = matches!(resident.phase, Phase::Loading | Phase::Loaded(_) | Phase::Unloading);
            holds_memory && device.is_none_or(|device| resident.device == device)
        })
    }

    /// The resident to retire so that `waiting` gets room on `device`, or on any device. That is the least recently
    /// used of the idle ones. There is none while room is about to be freed anyway.
    pub fn choose_victim(&self, waiting: ResidentId, device: Option<&str>) -> Option<ResidentId> {
        let retired = || self.occupants(device).filter(|(_, resident)| resident.is_retired);
        if retired().any(|(_, resident)| resident.is_unneeded()) {
            return None;
        }
        let overtakes = self.immediate_leases - self.get(waiting).earlier_immediate_leases;
        let may_be_busy = overtakes >= MAX_OVERTAKES && retired().next().is_none();
        let candidates = self.occupants(device).filter(|(_, resident)| {
            let can_retire = resident.served().is_some() && resident.can_reload && !resident.is_retired;
            can_retire && (resident.leases == 0 || may_be_busy)
        });
        let victim = candidates.min_by_key(|(_, resident)| (resident.leases > 0, resident.last_used));
        victim.map(|(id, _)| id)
    }

    pub fn health(&self, name: &str) -> Result<(), ApiError> {
        if let Some((_, served)) = self.loaded(name) {
            return Ok(served.model().health()?);
        }
        match self.histories.get(name).and_then(|history| history.loss.clone()) {
            Some(loss) => Err(loss),
            None => Ok(()),
        }
    }

    pub fn reports(&self) -> Vec<ModelReport> {
        let mut reports = Vec::new();
        for (name, history) in &self.histories {
            let model = self.loaded(name).map(|(_, served)| served.model());
            let mut stats = model.map(|model| model.stats()).unwrap_or_default();
            add_counters(&mut stats, &history.counters);
            let unloaded =
                self.residents.values().filter(|stay| stay.name == *name && stay.served().is_none());
            reports.push(ModelReport {
                name: name.clone(),
                is_loaded: model.is_some(),
                loads: history.loads,
                waiting_for_load: unloaded.map(|stay| stay.leases).sum(),
                stats,
            });
        }
        reports
    }
}

/// Adds the counters that the metrics report, and leaves the gauges alone.
fn add_counters(total: &mut Stats, more: &Stats) {
    total.prompt_tokens += more.prompt_tokens;
    total.cached_tokens += more.cached_tokens;
    total.generated_tokens += more.generated_tokens;
    total.preemptions += more.preemptions;
    total.speculation.rounds += more.speculation.rounds;
    total.speculation.drafted += more.speculation.drafted;
    total.speculation.accepted += more.speculation.accepted;
    total.speculation.fallbacks += more.speculation.fallbacks;
}
