//! The pools of connections, and the choice of which connection gives way.
//!
//! `FairQueue` and the budget share out by making a newcomer wait, and never take anything back.
//! That would let idle connections keep a port for good. So a pool evicts, as the cache does, and by
//! the same rule: whoever holds most gives way.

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

use super::grace::{CALLER_GRACE, Grace, STRANGER_GRACE};
use crate::{api::turned_away, metrics::connections::TurnedAway, sync::budget::Tenant};

/// An idle connection's TLS state, its buffers and its task.
pub(super) const CONNECTION_BYTES: usize = 40 << 10;
/// Evicted connections say when they have closed, so this wait is seldom used up.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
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
    pub has_been_answered: AtomicBool,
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
    grace: Grace,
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
    pub fn report_closed(&self, what: TurnedAway, why: &str) {
        let from = self.source.map_or("a socket file".to_owned(), |source| source.to_string());
        turned_away(what, format_args!("closed one from {from}: {why}"));
    }

    fn pool(&self) -> usize {
        if self.is_proven.load(Ordering::Relaxed) { PROVEN } else { self.port as usize }
    }

    /// Whether closing it now would lose no call. A new connection's first is on its way.
    fn is_idle(&self) -> bool {
        self.has_been_answered.load(Ordering::Relaxed) && self.requests.load(Ordering::Relaxed) == 0
    }
}

impl ConnectionTable {
    pub fn new(capacities: Capacities) -> Self {
        let table = Self {
            pools: Mutex::new(Pools { by_port: Default::default(), next_id: 0 }),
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
            let pool = &mut pools.by_port[index];
            // A burst of callers may be under way, so these shrink only as connections leave.
            let in_use = if index == PROVEN { 0 } else { pool.capacity.min(2 * pool.bytes) };
            pool.capacity = capacity.max(in_use);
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
            pools.make_room(port)?;
        }
        pools.next_id += 1;
        let handle = Arc::new(ConnectionHandle {
            id: pools.next_id,
            port,
            source,
            is_proven: AtomicBool::new(port == Port::Local),
            requests: AtomicUsize::new(0),
            has_been_answered: AtomicBool::new(false),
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
        pool.grace.note_call(connection.owner);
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

    pub fn unproven_bytes(&self) -> usize {
        self.pools.lock().by_port[..PROVEN].iter().map(|pool| pool.bytes).sum()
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
            for victim in batch_of(&victims) {
                if is_over(pool) {
                    pool.evict(victim.id);
                }
            }
        }
        self.pressures[index].store(pool.pressure() as u8, Ordering::Relaxed);
    }
}

impl Pools {
    /// New connections fill only half of a pool, and wait in the kernel for that. The rest is for
    /// their first requests.
    fn make_room(&mut self, port: Port) -> Result<(), Duration> {
        let (unproven, proven) = self.by_port.split_at_mut(PROVEN);
        let pool = &mut unproven[port as usize];
        pool.grace.pause();
        let room = (pool.capacity / 2).saturating_sub(CONNECTION_BYTES);
        if pool.bytes <= room {
            return Ok(());
        }
        if pool.bytes - pool.closing_bytes <= room {
            return Err(CLOSING_TIMEOUT);
        }
        let mut victims = pool.victims();
        let Some(first) = victims.first().cloned() else { return Err(CLOSING_TIMEOUT) };
        if first.is_idle() {
            victims.retain(|victim| victim.is_idle());
        } else if port != Port::Admin {
            // No burst of callers comes to the admin port, and its probes cannot wait.
            let mut callers = proven[0].connections.values();
            let has_caller = callers.any(|caller| caller.handle.source == first.source);
            let limit = if has_caller { CALLER_GRACE } else { STRANGER_GRACE };
            if let Some(wait) = pool.grace.resume(Tenant::of(first.source), limit) {
                return Err(wait);
            }
        }
        for victim in batch_of(&victims) {
            pool.evict(victim.id);
        }
        Err(CLOSING_TIMEOUT)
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

    /// The connections of the owner that holds most. Idle ones come first, and then the one that has
    /// held most for longest, which among equals is the oldest.
    fn victims(&self) -> Vec<Arc<ConnectionHandle>> {
        let open = || self.connections.values().filter(|connection| !connection.is_closing);
        let mut by_owner = BTreeMap::<Tenant, usize>::new();
        for connection in open() {
            *by_owner.entry(connection.owner).or_default() += connection.bytes;
        }
        let Some(most) = by_owner.values().max() else { return Vec::new() };
        let now = Instant::now();
        let mut victims = Vec::from_iter(open().filter(|it| by_owner.get(&it.owner) == Some(most)));
        victims.sort_by_cached_key(|OpenConnection { handle, bytes, since, .. }| {
            Reverse((handle.is_idle(), *bytes as u128 * (now - *since).as_micros(), *bytes))
        });
        victims.into_iter().map(|victim| victim.handle.clone()).collect()
    }

    fn evict(&mut self, id: u64) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.is_closing = true;
        connection.handle.evicted.cancel();
        self.closing_bytes += connection.bytes;
        let handle = &connection.handle;
        if handle.pool() == PROVEN {
            let why = "callers' connections fill their part of --memory-limit";
            handle.report_closed(TurnedAway::Connection, why);
        } else {
            let why = "too many connections have made no authorised call";
            handle.report_closed(TurnedAway::Stranger, why);
        }
    }
}

/// Few enough that their owner would still have been chosen for each.
fn batch_of<T>(victims: &[T]) -> &[T] {
    &victims[..victims.len().div_ceil(8).min(FLOOD_BATCH)]
}
