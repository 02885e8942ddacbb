//! A semaphore that is fair between tenants, with two priorities.

use std::{hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::tenant_queues::{Position, TenantQueues};

/// Whether somebody is waiting for a piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Priority {
    /// A caller is waiting for it.
    Foreground,
    /// The daemon does it unasked.
    Background,
}

/// How many permits a [`FairQueue`] has, and who may hold them.
///
/// A tenant's permits are counted apart for each priority, so its background work never uses up
/// the share of its callers.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    total: usize,
    foreground_per_tenant: usize,
    background: usize,
    background_per_tenant: usize,
    alternates: bool,
}

impl Capacity {
    /// `total` permits, of which one tenant may hold `per_tenant` at each priority.
    pub const fn new(total: usize, per_tenant: usize) -> Self {
        Self {
            total,
            foreground_per_tenant: per_tenant,
            background: total,
            background_per_tenant: per_tenant,
            alternates: false,
        }
    }

    /// Keeps background work to `total` of the permits, and one tenant's to `per_tenant`.
    pub const fn with_background(self, total: usize, per_tenant: usize) -> Self {
        Self { background: total, background_per_tenant: per_tenant, ..self }
    }

    /// Serves the two priorities in turn, so that no flood of callers stops background work.
    pub const fn alternating(self) -> Self {
        Self { alternates: true, ..self }
    }

    fn per_tenant(&self, priority: Priority) -> usize {
        match priority {
            Priority::Foreground => self.foreground_per_tenant,
            Priority::Background => self.background_per_tenant,
        }
    }
}

/// Why no permit was to be had at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoPermit {
    /// The tenant holds its whole share.
    TenantAtLimit,
    /// Every permit that this priority may use is held.
    AllHeld,
}

/// Hands out a fixed number of permits among tenants, which `K` names.
///
/// A free permit goes to foreground work before background work. Within a priority it goes to the
/// tenant that holds the fewest, and within a tenant to the longest waiter. Nothing is kept of a
/// tenant that neither holds a permit nor waits for one.
pub struct FairQueue<K> {
    state: Mutex<State<K>>,
}

/// The right to run one piece of work. Dropping it passes it on.
#[must_use]
pub struct Permit<K: Clone + Eq + Hash> {
    queue: Arc<FairQueue<K>>,
    tenant: K,
    priority: Priority,
    position: Position,
}

/// Whenever its lock is free, no waiter could be given a permit.
struct State<K> {
    capacity: Capacity,
    /// By priority. A waiter is woken through its channel.
    queues: [TenantQueues<K, oneshot::Sender<()>>; 2],
    last_served: Priority,
}

impl<K: Clone + Eq + Hash> FairQueue<K> {
    pub fn new(capacity: Capacity) -> Self {
        let queues = Default::default();
        Self { state: Mutex::new(State { capacity, queues, last_served: Priority::Background }) }
    }

    /// Waits for a permit. Dropping the future leaves the queue, and loses no permit.
    pub async fn acquire(self: &Arc<Self>, tenant: K, priority: Priority) -> Permit<K> {
        let (sender, granted) = oneshot::channel();
        let position = self.state.lock().enqueue(&tenant, priority, sender);
        // Made before the wait, so that its `drop` cleans up after a cancellation too.
        let permit = Permit { queue: self.clone(), tenant, priority, position };
        _ = granted.await;
        permit
    }

    pub fn has_waiting(&self) -> bool {
        self.state.lock().queues.iter().any(TenantQueues::has_waiting)
    }

    /// Takes a permit if that needs no wait. It overtakes nobody who could have used it.
    pub fn try_acquire(
        self: &Arc<Self>,
        tenant: K,
        priority: Priority,
    ) -> Result<Permit<K>, NoPermit> {
        let mut state = self.state.lock();
        let held = state.queues[priority as usize].running_for(&tenant);
        if held >= state.capacity.per_tenant(priority) {
            return Err(NoPermit::TenantAtLimit);
        }
        if !state.has_free_permit(priority) {
            return Err(NoPermit::AllHeld);
        }
        let position = state.enqueue(&tenant, priority, oneshot::channel().0);
        Ok(Permit { queue: self.clone(), tenant, priority, position })
    }
}

impl<K: Clone + Eq + Hash> State<K> {
    fn enqueue(&mut self, tenant: &K, priority: Priority, waiter: oneshot::Sender<()>) -> Position {
        let position = self.queues[priority as usize].push(tenant, 0, waiter);
        self.grant_free_permits();
        position
    }

    fn grant_free_permits(&mut self) {
        use Priority::{Background, Foreground};
        loop {
            let (first, second) = if self.capacity.alternates && self.last_served == Foreground {
                (Background, Foreground)
            } else {
                (Foreground, Background)
            };
            if !self.grant(first) && !self.grant(second) {
                return;
            }
        }
    }

    /// Whether a waiter of this priority got a permit.
    fn grant(&mut self, priority: Priority) -> bool {
        if !self.has_free_permit(priority) {
            return false;
        }
        let limit = self.capacity.per_tenant(priority);
        let Some((_, waiter)) = self.queues[priority as usize].pop(limit, |_| true) else {
            return false;
        };
        // A waiter that is being cancelled gives the permit back as it drops.
        _ = waiter.send(());
        self.last_served = priority;
        true
    }

    fn has_free_permit(&self, priority: Priority) -> bool {
        let [foreground, background] = self.queues.each_ref().map(TenantQueues::running);
        foreground + background < self.capacity.total
            && (priority == Priority::Foreground || background < self.capacity.background)
    }
}

impl<K: Clone + Eq + Hash> Drop for Permit<K> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        let queues = &mut state.queues[self.priority as usize];
        let was_waiting = queues.remove(&self.tenant, self.position).is_some();
        if !was_waiting {
            queues.finish(&self.tenant);
            state.grant_free_permits();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::{FutureExt, future::join_all};
    use tokio::time::{Instant, sleep, timeout};

    use super::{
        Priority::{Background, Foreground},
        *,
    };

    const SECOND: Duration = Duration::from_secs(1);

    fn queue(capacity: Capacity) -> Arc<FairQueue<char>> {
        Arc::new(FairQueue::new(capacity))
    }

    /// Queues one second's work for each letter, and gives the order in which they ran.
    /// A letter is a tenant, and a capital one is in the foreground.
    async fn order(queue: &Arc<FairQueue<char>>, letters: &str) -> String {
        let order = Mutex::new(String::new());
        let work = async |letter: char| {
            let priority = if letter.is_uppercase() { Foreground } else { Background };
            let _permit = queue.acquire(letter.to_ascii_lowercase(), priority).await;
            order.lock().push(letter);
            sleep(SECOND).await;
        };
        join_all(letters.chars().map(work)).await;
        order.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn tenants_take_turns_however_much_each_queues() {
        assert_eq!(order(&queue(Capacity::new(1, 1)), "XAAAABBC").await, "XABCABAA");
    }

    #[tokio::test(start_paused = true)]
    async fn foreground_work_goes_first() {
        assert_eq!(order(&queue(Capacity::new(1, 1)), "xabAAB").await, "xABAab");
    }

    #[tokio::test(start_paused = true)]
    async fn alternating_priorities_take_turns() {
        let queue = queue(Capacity::new(1, 1).alternating());
        assert_eq!(order(&queue, "xabAAAA").await, "xAaAbAA");
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_whose_work_hangs_is_served_last() {
        let queue = queue(Capacity::new(2, 2));
        let _hanging = queue.acquire('a', Foreground).await;
        assert_eq!(order(&queue, "XABBB").await, "XBBBA");
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_keeps_to_its_share_and_holds_up_no_other() {
        let queue = queue(Capacity::new(3, 2));
        let began = Instant::now();
        assert_eq!(order(&queue, "AAAAAAB").await, "AABAAAA");
        assert_eq!(began.elapsed(), 3 * SECOND);
    }

    #[test]
    fn background_work_leaves_permits_and_shares_to_the_foreground() {
        let queue = queue(Capacity::new(3, 1).with_background(2, 2));
        let _background = ['a', 'a'].map(|tenant| queue.try_acquire(tenant, Background).unwrap());
        assert_eq!(queue.try_acquire('b', Background).err(), Some(NoPermit::AllHeld));
        let _foreground = queue.try_acquire('a', Foreground).unwrap();
        assert_eq!(queue.try_acquire('a', Foreground).err(), Some(NoPermit::TenantAtLimit));
        assert_eq!(queue.try_acquire('b', Foreground).err(), Some(NoPermit::AllHeld));
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiter_that_gives_up_leaves_nothing_behind() {
        let queue = queue(Capacity::new(1, 1));
        let held = queue.acquire('a', Foreground).await;
        assert!(timeout(SECOND, queue.acquire('b', Foreground)).await.is_err());
        assert!(queue.try_acquire('c', Foreground).is_err());
        drop(held);
        assert!(queue.state.lock().queues.iter().all(|queues| queues.tenants().count() == 0));
    }

    #[test]
    fn a_permit_granted_to_a_cancelled_waiter_passes_to_the_next() {
        let queue = queue(Capacity::new(1, 1));
        let held = queue.try_acquire('a', Foreground).unwrap();
        let mut cancelled = queue.acquire('b', Foreground).boxed();
        let mut next = queue.acquire('c', Foreground).boxed();
        assert!((&mut cancelled).now_or_never().is_none());
        assert!((&mut next).now_or_never().is_none());
        drop(held);
        assert!(queue.try_acquire('d', Foreground).is_err());
        drop(cancelled);
        assert!(next.now_or_never().is_some());
    }
}
