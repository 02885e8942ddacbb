//! One `WatchBindings` stream. It goes through the bindings a few at a time as its reader asks for
//! more, shares their list with other streams, and keeps two hashes of each that it has sent.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroU64,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::{CHUNK, message};
use crate::{
    api::{Api, Caller, Workloads},
    cluster::{Binding, Permission},
    image::Failure,
    proto::{self, watch_bindings_response::Event},
    sync::budget::{Reservation, Tenant},
    workloads::{Entry, Filter, SharedList},
};

/// A stream looks at a namespace this long after it changes.
const SETTLE: Duration = Duration::from_millis(250);
/// It looks at all of them this often, since a deleted Secret that is read by name announces nothing.
const LOOK_ANYWAY: Duration = Duration::from_secs(5);
/// These keep a stream over a large cluster to a fraction of a core, and few reads of Secrets.
const SETTLE_PER_BINDING: Duration = Duration::from_micros(50);
const LOOK_ANYWAY_PER_BINDING: Duration = Duration::from_millis(2);
/// A reader may leave a look half done for any time, so its rights are checked again after this.
const RECHECK: Duration = Duration::from_secs(1);

/// Keyed for each stream, so that nobody can choose a collision.
type Print = NonZeroU64;

/// What the reader was last told of a binding.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// Of the parts whose change is news. `None` if the reader does not have it.
    news: Option<Print>,
    /// Kept while the image cannot be read, so that its return is not taken for a new digest.
    digest: Option<Print>,
}

/// One namespace as it was sent, or as far as it has been.
struct Sent {
    list: Arc<SharedList>,
    marks: Vec<Mark>,
    /// The index's revision and the warmer's count of news.
    version: (u64, u64),
}

/// A look at one namespace: a merge of what was sent with what there is, which are in one order.
struct Pass {
    namespace: Arc<str>,
    old: Option<Sent>,
    /// How many of `old` have been dealt with.
    passed: usize,
    new: Sent,
}

#[derive(Clone, Copy)]
enum Hold {
    Named,
    Running,
}

pub struct Watcher {
    api: Arc<Api>,
    workloads: Workloads,
    caller: Caller,
    namespace: String,
    filter: Filter,
    changes: [watch::Receiver<()>; 2],
    visible: Vec<Arc<str>>,
    checked_at: Option<Instant>,
    is_synced: bool,
    /// When to look at every namespace, changed or not.
    look_anyway_at: Instant,
    /// The namespaces left in this look, and how many bindings it has met.
    left: VecDeque<Arc<str>>,
    met: u32,
    pass: Option<Pass>,
    sent: BTreeMap<Arc<str>, Sent>,
    /// In `sent` and `pass` together.
    marks: usize,
    digests: Digests,
    queue: VecDeque<proto::WatchBindingsResponse>,
    memory: Reservation,
}

#[derive(Default)]
struct Digests {
    key: RandomState,
    /// How many bindings that the reader has hold each, by `Hold`.
    holders: HashMap<Print, [u32; 2]>,
    /// Let go when a look ends, so that a digest which only moves between workloads is not new.
    released: Vec<(Print, Hold)>,
}

impl Watcher {
    pub fn new(
        api: Arc<Api>,
        caller: Caller,
        namespace: String,
        filter: Filter,
    ) -> Result<Self, Failure> {
        let workloads = api.workloads()?.clone();
        Ok(Self {
            changes: [workloads.cluster.changes(), workloads.warmer.news()],
            memory: api.budget.account(Tenant::of(("WatchBindings", &namespace))),
            api,
            workloads,
            caller,
            namespace,
            filter,
            visible: Vec::new(),
            checked_at: None,
            is_synced: false,
            look_anyway_at: Instant::now(),
            left: VecDeque::new(),
            met: 0,
            pass: None,
            sent: BTreeMap::new(),
            marks: 0,
            digests: Digests::default(),
            queue: VecDeque::new(),
        })
    }

    pub async fn next(
        mut self: Box<Self>,
    ) -> Result<(proto::WatchBindingsResponse, Box<Self>), Failure> {
        loop {
            if let Some(event) = self.queue.pop_front() {
                return Ok((event, self));
            }
            if let Some(pass) = self.pass.take() {
                if self.checked_at.is_none_or(|checked_at| checked_at.elapsed() > RECHECK) {
                    self.check().await?;
                }
                Box::pin(self.advance(pass)).await;
                self.account()?;
            } else if let Some(namespace) = self.left.pop_front() {
                self.pass = Some(self.begin_pass(namespace)?);
            } else if self.checked_at.is_some() && !self.is_synced {
                self.is_synced = true;
                self.queue.push_back(event(Event::Synced, None));
            } else {
                self.begin_look().await?;
            }
        }
    }

    /// Once it is in step, a stream waits out an outage of the API server.
    async fn check(&mut self) -> Result<(), Failure> {
        self.visible = loop {
            let permission = Permission::WATCH_BINDINGS;
            match Box::pin(self.api.visible(&self.caller, permission, &self.namespace)).await {
                Err(failure) if self.is_synced && failure.reason.is_transient() => {
                    sleep(RECHECK).await;
                }
                result => break result?,
            }
        };
        self.checked_at = Some(Instant::now());
        Ok(())
    }

    async fn begin_look(&mut self) -> Result<(), Failure> {
        self.digests.let_go();
        if self.is_synced {
            let [workloads, warming] = self.changes.each_mut().map(|one| Box::pin(one.changed()));
            _ = timeout_at(self.look_anyway_at, futures::future::select(workloads, warming)).await;
            sleep(SETTLE.max(SETTLE_PER_BINDING * std::mem::take(&mut self.met))).await;
        }
        self.changes.iter_mut().for_each(watch::Receiver::mark_unchanged);
        self.check().await?;
        let is_whole = self.look_anyway_at <= Instant::now();
        if is_whole {
            let interval = LOOK_ANYWAY + LOOK_ANYWAY_PER_BINDING * self.marks as u32;
            self.look_anyway_at = Instant::now() + interval;
        }
        let has_changed = |namespace: &&Arc<str>| {
            let sent = self.sent.get(*namespace).filter(|_| !is_whole);
            sent.is_none_or(|sent| sent.version != self.version(namespace))
        };
        let hidden = self.sent.keys().filter(|namespace| !self.sees(namespace));
        self.left = self.visible.iter().filter(has_changed).chain(hidden).cloned().collect();
        Ok(())
    }

    fn begin_pass(&mut self, namespace: Arc<str>) -> Result<Pass, Failure> {
        let version = self.version(&namespace);
        let list = self.workloads.warmer.shared_list(&namespace, version.0, self.memory.tenant());
        let new = Sent { list: list?, marks: Vec::new(), version };
        Ok(Pass { old: self.sent.remove(&namespace), namespace, passed: 0, new })
    }

    /// Queues the news of a few bindings.
    async fn advance(&mut self, mut pass: Pass) {
        let (list, is_visible) = (pass.new.list.clone(), self.sees(&pass.namespace));
        let rest = &list.bindings[pass.new.marks.len()..];
        let chunk = &rest[..rest.len().min(CHUNK)];
        let wanted = chunk.iter().filter(|one| is_visible && self.filter.may_match(one)).collect();
        let mut entries = self.workloads.warmer.entries(wanted).await;
        entries.retain(|entry| self.filter.matches(entry));
        let (mut entries, mut next) = (entries.into_iter().peekable(), chunk.iter().peekable());
        tokio::task::consume_budget().await;
        for _ in 0..CHUNK {
            let old = pass.old.as_ref().and_then(|old| {
                Some((old.list.bindings.get(pass.passed)?, *old.marks.get(pass.passed)?))
            });
            let old = old
                .filter(|(old, _)| next.peek().is_none_or(|new| old.position() <= new.position()));
            let new =
                next.next_if(|new| old.is_none_or(|(old, _)| old.position() == new.position()));
            if old.is_none() && new.is_none() {
                break;
            }
            pass.passed += usize::from(old.is_some());
            let entry =
                entries.next_if(|entry| new.is_some_and(|new| std::ptr::eq(entry.binding, new)));
            let mark = self.compare(old.filter(|(_, mark)| mark.news.is_some()), entry);
            pass.new.marks.extend(new.map(|_| mark));
            (self.met, self.marks) = (self.met + 1, self.marks + usize::from(new.is_some()));
        }
        let is_done = pass.new.marks.len() == list.bindings.len()
            && pass.old.as_ref().is_none_or(|old| pass.passed == old.marks.len());
        if !is_done {
            self.pass = Some(pass);
            return;
        }
        self.marks -= pass.passed;
        // A namespace that was hidden halfway still has removals to come.
        if is_visible || pass.new.marks.iter().any(|mark| mark.news.is_some()) {
            pass.new.marks.shrink_to_fit();
            self.sent.insert(pass.namespace, pass.new);
        } else {
            self.marks -= pass.new.marks.len();
        }
    }

    /// Queues the difference between what the reader has of one binding and what it should.
    fn compare(&mut self, old: Option<(&Binding, Mark)>, entry: Option<Entry>) -> Mark {
        let Some(entry) = entry else {
            if let Some((binding, mark)) = old {
                self.digests.release(binding, mark);
                self.queue.push_back(event(Event::Removed, Some(message::bare(binding))));
            }
            return Mark::default();
        };
        let (binding, named) = (entry.binding, entry.digest().map(|one| self.digests.print(one)));
        let message = message::whole(entry);
        let mark = Mark {
            news: Some(self.digests.print(news_in(&message))),
            digest: named.or(old.and_then(|(_, old)| old.digest)),
        };
        if old.is_some_and(|(_, old)| old.news == mark.news) {
            return mark;
        }
        let mut set = event(Event::Set, Some(message));
        set.new_digest = mark.digest.is_some_and(|digest| {
            self.digests.hold(digest, Hold::Named)[Hold::Named as usize] == 0 && named.is_some()
        });
        for (digest, _) in &binding.running {
            if self.digests.hold(self.digests.print(digest), Hold::Running) == [0, 0] {
                set.new_running_digests.push(digest.to_string());
            }
        }
        if let Some((binding, mark)) = old {
            self.digests.release(binding, mark);
        }
        self.queue.push_back(set);
        mark
    }

    /// Brings the reservation in line with what this stream holds by itself.
    fn account(&mut self) -> Result<(), Failure> {
        let Digests { holders, released, .. } = &self.digests;
        let bytes = holders.capacity() * (size_of::<(Print, [u32; 2])>() + 1)
            + released.capacity() * size_of::<(Print, Hold)>()
            + self.marks * size_of::<Mark>();
        self.memory.shrink_to(bytes);
        Ok(self.memory.try_grow(bytes - self.memory.bytes())?)
    }

    fn sees(&self, namespace: &Arc<str>) -> bool {
        self.visible.binary_search(namespace).is_ok()
    }

    fn version(&self, namespace: &str) -> (u64, u64) {
        let Workloads { cluster, warmer } = &self.workloads;
        (cluster.revision(namespace).workloads, warmer.news_of(namespace))
    }
}

impl Digests {
    fn print(&self, value: impl Hash) -> Print {
        Print::new(self.key.hash_one(value)).unwrap_or(Print::MIN)
    }

    /// Gives the counts from before.
    fn hold(&mut self, digest: Print, hold: Hold) -> [u32; 2] {
        let holders = self.holders.entry(digest).or_default();
        let before = *holders;
        holders[hold as usize] += 1;
        before
    }

    fn release(&mut self, binding: &Binding, mark: Mark) {
        self.released.extend(mark.digest.map(|digest| (digest, Hold::Named)));
        for (digest, _) in &binding.running {
            self.released.push((self.print(digest), Hold::Running));
        }
    }

    fn let_go(&mut self) {
        for (digest, hold) in std::mem::take(&mut self.released) {
            let Some(holders) = self.holders.get_mut(&digest) else { continue };
            holders[hold as usize] -= 1;
            if *holders == [0, 0] {
                self.holders.remove(&digest);
            }
        }
    }
}

/// Leaves out what changes with each renewal or retry.
fn news_in(binding: &proto::Binding) -> impl Hash {
    let provenance = binding.provenance.as_ref();
    let reasons = [&binding.failure, &binding.policy_failure]
        .map(|failure| failure.as_ref().map(|failure| &failure.reason));
    let credential = provenance.and_then(|provenance| provenance.credential.as_ref());
    let inventory =
        (binding.status, &binding.running, binding.drifted, &binding.newer, &binding.user);
    (&binding.image, &binding.digest, credential, reasons, inventory)
}

fn event(event: Event, binding: Option<proto::Binding>) -> proto::WatchBindingsResponse {
    proto::WatchBindingsResponse { event: event.into(), binding, ..Default::default() }
}
