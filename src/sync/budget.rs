//! The one memory budget. Bytes are reserved before they are read or copied.
//!
//! A tenant may hold at most four times what it leaves free. So the heaviest is refused first, one
//! tenant alone can use four fifths, and there is always memory for a light one. A caller can work
//! for many tenants, so all that it holds together has a limit of the same kind.
//!
//! Reservations are estimates. So each must also fit beside what is really resident.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

const HELD_PER_FREE: u64 = 4;
const CALLER_HELD_PER_FREE: u64 = 8;
const TIMEOUT: Duration = Duration::from_millis(250);
/// Code, stacks, small caches and the allocator's own slack.
const UNCOUNTED: u64 = 40 << 20;
/// More than any ordinary pod or image takes.
const LARGE_BYTES: u64 = 1 << 20;
/// One part in this many of the limit is for work in flight, however much is long-lived. Large
/// reservations leave as much unused, for small ones.
const WORK_SHARE: u64 = 16;
/// Small ones leave one part in this many, for what nobody reserves.
const UNRESERVED_SHARE: u64 = 32;
/// One part in this many counts as free while either the ledger or resident memory has that much, so
/// that light tenants are served.
const LIGHT_SHARE: u64 = 256;
/// A small reservation goes by a reading of resident memory that is no older than this.
const READING_LIFETIME: Duration = Duration::from_millis(10);
/// Memory is tight once less than one part in this many of the limit is unused.
const TIGHT_SHARE: u64 = 8;
/// Pages go back to the kernel unannounced.
const RECHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Who shares in memory and cache space: a namespace, or a class of callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tenant(u64);

impl Tenant {
    pub fn of(name: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        Self(hasher.finish())
    }

    pub fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }
}

/// There is no memory for this reservation now.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the daemon is short of memory (--memory-limit), and serves lighter work first")]
pub struct Exhausted;

/// The daemon's memory limit, and each tenant's part of what is in use.
#[derive(Debug)]
pub struct Budget {
    limit: u64,
    resident: fn() -> Option<u64>,
    ledger: Mutex<Ledger>,
    freed: Notify,
}

#[derive(Debug, Default)]
struct Ledger {
    long_lived: HashMap<&'static str, u64>,
    long_lived_total: u64,
    held: HashMap<Tenant, u64>,
    held_by_caller: HashMap<Tenant, u64>,
    held_total: u64,
    refusals: u64,
    last_reading: Option<ResidentReading>,
}

#[derive(Clone, Copy, Debug)]
struct ResidentReading {
    at: Instant,
    resident: u64,
    held_total: u64,
}

/// A reading of the budget, for metrics.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub limit: Option<u64>,
    pub long_lived: u64,
    pub in_flight: u64,
    pub refusals: u64,
}

/// Bytes that are given back on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<Budget>,
    tenant: Tenant,
    /// Who asked for the work, unless that is the daemon or a trusted caller.
    caller: Option<Tenant>,
    bytes: u64,
}

impl Budget {
    pub fn new(limit: Option<u64>) -> Arc<Self> {
        Self::measured_by(limit, crate::support::resident::bytes)
    }

    pub fn measured_by(limit: Option<u64>, resident: fn() -> Option<u64>) -> Arc<Self> {
        let limit = limit.unwrap_or(u64::MAX);
        Arc::new(Self { limit, resident, ledger: Mutex::default(), freed: Notify::new() })
    }

    /// Whether so much is resident that memory which only saves CPU should be let go.
    pub fn is_tight(&self) -> bool {
        self.unused() < self.limit / TIGHT_SHARE
    }

    /// What is resident leaves this much of the limit.
    pub fn unused(&self) -> u64 {
        self.limit.saturating_sub((self.resident)().unwrap_or(0))
    }

    /// Holds nothing until it grows.
    pub fn account(self: &Arc<Self>, tenant: Tenant) -> Reservation {
        self.account_for(tenant, None)
    }

    /// The same, for work that also counts against its `caller`.
    pub fn account_for(self: &Arc<Self>, tenant: Tenant, caller: Option<Tenant>) -> Reservation {
        Reservation { budget: self.clone(), tenant, caller, bytes: 0 }
    }

    #[cfg(test)]
    async fn reserve(
        self: &Arc<Self>,
        tenant: Tenant,
        bytes: usize,
    ) -> Result<Reservation, Exhausted> {
        let mut reservation = self.account(tenant);
        reservation.grow(bytes).await.map(|()| reservation)
    }

    /// Says what a long-lived part, such as the cache, holds now. Work in flight gets the rest.
    pub fn set_long_lived(&self, part: &'static str, bytes: u64) {
        let mut ledger = self.ledger.lock();
        let before = ledger.long_lived.insert(part, bytes).unwrap_or(0);
        ledger.long_lived_total = ledger.long_lived_total - before + bytes;
    }

    /// What the other long-lived parts leave of the limit, for `part` and for work in flight.
    pub fn left_for(&self, part: &'static str) -> u64 {
        let ledger = self.ledger.lock();
        let others = ledger.long_lived_total - ledger.long_lived.get(part).unwrap_or(&0);
        self.limit.saturating_sub(self.uncounted() + others)
    }

    /// The same, less the least that work in flight needs.
    pub fn room_for(&self, part: &'static str) -> u64 {
        self.left_for(part).saturating_sub(self.limit / WORK_SHARE)
    }

    fn uncounted(&self) -> u64 {
        UNCOUNTED.min(self.limit / 4)
    }

    pub fn usage(&self) -> Usage {
        let Ledger { long_lived_total: long_lived, held_total: in_flight, refusals, .. } =
            *self.ledger.lock();
        Usage {
            limit: (self.limit != u64::MAX).then_some(self.limit),
            long_lived,
            in_flight,
            refusals,
        }
    }

    fn try_take(&self, tenant: Tenant, caller: Option<Tenant>, bytes: u64) -> bool {
        self.try_move(None, tenant, caller, bytes)
    }

    /// Gives `bytes` to `tenant` if they fit. Either way, `from` no longer holds them.
    fn try_move(
        &self,
        from: Option<Tenant>,
        tenant: Tenant,
        caller: Option<Tenant>,
        bytes: u64,
    ) -> bool {
        let mut ledger = self.ledger.lock();
        if let Some(from) = from {
            ledger.remove(from, caller, bytes);
        }
        let fixed = self.uncounted() + ledger.long_lived_total;
        // A third is for large buffers that are freed but still resident. However much is long-lived,
        // calls must still be answered.
        let pool = (self.limit.saturating_sub(fixed) / 3 * 2).max(self.limit / WORK_SHARE);
        let unreserved = pool.saturating_sub(ledger.held_total);
        let left = self.free_for(bytes, unreserved, &mut ledger).saturating_sub(bytes);
        let fits_in = |held: &HashMap<Tenant, u64>, holder, held_per_free| {
            held.get(&holder).unwrap_or(&0).saturating_add(bytes).div_ceil(held_per_free) <= left
        };
        let fits = fits_in(&ledger.held, tenant, HELD_PER_FREE)
            && caller.is_none_or(|it| fits_in(&ledger.held_by_caller, it, CALLER_HELD_PER_FREE));
        if fits {
            ledger.add(tenant, caller, bytes);
        }
        fits
    }

    /// What is free for a reservation of `bytes`, when the ledger has so much `unreserved`.
    fn free_for(&self, bytes: u64, unreserved: u64, ledger: &mut Ledger) -> u64 {
        let is_large = bytes > LARGE_BYTES;
        let Some(reading) = self.reading(ledger, is_large) else { return unreserved };
        let unused = self.limit.saturating_sub(reading.resident);
        if is_large {
            // Any of what is reserved may have yet to become resident.
            let spoken_for = self.limit / WORK_SHARE + ledger.held_total;
            return unreserved.min(unused.saturating_sub(spoken_for));
        }
        let since = ledger.held_total.saturating_sub(reading.held_total);
        let unused = unused.saturating_sub(self.limit / UNRESERVED_SHARE + since);
        (self.limit / LIGHT_SHARE).clamp(unused.min(unreserved), unused.max(unreserved))
    }

    /// `None` where there is no limit, or no way to measure.
    fn reading(&self, ledger: &mut Ledger, must_be_new: bool) -> Option<ResidentReading> {
        let is_old = |reading: ResidentReading| reading.at.elapsed() >= READING_LIFETIME;
        if self.limit != u64::MAX && (must_be_new || ledger.last_reading.is_none_or(is_old)) {
            let (at, held_total) = (Instant::now(), ledger.held_total);
            ledger.last_reading =
                (self.resident)().map(|resident| ResidentReading { at, resident, held_total });
        }
        ledger.last_reading
    }
}

impl Ledger {
    fn add(&mut self, tenant: Tenant, caller: Option<Tenant>, bytes: u64) {
        *self.held.entry(tenant).or_default() += bytes;
        if let Some(caller) = caller {
            *self.held_by_caller.entry(caller).or_default() += bytes;
        }
        self.held_total += bytes;
    }

    fn remove(&mut self, tenant: Tenant, caller: Option<Tenant>, bytes: u64) {
        let subtract = |all: &mut HashMap<Tenant, u64>, holder| {
            if let Some(held) = all.get_mut(&holder) {
                *held -= bytes;
                if *held == 0 {
                    all.remove(&holder);
                }
            }
        };
        subtract(&mut self.held, tenant);
        if let Some(caller) = caller {
            subtract(&mut self.held_by_caller, caller);
        }
        self.held_total -= bytes;
    }
}

impl Reservation {
    pub fn tenant(&self) -> Tenant {
        self.tenant
    }

    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }

    /// Waits briefly for memory to be freed.
    pub async fn grow(&mut self, bytes: usize) -> Result<(), Exhausted> {
        let Self { ref budget, tenant, caller, .. } = *self;
        let bytes = bytes as u64;
        if bytes > 0 && !budget.try_take(tenant, caller, bytes) {
            let taken = async {
                loop {
                    let freed = budget.freed.notified();
                    if budget.try_take(tenant, caller, bytes) {
                        return;
                    }
                    _ = timeout(RECHECK_INTERVAL, freed).await;
                }
            };
            // Boxed, so that a call that never waits does not carry a timer.
            Box::pin(timeout(TIMEOUT, taken)).await.map_err(|_| self.refuse())?;
        }
        self.bytes += bytes;
        Ok(())
    }

    pub fn try_grow(&mut self, bytes: usize) -> Result<(), Exhausted> {
        if bytes > 0 && !self.budget.try_take(self.tenant, self.caller, bytes as u64) {
            return Err(self.refuse());
        }
        self.bytes += bytes as u64;
        Ok(())
    }

    /// Counts bytes that exist already. The tenant's next reservation pays for any excess.
    pub fn record(&mut self, bytes: usize) {
        if bytes > 0 {
            self.budget.ledger.lock().add(self.tenant, self.caller, bytes as u64);
            self.bytes += bytes as u64;
        }
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let excess = self.bytes.saturating_sub(bytes as u64);
        if excess > 0 {
            self.budget.ledger.lock().remove(self.tenant, self.caller, excess);
            self.bytes -= excess;
            self.budget.freed.notify_waiters();
        }
    }

    /// Moves to the tenant that the work turned out to be for, if it fits in that one's share.
    pub fn charge_to(&mut self, tenant: Tenant) -> Result<(), Exhausted> {
        let from = std::mem::replace(&mut self.tenant, tenant);
        if from == tenant || self.bytes == 0 {
            return Ok(());
        }
        let fits = self.budget.try_move(Some(from), tenant, self.caller, self.bytes);
        self.budget.freed.notify_waiters();
        if !fits {
            self.bytes = 0;
            return Err(self.refuse());
        }
        Ok(())
    }

    /// Lasts until the last copy of `bytes` is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Reserved(Bytes, #[allow(dead_code, reason = "held for its drop")] Reservation);
        impl AsRef<[u8]> for Reserved {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Reserved(bytes, self))
    }

    /// Takes up to `bytes` of this into a reservation of their own.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = self.bytes.min(bytes as u64);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), tenant: self.tenant, caller: self.caller, bytes }
    }

    fn refuse(&self) -> Exhausted {
        self.budget.ledger.lock().refusals += 1;
        Exhausted
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// With 100 MiB for work in flight.
    fn budget() -> Arc<Budget> {
        let budget = Budget::measured_by(Some(256 << 20), || None);
        budget.set_long_lived("cache", 66 << 20);
        budget
    }

    #[tokio::test(start_paused = true)]
    async fn the_heaviest_tenant_is_refused_while_a_light_one_is_served() {
        let (budget, heavy, light) = (budget(), Tenant::of("heavy"), Tenant::of("light"));
        let _held = budget.reserve(heavy, 80 * MIB).await.unwrap();
        assert!(budget.reserve(heavy, 1).await.is_err());
        let mut other = budget.reserve(light, 16 * MIB).await.unwrap();
        assert!(other.charge_to(heavy).is_err());
        assert_eq!((budget.usage().refusals, budget.usage().in_flight), (2, 80 << 20));
    }

    #[test]
    fn a_caller_that_works_for_many_tenants_leaves_a_ninth_to_other_callers() {
        let budget = budget();
        let take_all = |tenant: usize, caller: &str| {
            let mut held = budget.account_for(Tenant::of(tenant), Some(Tenant::of(caller)));
            while held.try_grow(MIB).is_ok() {}
            held
        };
        let greedy = [0, 1, 2].map(|tenant| take_all(tenant, "greedy"));
        assert_eq!(greedy.each_ref().map(|held| held.bytes() / MIB), [80, 8, 0]);
        assert_eq!(take_all(3, "modest").bytes() / MIB, 9);
        drop(greedy);
        assert!(budget.ledger.lock().held_by_caller.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn memory_that_nobody_reserved_keeps_out_large_work_first() {
        let (budget, tenant) =
            (Budget::measured_by(Some(256 << 20), || Some(230 << 20)), Tenant::of("a"));
        let _held = budget.reserve(tenant, 8 * MIB).await.unwrap();
        assert!(budget.reserve(tenant, 2 * MIB).await.is_err());
        assert!(budget.reserve(tenant, MIB).await.is_ok());
    }

    #[test]
    fn at_the_limit_many_small_reservations_are_refused_too_but_not_a_light_tenants() {
        let budget = Budget::measured_by(Some(256 << 20), || Some(250 << 20));
        let mut heavy = budget.account(Tenant::of("heavy"));
        while heavy.try_grow(32 << 10).is_ok() {}
        assert!((3 * MIB..4 * MIB).contains(&heavy.bytes()), "{}", heavy.bytes());
        budget.account(Tenant::of("light")).try_grow(32 << 10).unwrap();
    }

    #[test]
    fn an_overdrawn_ledger_keeps_no_light_tenant_out_while_memory_is_really_unused() {
        let takes = |resident, tenant| {
            let budget = Budget::measured_by(Some(256 << 20), resident);
            let mut heavy = budget.account(Tenant::of("heavy"));
            heavy.record(200 * MIB);
            budget.account(Tenant::of(tenant)).try_grow(32 << 10).is_ok()
        };
        assert!(takes(|| Some(200 << 20), "light"));
        assert!(!takes(|| Some(200 << 20), "heavy"));
        assert!(!takes(|| Some(250 << 20), "light"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiter_gets_what_the_last_copy_of_some_bytes_gives_back() {
        let (budget, tenant) = (budget(), Tenant::of("a"));
        let bytes = budget.reserve(tenant, 60 * MIB).await.unwrap().attach("body".into());
        let copy = bytes.slice(1..);
        drop(bytes);
        assert!(budget.reserve(tenant, 60 * MIB).await.is_err());
        tokio::spawn(async move {
            tokio::time::sleep(TIMEOUT / 2).await;
            drop(copy);
        });
        assert!(budget.reserve(tenant, 60 * MIB).await.is_ok());
        assert_eq!(budget.usage().in_flight, 0);
    }

    #[test]
    fn memory_is_tight_in_the_last_eighth_of_a_limit() {
        assert!(Budget::measured_by(Some(256 << 20), || Some(225 << 20)).is_tight());
        assert!(!Budget::measured_by(Some(256 << 20), || Some(223 << 20)).is_tight());
        assert!(!Budget::measured_by(None, || Some(225 << 20)).is_tight());
    }
}
