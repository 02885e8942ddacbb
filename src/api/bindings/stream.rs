//! One `WatchBindings` stream. Each sweep diffs the namespaces that changed against what was sent,
//! a few bindings at a time as the reader asks for more. The snapshots are shared with other
//! streams, so this one keeps only two hashes of each binding.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{CHUNK, message};
use crate::{
    api::{Api, Call, Caller},
    cluster::{Binding, Permission},
    image::Failure,
    inventory::{
        BindingState, Diff, Generation, Inventory, InventoryFilter, KnownDigests, ShortHash,
        Snapshot,
    },
    proto::{self, watch_bindings_response::Event},
    sync::budget::{Exhausted, Reservation},
};

/// A stream diffs a namespace this long after it changes.
const DEBOUNCE: Duration = Duration::from_millis(250);
/// It diffs all of them this often, since a deleted Secret that is read by name announces nothing.
const RESYNC_INTERVAL: Duration = Duration::from_secs(5);
/// These keep a stream over a large cluster to a fraction of a core, and few reads of Secrets.
const DEBOUNCE_PER_BINDING: Duration = Duration::from_micros(50);
const RESYNC_INTERVAL_PER_BINDING: Duration = Duration::from_millis(2);
/// A reader may leave a sweep half done for any time, so its rights are checked again after this.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A stream waits out another's burst, since its reader would only list everything again. It ends
/// after this many waits for memory without catching up, which is a minute.
const MAX_MEMORY_WAITS: u32 = 120;
const MEMORY_WAIT: Duration = Duration::from_millis(500);
const ORDINARY_CHUNK_BYTES: usize = CHUNK * message::ORDINARY_WEIGHT;

/// What the reader was last told of a binding.
#[derive(Clone, Copy, Default)]
struct Told {
    /// Of the parts whose change is worth an event. `None` if the reader does not have it.
    content: Option<ShortHash>,
    /// Kept while the image cannot be read, so that its return is not taken for a new digest.
    digest: Option<ShortHash>,
}

/// One namespace as it was sent, or as far as it has been.
struct Sent {
    snapshot: Arc<Snapshot>,
    /// In the snapshot's order.
    told: Vec<Told>,
    version: Generation,
}

/// A namespace whose diff is being sent.
struct Update {
    namespace: Arc<str>,
    old: Option<Sent>,
    new: Sent,
    diff: Diff,
}

/// A binding as it is now.
struct Current<'a> {
    binding: &'a Binding,
    /// The digest that its reference names.
    named: Option<ShortHash>,
    message: proto::Binding,
}

/// The state of one stream.
pub struct Watcher {
    api: Arc<Api>,
    inventory: Arc<Inventory>,
    caller: Caller,
    namespace: String,
    filter: InventoryFilter,
    changes: [watch::Receiver<()>; 2],
    visible: Vec<Arc<str>>,
    checked_at: Option<Instant>,
    is_synced: bool,
    /// When to diff every namespace, changed or not.
    resync_at: Instant,
    /// The namespaces left in this sweep.
    left: VecDeque<Arc<str>>,
    /// This sweep has passed over a namespace that there was no memory for.
    is_behind: bool,
    /// Since the last sweep that passed over none.
    memory_waits: u32,
    /// How many bindings this sweep has compared.
    compared: u32,
    update: Option<Update>,
    sent: BTreeMap<Arc<str>, Sent>,
    /// How many `Told` there are, in `sent` and `update` together.
    told_count: usize,
    digests: KnownDigests,
    events: VecDeque<proto::WatchBindingsResponse>,
    /// What the events of the next few bindings are expected to take.
    chunk_bytes: usize,
    memory: Reservation,
}

impl Watcher {
    pub fn new(
        api: Arc<Api>,
        call: &Call,
        namespace: String,
        filter: InventoryFilter,
    ) -> Result<Self, Failure> {
        let inventory = api.workloads()?.inventory.clone();
        Ok(Self {
            changes: inventory.changes(),
            memory: call.memory.account(),
            api,
            inventory,
            caller: call.caller.clone(),
            namespace,
            filter,
            visible: Vec::new(),
            checked_at: None,
            is_synced: false,
            resync_at: Instant::now(),
            left: VecDeque::new(),
            is_behind: false,
            memory_waits: 0,
            compared: 0,
            update: None,
            sent: BTreeMap::new(),
            told_count: 0,
            digests: KnownDigests::default(),
            events: VecDeque::new(),
            chunk_bytes: ORDINARY_CHUNK_BYTES,
        })
    }

    pub async fn next(
        mut self: Box<Self>,
    ) -> Result<(proto::WatchBindingsResponse, Box<Self>), Failure> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok((event, self));
            }
            if let Some(update) = self.update.take() {
                self.hold(self.chunk_bytes).await?;
                if self.checked_at.is_none_or(|time| time.elapsed() > RECHECK_INTERVAL) {
                    self.check().await?;
                }
                // In a task, or a reader that stalled meanwhile would keep its turn at the inventory.
                let advanced = tokio::spawn(async move {
                    self.advance(update).await;
                    self
                });
                self = AbortOnDropHandle::new(advanced).await.map_err(|_| Failure::stopping())?;
                let queued = self.events.iter().filter_map(|event| event.binding.as_ref());
                self.hold(queued.map(message::weight).sum()).await?;
            } else if let Some(namespace) = self.left.pop_front() {
                self.update = self.begin_update(namespace).ok();
                self.is_behind |= self.update.is_none();
            } else if std::mem::take(&mut self.is_behind) {
                self.wait_for_memory().await?;
                self.begin_sweep().await?;
            } else if self.checked_at.is_some() && !self.is_synced {
                self.is_synced = true;
                self.events.push_back(event(Event::Synced, None));
            } else {
                self.memory_waits = 0;
                self.wait_for_change().await;
                self.begin_sweep().await?;
            }
        }
    }

    async fn wait_for_memory(&mut self) -> Result<(), Exhausted> {
        if self.memory_waits == MAX_MEMORY_WAITS {
            return Err(Exhausted);
        }
        self.memory_waits += 1;
        sleep(MEMORY_WAIT).await;
        Ok(())
    }

    /// Once it is in step, a stream waits out an outage of the API server.
    async fn check(&mut self) -> Result<(), Failure> {
        self.visible = loop {
            let permission = Permission::WATCH_BINDINGS;
            match Box::pin(self.api.visible(&self.caller, permission, &self.namespace)).await {
                Err(failure) if self.is_synced && failure.reason.is_transient() => {
                    sleep(RECHECK_INTERVAL).await;
                }
                result => break result?,
            }
        };
        self.checked_at = Some(Instant::now());
        Ok(())
    }

    async fn wait_for_change(&mut self) {
        self.digests.commit();
        if self.is_synced {
            let [workloads, jobs] = self.changes.each_mut().map(|one| Box::pin(one.changed()));
            _ = timeout_at(self.resync_at, futures::future::select(workloads, jobs)).await;
            sleep(DEBOUNCE.max(DEBOUNCE_PER_BINDING * std::mem::take(&mut self.compared))).await;
        }
    }

    /// Lists the namespaces to diff.
    async fn begin_sweep(&mut self) -> Result<(), Failure> {
        self.changes.iter_mut().for_each(watch::Receiver::mark_unchanged);
        self.check().await?;
        let is_resync = self.resync_at <= Instant::now();
        if is_resync {
            let interval = RESYNC_INTERVAL + RESYNC_INTERVAL_PER_BINDING * self.told_count as u32;
            self.resync_at = Instant::now() + interval;
        }
        let needs_diff = |namespace: &&Arc<str>| {
            let sent = self.sent.get(*namespace);
            is_resync || sent.is_none_or(|sent| sent.version != self.inventory.version(namespace))
        };
        let hidden = self.sent.keys().filter(|namespace| !self.sees(namespace));
        self.left = self.visible.iter().filter(needs_diff).chain(hidden).cloned().collect();
        Ok(())
    }

    fn begin_update(&mut self, namespace: Arc<str>) -> Result<Update, Exhausted> {
        let version = self.inventory.version(&namespace);
        let snapshot = self.inventory.snapshot(&namespace, version, self.memory.tenant())?;
        let old = self.sent.remove(&namespace);
        let diff = Diff::new(old.as_ref().map(|old| old.snapshot.clone()), snapshot.clone());
        Ok(Update { namespace, old, new: Sent { snapshot, told: Vec::new(), version }, diff })
    }

    /// Queues the events for the next few bindings of a diff. If they take more memory than there
    /// is, it leaves the diff where it was.
    async fn advance(&mut self, mut update: Update) {
        let mut diff = update.diff.clone();
        let pairs: Vec<_> = diff.by_ref().take(CHUNK).collect();
        if pairs.is_empty() {
            return self.finish(update);
        }
        let bindings = &update.new.snapshot.bindings;
        let is_visible = self.sees(&update.namespace);
        let wanted = pairs
            .iter()
            .filter_map(|pair| bindings.get(pair.new?))
            .filter(|binding| is_visible && self.filter.may_match(binding))
            .collect();
        let entries = self.inventory.entries(wanted).await;
        let entries = entries.into_iter().filter(|entry| self.filter.matches(entry));
        let entries = Vec::from_iter(entries.map(|entry| self.current(entry)));
        let bytes: usize = entries.iter().map(|entry| message::weight(&entry.message)).sum();
        self.chunk_bytes = bytes.max(ORDINARY_CHUNK_BYTES);
        if self.try_hold(bytes).is_err() {
            self.update = Some(update);
            return;
        }

        update.diff = diff;
        let mut entries = entries.into_iter().peekable();
        for pair in pairs {
            let old = update.old.as_ref().zip(pair.old);
            let old = old.map(|(sent, index)| (&sent.snapshot.bindings[index], sent.told[index]));
            let new = pair.new.map(|index| &bindings[index]);
            let entry =
                entries.next_if(|entry| new.is_some_and(|new| std::ptr::eq(entry.binding, new)));
            let told = self.compare(old.filter(|(_, told)| told.content.is_some()), entry);
            self.compared += 1;
            if new.is_some() {
                update.new.told.push(told);
                self.told_count += 1;
            }
        }
        drop(entries);
        self.update = Some(update);
    }

    fn finish(&mut self, update: Update) {
        let Update { namespace, old, mut new, .. } = update;
        self.events.shrink_to_fit();
        self.told_count -= old.map_or(0, |old| old.told.len());
        // A namespace that was hidden halfway still has removals to come.
        if self.sees(&namespace) || new.told.iter().any(|told| told.content.is_some()) {
            new.told.shrink_to_fit();
            self.sent.insert(namespace, new);
        } else {
            self.told_count -= new.told.len();
        }
    }

    fn current<'a>(&self, entry: BindingState<'a>) -> Current<'a> {
        let named = entry.digest().map(|digest| self.digests.hash(digest));
        Current { binding: entry.binding, named, message: message::whole(entry) }
    }

    /// Queues the difference between what the reader has of one binding and what it should.
    fn compare(&mut self, old: Option<(&Binding, Told)>, entry: Option<Current>) -> Told {
        let Some(Current { binding, named, message }) = entry else {
            if let Some((binding, told)) = old {
                self.release(binding, told);
                self.events.push_back(event(Event::Removed, Some(message::bare(binding))));
            }
            return Told::default();
        };
        let told = Told {
            content: Some(self.digests.hash(content_of(&message))),
            digest: named.or(old.and_then(|(_, old)| old.digest)),
        };
        if old.is_some_and(|(_, old)| old.content == told.content) {
            return told;
        }
        let mut set = event(Event::Set, Some(message));
        if let Some(digest) = told.digest {
            let is_first = self.digests.add_named(digest);
            set.new_digest = is_first && named.is_some();
        }
        for (digest, _) in &binding.running {
            if self.digests.add_running(self.digests.hash(digest)) {
                set.new_running_digests.push(digest.to_string());
            }
        }
        if let Some((binding, told)) = old {
            self.release(binding, told);
        }
        self.events.push_back(set);
        told
    }

    fn release(&mut self, binding: &Binding, told: Told) {
        if let Some(digest) = told.digest {
            self.digests.release_named(digest);
        }
        for (digest, _) in &binding.running {
            self.digests.release_running(self.digests.hash(digest));
        }
    }

    /// Brings the reservation in line with what this stream holds by itself, with so many bytes of events.
    fn try_hold(&mut self, event_bytes: usize) -> Result<(), Exhausted> {
        let bytes = self.digests.weight() + self.told_count * size_of::<Told>() + event_bytes;
        self.memory.shrink_to(bytes);
        self.memory.try_grow(bytes - self.memory.bytes())
    }

    async fn hold(&mut self, event_bytes: usize) -> Result<(), Exhausted> {
        while self.try_hold(event_bytes).is_err() {
            self.wait_for_memory().await?;
        }
        Ok(())
    }

    fn sees(&self, namespace: &Arc<str>) -> bool {
        self.visible.binary_search(namespace).is_ok()
    }
}

/// Leaves out what changes with each renewal or retry.
fn content_of(binding: &proto::Binding) -> impl Hash {
    let provenance = binding.provenance.as_ref();
    let reasons = [&binding.failure, &binding.policy_failure]
        .map(|failure| failure.as_ref().map(|failure| &failure.reason));
    let credential = provenance.and_then(|provenance| provenance.credential.as_ref());
    let inventory =
        (binding.status, &binding.running, binding.drifted, &binding.newer, &binding.user);
    let verification = binding.verification.as_ref().map(|it| it.status);
    (verification, &binding.image, &binding.digest, credential, reasons, inventory)
}

fn event(event: Event, binding: Option<proto::Binding>) -> proto::WatchBindingsResponse {
    proto::WatchBindingsResponse { event: event.into(), binding, ..Default::default() }
}
