//! The pools of connections, and the choice of which connection gives way.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{api::turned_away, metrics::connections::TurnedAway, sync::budget::Tenant};

/// An idle connection's TLS state, its buffers and its task.
pub(super) const CONNECTION_BYTES: usize = 40 << 10;
const MAX_GRACE: Duration = Duration::from_secs(1);
const GRACE_STEP: Duration = Duration::from_millis(5);
/// An unproven connection of this age gets no grace.
const SQUATTING_AGE: Duration = Duration::from_secs(3);
/// How many give way at once in a flood. Choosing them, and waiting for them to close, costs the same.
const FLOOD_BATCH: usize = 16;
const PROVEN: usize = Port::Local as usize;

/// The kind of listener that a connection came to. Each has a pool of its own.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Port {
    Grpc,
    Http,
    Admin,
    /// Any listener that trusts its callers. Its pool is that of the proven.
    Local,
}

/// In bytes.
pub(super) struct Capacities {
    /// For each of the API's ports. The admin port has half as much.
    pub unproven: usize,
    pub proven: usize,
}

/// How full a pool is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pressure {
    Low,
    High,
    /// Past its capacity, until the connections that gave way have let go.
    Over,
}

/// Every connection, by pool.
pub(super) struct ConnectionTable {
    pools: Mutex<Pools>,
    /// A copy of each pool's [`Pressure`], which every read of a socket asks for.
    pressures: [AtomicU8; 4],
    /// A pool of unproven connections has shrunk.
    pub freed: Notify,
}

/// A connection's key in the table, and the state that needs no lock.
pub(super) struct ConnectionHandle {
    id: u64,
    port: Port,
    pub source: Option<IpAddr>,
    pub is_proven: AtomicBool,
    /// Requests that have arrived, and whose reply has not been sent.
    pub requests: AtomicUsize,
    pub evicted: CancellationToken,
}

struct Pools {
    by_port: [ConnectionPool; 4],
    next_id: u64,
}

#[derive(Default)]
struct ConnectionPool {
    connections: HashMap<u64, OpenConnection>,
    capacity: usize,
    bytes: usize,
    /// The part of `bytes` that evicted connections have yet to let go of.
    closing_bytes: usize,
    /// How long a full pool may stand still before a connection gives way to a new one, which waits
    /// in the kernel until then. Evictions shorten it and proofs lengthen it. So a burst of callers
    /// evicts none of its own, and a flood of strangers holds nobody up for long.
    grace: Duration,
    /// When a connection last left by a proof or an eviction.
    moved_at: Option<Instant>,
}

struct OpenConnection {
    handle: Arc<ConnectionHandle>,
    owner: Tenant,
    bytes: usize,
    /// When it was accepted or, once it is proven, last used.
    since: Instant,
    is_closing: bool,
}

impl ConnectionHandle {
    fn pool(&self) -> usize {
        if self.is_proven.load(Ordering::Relaxed) { PROVEN } else { self.port as usize }
    }
}

impl ConnectionTable {
    pub fn new(capacities: Capacities) -> Self {
        let by_port = [(); 4].map(|()| ConnectionPool { grace: MAX_GRACE, ..Default::default() });
        let table = Self {
            pools: Mutex::new(Pools { by_port, next_id: 0 }),
            pressures: Default::default(),
            freed: Notify::new(),
        };
        table.resize(capacities);
        table
    }

    pub fn resize(&self, Capacities { unproven, proven }: Capacities) {
        let mut pools = self.pools.lock();
        for (index, capacity) in [unproven, unproven, unproven / 2, proven].into_iter().enumerate()
        {
            pools.by_port[index].capacity = capacity;
            self.settle(&mut pools, index);
        }
    }

    /// The error says how long to wait, at most, before trying again.
    pub fn try_insert(
        &self,
        port: Port,
        source: Option<IpAddr>,
    ) -> Result<Arc<ConnectionHandle>, Duration> {
        let mut pools = self.pools.lock();
        if port != Port::Local {
            pools.by_port[port as usize].make_room()?;
        }
        pools.next_id += 1;
        let handle = Arc::new(ConnectionHandle {
            id: pools.next_id,
            port,
            source,
            is_proven: AtomicBool::new(port == Port::Local),
            requests: AtomicUsize::new(0),
            evicted: CancellationToken::new(),
        });
        pools.by_port[port as usize].insert(OpenConnection {
            handle: handle.clone(),
            owner: Tenant::of(source),
            bytes: CONNECTION_BYTES,
            since: Instant::now(),
            is_closing: false,
        });
        self.settle(&mut pools, port as usize);
        Ok(handle)
    }

    /// Moves the connection to the pool of the proven. Its first owner keeps it.
    pub fn prove(&self, handle: &ConnectionHandle, owner: Tenant) {
        let mut pools = self.pools.lock();
        let from = handle.pool();
        let pool = &mut pools.by_port[from];
        if from == PROVEN || handle.evicted.is_cancelled() {
            return;
        }
        let Some(connection) = pool.remove(handle.id) else { return };
        pool.grace = (pool.grace * 5 / 4 + GRACE_STEP).min(MAX_GRACE);
        pool.moved_at = Some(Instant::now());
        handle.is_proven.store(true, Ordering::Relaxed);
        pools.by_port[PROVEN].insert(OpenConnection { owner, since: Instant::now(), ..connection });
        self.settle(&mut pools, from);
        self.settle(&mut pools, PROVEN);
        self.freed.notify_waiters();
    }

    /// Adds to what the connection holds, unless it would then hold more than `limit`.
    pub fn grow(&self, handle: &ConnectionHandle, bytes: usize, limit: usize) -> bool {
        let mut pools = self.pools.lock();
        let index = handle.pool();
        let pool = &mut pools.by_port[index];
        let Some(connection) = pool.connections.get_mut(&handle.id) else { return false };
        if connection.bytes.saturating_add(bytes) > limit {
            return false;
        }
        connection.bytes += bytes;
        pool.bytes += bytes;
        if connection.is_closing {
            pool.closing_bytes += bytes;
        }
        if index == PROVEN {
            connection.since = Instant::now();
        }
        self.settle(&mut pools, index);
        true
    }

    pub fn shrink(&self, handle: &ConnectionHandle, bytes: usize) {
        let mut pools = self.pools.lock();
        let index = handle.pool();
        let pool = &mut pools.by_port[index];
        let Some(connection) = pool.connections.get_mut(&handle.id) else { return };
        connection.bytes -= bytes;
        pool.bytes -= bytes;
        if connection.is_closing {
            pool.closing_bytes -= bytes;
        }
        self.settle(&mut pools, index);
        if index != PROVEN {
            self.freed.notify_waiters();
        }
    }

    pub fn remove(&self, handle: &ConnectionHandle) {
        let mut pools = self.pools.lock();
        let index = handle.pool();
        pools.by_port[index].remove(handle.id);
        self.settle(&mut pools, index);
        self.freed.notify_waiters();
    }

    pub fn pressure(&self, handle: &ConnectionHandle) -> Pressure {
        let stored = self.pressures[handle.pool()].load(Ordering::Relaxed);
        [Pressure::Low, Pressure::High, Pressure::Over][usize::from(stored)]
    }

    pub fn bytes(&self) -> usize {
        self.pools.lock().by_port.iter().map(|pool| pool.bytes).sum()
    }

    /// How many connections are unproven, and how many proven.
    pub fn counts(&self) -> (usize, usize) {
        let [grpc, http, admin, proven] =
            self.pools.lock().by_port.each_ref().map(|pool| pool.connections.len());
        (grpc + http + admin, proven)
    }

    /// Follows every change to a pool: it evicts what no longer fits.
    fn settle(&self, pools: &mut Pools, index: usize) {
        let pool = &mut pools.by_port[index];
        let is_over = |pool: &ConnectionPool| pool.bytes - pool.closing_bytes > pool.capacity;
        while is_over(pool) {
            let victims = pool.victims();
            for (victim, _) in &victims[..batch_of(&victims)] {
                if is_over(pool) {
                    pool.evict(*victim);
                }
            }
        }
        self.pressures[index].store(pool.pressure() as u8, Ordering::Relaxed);
    }
}

impl ConnectionPool {
    fn insert(&mut self, connection: OpenConnection) {
        self.bytes += connection.bytes;
        self.connections.insert(connection.handle.id, connection);
    }

    fn remove(&mut self, id: u64) -> Option<OpenConnection> {
        let connection = self.connections.remove(&id)?;
        self.bytes -= connection.bytes;
        if connection.is_closing {
            self.closing_bytes -= connection.bytes;
        }
        Some(connection)
    }

    fn pressure(&self) -> Pressure {
        if self.bytes > self.capacity {
            Pressure::Over
        } else if self.bytes > self.capacity / 4 * 3 {
            Pressure::High
        } else {
            Pressure::Low
        }
    }

    /// New connections fill only half of the pool. The rest is for their first requests.
    fn make_room(&mut self) -> Result<(), Duration> {
        let room = (self.capacity / 2).saturating_sub(CONNECTION_BYTES);
        if self.bytes <= room {
            return Ok(());
        }
        if self.bytes - self.closing_bytes <= room {
            return Err(MAX_GRACE);
        }
        let victims = self.victims();
        let age = victims.first().map_or(Duration::ZERO, |(_, age)| *age);
        let still_for = self.moved_at.map_or(age, |at| at.elapsed().min(age));
        if still_for < self.grace && age < SQUATTING_AGE {
            return Err(self.grace - still_for);
        }
        let count = if self.grace.is_zero() { batch_of(&victims) } else { 1 };
        for (victim, _) in victims.into_iter().take(count) {
            self.evict(victim);
        }
        Err(MAX_GRACE)
    }

    /// The connections of the owner that holds most, with their ages. The first has held most for
    /// longest, which among equals is the oldest. A caller loses its idle connections first.
    fn victims(&self) -> Vec<(u64, Duration)> {
        let open = || self.connections.values().filter(|connection| !connection.is_closing);
        let mut by_owner = BTreeMap::<Tenant, usize>::new();
        for connection in open() {
            *by_owner.entry(connection.owner).or_default() += connection.bytes;
        }
        let Some(most) = by_owner.values().max() else { return Vec::new() };
        let now = Instant::now();
        let mut victims = Vec::from_iter(open().filter(|it| by_owner.get(&it.owner) == Some(most)));
        victims.sort_by_cached_key(|OpenConnection { handle, bytes, since, .. }| {
            let is_idle = handle.pool() == PROVEN && handle.requests.load(Ordering::Relaxed) == 0;
            Reverse((is_idle, *bytes as u128 * (now - *since).as_micros(), *bytes))
        });
        victims.into_iter().map(|victim| (victim.handle.id, now - victim.since)).collect()
    }

    fn evict(&mut self, id: u64) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.is_closing = true;
        connection.handle.evicted.cancel();
        self.closing_bytes += connection.bytes;
        self.grace = (self.grace / 4).saturating_sub(GRACE_STEP);
        self.moved_at = Some(Instant::now());
        let from = connection.handle.source.map_or("a socket file".to_owned(), |it| it.to_string());
        if connection.handle.pool() == PROVEN {
            let why = "callers' connections fill their part of --memory-limit";
            turned_away(TurnedAway::Connection, format_args!("closed one from {from}: {why}"));
        } else {
            let why = "too many connections have made no authorised call";
            turned_away(TurnedAway::Stranger, format_args!("closed one from {from}: {why}"));
        }
    }
}

/// Few enough that their owner would still have been chosen for each.
fn batch_of<T>(victims: &[T]) -> usize {
    victims.len().div_ceil(8).min(FLOOD_BATCH)
}
