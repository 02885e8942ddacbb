//! A folder as a tier. One task writes, many changes to a commit.
//!
//! A write that is lost may have been a revocation. So after any loss the file is begun anew,
//! which needs no free space.

mod database;
mod key;
mod readers;

use std::{
    fs, io, mem,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub use database::Bounds;
use database::{Database, FILE_NAME, Write};
use futures::{FutureExt, future::ready};
pub use key::key_in;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::{JoinSet, spawn_blocking},
    time::{Instant, sleep, timeout},
};

use super::{Tier, TierFuture, Unavailable, ValueMemory};
use crate::{metrics, sync::budget::Budget};

/// The longest that a look-up waits for the disk. After one such wait, none does until it answers.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Opening checks the whole file. Past this the daemon starts without it.
const OPENING_TIMEOUT: Duration = Duration::from_secs(20);
const REOPEN_INTERVAL: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// What may wait to be written in each class of size, so that large values crowd out no small one.
const QUEUE_BYTES: usize = 4 << 20;
/// The bounds between classes: grants and refusals, ordinary content, and the rest.
const SIZE_CLASSES: [usize; 2] = [2 << 10, 64 << 10];
/// The value, redb's page for it, and the page of the value that it replaces.
const WRITTEN_COPIES: usize = 3;

/// The tier on local disk, which outlasts a restart. One writer commits its changes in batches.
pub struct Disk {
    path: PathBuf,
    bounds: Bounds,
    budget: Arc<Budget>,
    state: Mutex<State>,
    wake: Notify,
    /// How many batches the writer has finished with, or attempts to open.
    commits: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    database: Option<Arc<Database>>,
    queue: Vec<(String, Write)>,
    queued_bytes: [usize; SIZE_CLASSES.len() + 1],
    /// For the large values in the queue, until they have been written.
    queued_memory: Vec<ValueMemory>,
    /// The commit in which the queue will be written.
    next_commit: u64,
    /// The commit that has the latest change.
    last_needed_commit: u64,
    are_reads_stalled: bool,
    are_writes_stalled: bool,
    /// Why the file can no longer be relied on.
    fault: Option<String>,
}

impl Disk {
    /// Returns once the file is open, or has failed to open. Failing is no error.
    pub async fn start(
        folder: &Path,
        bounds: Bounds,
        budget: Arc<Budget>,
        background: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let disk = Arc::new(Self {
            path: folder.join(FILE_NAME),
            bounds,
            budget,
            state: Mutex::new(State { next_commit: 1, ..State::default() }),
            wake: Notify::new(),
            commits: watch::Sender::new(0),
        });
        let mut commits = disk.commits.subscribe();
        background.spawn(disk.clone().run());
        _ = timeout(OPENING_TIMEOUT, commits.changed()).await;
        disk
    }

    async fn run(self: Arc<Self>) {
        let mut last_warning = String::new();
        loop {
            let fault = match self.open().await {
                Ok((database, used)) => {
                    tracing::info!(path = %self.path.display(), "the disk cache is open");
                    let fault = self.write(database, used).await;
                    self.state.lock().database = None;
                    self.discard().await;
                    format!("{fault}; it starts again empty")
                }
                Err(fault) => fault,
            };
            metrics::disk_operation("error");
            if fault != last_warning {
                tracing::warn!(path = %self.path.display(), cause = fault, "going on without the disk cache (--cache-dir)");
                last_warning = fault;
            }
            self.commits.send_modify(|_| {});
            sleep(REOPEN_INTERVAL).await;
        }
    }

    async fn open(&self) -> Result<(Arc<Database>, u64), String> {
        let (path, bounds) = (self.path.clone(), self.bounds);
        let opened = spawn_blocking(move || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let database = Database::open(&path, bounds)?;
            database.sweep().map(|used| (Arc::new(database), used))
        });
        let damage = match opened.await {
            Ok(Ok(opened)) => return Ok(opened),
            Ok(Err(redb::Error::DatabaseAlreadyOpen | redb::Error::LockProtocolMismatch)) => {
                return Err("another daemon has it open".to_owned());
            }
            Ok(Err(redb::Error::Io(error))) if !is_damage(&error) => return Err(error.to_string()),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it cannot be read".to_owned(),
        };
        self.discard().await;
        Err(format!("the file is damaged, and starts again empty: {damage}"))
    }

    /// Writes until something goes wrong, and returns what did.
    async fn write(&self, database: Arc<Database>, mut used: u64) -> String {
        let mut swept = Instant::now();
        loop {
            let (changes, memory, commit) = {
                let mut state = self.state.lock();
                if let Some(fault) = state.fault.take() {
                    return fault;
                }
                (state.queued_bytes, state.next_commit) =
                    (Default::default(), state.next_commit + 1);
                let memory = mem::take(&mut state.queued_memory);
                (mem::take(&mut state.queue), memory, state.next_commit - 1)
            };
            let is_sweep_due = swept.elapsed() >= SWEEP_INTERVAL;
            let writer = database.clone();
            let writing = spawn_blocking(move || {
                let used = if changes.is_empty() { used } else { writer.apply(changes, used)? };
                drop(memory);
                if is_sweep_due { writer.sweep() } else { Ok(used) }
            });
            used = match writing.await {
                Ok(Ok(used)) => used,
                Ok(Err(error)) => return error.to_string(),
                Err(_) => return "the file is damaged".to_owned(),
            };
            swept = if is_sweep_due { Instant::now() } else { swept };
            {
                // Only now, so that no read sees what the changes queued meanwhile had replaced.
                let mut state = self.state.lock();
                state.database = Some(database.clone());
                (state.are_reads_stalled, state.are_writes_stalled) = (false, false);
            }
            self.commits.send_replace(commit);
            _ = timeout(SWEEP_INTERVAL, self.wake.notified()).await;
        }
    }

    async fn discard(&self) {
        _ = tokio::fs::remove_file(&self.path).await;
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Database) -> Result<T, redb::Error> + Send + 'static,
    ) -> Result<T, Unavailable> {
        let database = {
            let state = self.state.lock();
            state.database.clone().filter(|_| !state.are_reads_stalled && state.fault.is_none())
        };
        let result = async {
            let database = database?;
            let cause = match readers::spawn(move || read(&database))?.await {
                Ok(Ok(value)) => return Some(value),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "the file is damaged".to_owned(),
            };
            self.state.lock().fault = Some(cause);
            self.wake.notify_one();
            None
        };
        self.within_timeout(result, |state| state.are_reads_stalled = true).await
    }

    /// Hands a change to the writer, and does not wait for it.
    fn enqueue(&self, name: &str, change: Write) -> Result<(), Unavailable> {
        let bytes = 2 * name.len() + if let Write::Put(value) = &change { value.len() } else { 0 };
        let mut state = self.state.lock();
        let class = SIZE_CLASSES.partition_point(|bound| *bound < bytes);
        if class == 0 && state.queued_bytes[class] >= QUEUE_BYTES {
            state.fault = Some("it fell too far behind".to_owned());
            (state.queue, state.queued_bytes, state.queued_memory) = Default::default();
        }
        let mut memory = ValueMemory::new(&self.budget);
        let is_queued = state.queued_bytes[class] < QUEUE_BYTES
            && memory.fits(WRITTEN_COPIES, bytes.next_power_of_two());
        if is_queued {
            state.queued_memory.extend((class == SIZE_CLASSES.len()).then_some(memory));
            state.queue.push((name.to_owned(), change));
            state.queued_bytes[class] += bytes;
            state.last_needed_commit = state.next_commit;
        }
        self.wake.notify_one();
        if is_queued && state.database.is_some() {
            return Ok(());
        }
        metrics::disk_operation("error");
        Err(Unavailable)
    }

    async fn await_commit(&self) -> Result<(), Unavailable> {
        let commit = {
            let state = self.state.lock();
            if state.database.is_none() || state.are_writes_stalled {
                return Err(Unavailable);
            }
            state.last_needed_commit
        };
        let mut commits = self.commits.subscribe();
        let written = async {
            let is_over = |done: &u64| *done >= commit || self.state.lock().database.is_none();
            commits.wait_for(is_over).await.ok().filter(|done| **done >= commit).map(drop)
        };
        self.within_timeout(written, |state| state.are_writes_stalled = true).await
    }

    async fn within_timeout<T>(
        &self,
        work: impl Future<Output = Option<T>>,
        note_stall: fn(&mut State),
    ) -> Result<T, Unavailable> {
        let result = timeout(TIMEOUT, work).await.unwrap_or_else(|_| {
            note_stall(&mut self.state.lock());
            self.wake.notify_one();
            None
        });
        result.ok_or(Unavailable).inspect_err(|_| metrics::disk_operation("error"))
    }
}

impl Tier for Disk {
    fn get<'a>(&'a self, name: &'a str) -> TierFuture<'a, Option<Vec<u8>>> {
        let (name, mut memory) = (name.to_owned(), ValueMemory::new(&self.budget));
        // redb's page, and the copy.
        self.read(move |database| database.get(&name, |space| memory.fits(2, space))).boxed()
    }

    fn put<'a>(&'a self, name: &'a str, value: Vec<u8>) -> TierFuture<'a, ()> {
        ready(self.enqueue(name, Write::Put(value))).boxed()
    }

    /// Values stay for twice the retention, so that most of these need no write.
    fn extend<'a>(&'a self, name: &'a str) -> TierFuture<'a, bool> {
        Box::pin(async move {
            let owned = name.to_owned();
            let idle = self.read(move |database| database.idle_time(&owned)).await?;
            if idle.is_some_and(|idle| idle >= self.bounds.retention / 2) {
                self.enqueue(name, Write::Touch)?;
            }
            Ok(idle.is_some())
        })
    }

    fn remove<'a>(&'a self, name: &'a str) -> TierFuture<'a, ()> {
        ready(self.enqueue(name, Write::Remove)).boxed()
    }

    fn flush(&self) -> TierFuture<'_, ()> {
        self.await_commit().boxed()
    }
}

fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
}
