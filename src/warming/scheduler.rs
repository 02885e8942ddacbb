//! Where each job is: asleep until it is due, queued, or running. A task for each would outweigh
//! the rest of what is kept.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    job::{Job, JobState, Outcome, Stage},
    queue::{Class, Feedback, JobQueue, NotYet, Run},
};
use crate::support::by;

/// How long a registry's adaptive limit is remembered without use.
const LIMIT_MEMORY: Duration = Duration::from_secs(600);

/// Holds every job, and hands out each when it is due and its registry can take it.
pub struct Scheduler {
    /// Locked before any job's state.
    schedule: Mutex<Schedule>,
    changed: Notify,
}

/// What becomes of a job after a look-up.
pub enum Next {
    SleepUntil(Instant),
    /// A load found nothing, so the registry must be asked.
    Fetch,
}

struct Schedule {
    /// By when each is due, and its address.
    sleeping: BTreeMap<(Instant, usize), Arc<Job>>,
    queue: JobQueue<Arc<Job>>,
    max_deferral: Duration,
    first_load_at: Option<Instant>,
    tidied_at: Instant,
}

impl Scheduler {
    /// A restarted daemon first loads what would be a hit, and renews afterwards. But slow loads
    /// must not cost those hits, so renewals wait for them for `max_deferral` at most.
    pub fn new(queue: JobQueue<Arc<Job>>, max_deferral: Duration) -> Self {
        let schedule = Schedule {
            sleeping: BTreeMap::new(),
            queue,
            max_deferral,
            first_load_at: None,
            tidied_at: Instant::now(),
        };
        Self { schedule: Mutex::new(schedule), changed: Notify::new() }
    }

    pub fn add(&self, job: &Arc<Job>, class: Class, rank: u32) {
        self.update(job, |schedule, state| schedule.enqueue(job, state, class, rank));
    }

    /// Has it looked up soon, by a look-up that begins after now.
    pub fn requeue(&self, job: &Arc<Job>) {
        self.update(job, |schedule, state| match state.stage {
            Stage::Unscheduled => {}
            Stage::Running { .. } => state.stage = Stage::Running { again: true },
            Stage::Queued(queued) if matches!(queued.class, Class::Renewal | Class::Changed) => {}
            Stage::Sleeping(_) | Stage::Queued(_) => {
                schedule.withdraw(job, state);
                schedule.enqueue(job, state, Class::Changed, 0);
            }
        });
    }

    pub fn remove(&self, job: &Arc<Job>) {
        self.update(job, |schedule, state| schedule.withdraw(job, state));
    }

    /// Waits until a look-up may start. Safe to cancel.
    pub async fn next(&self) -> (Arc<Job>, Run) {
        loop {
            let started = self.schedule.lock().start();
            match started {
                Ok(started) => return started,
                Err(not_yet) => _ = by(not_yet.retry_at, self.changed.notified()).await,
            }
        }
    }

    pub fn finish(&self, job: &Arc<Job>, run: &Run, feedback: Feedback, next: Next) {
        self.update(job, |schedule, state| {
            schedule.queue.finish(run, feedback);
            // A job that was removed meanwhile stays so.
            let Stage::Running { again } = state.stage else { return };
            match next {
                _ if again => schedule.enqueue(job, state, Class::Changed, 0),
                Next::Fetch => schedule.enqueue(job, state, Class::Backlog, 0),
                Next::SleepUntil(due) => {
                    state.stage = Stage::Sleeping(due);
                    schedule.sleeping.insert((due, Arc::as_ptr(job).addr()), job.clone());
                }
            }
        });
    }

    pub fn running(&self) -> usize {
        self.schedule.lock().queue.running()
    }

    fn update(&self, job: &Job, change: impl FnOnce(&mut Schedule, &mut JobState)) {
        change(&mut self.schedule.lock(), &mut job.state.lock());
        self.changed.notify_one();
    }
}

impl Schedule {
    fn enqueue(&mut self, job: &Arc<Job>, state: &mut JobState, class: Class, rank: u32) {
        if class == Class::Load {
            self.first_load_at.get_or_insert_with(Instant::now);
        }
        state.stage = Stage::Queued(self.queue.push(&job.key.route(), class, rank, job.clone()));
    }

    fn withdraw(&mut self, job: &Arc<Job>, state: &mut JobState) {
        match std::mem::take(&mut state.stage) {
            Stage::Sleeping(due) => _ = self.sleeping.remove(&(due, Arc::as_ptr(job).addr())),
            Stage::Queued(queued) => self.queue.remove(&job.key.route(), queued),
            Stage::Running { .. } | Stage::Unscheduled => {}
        }
    }

    fn start(&mut self) -> Result<(Arc<Job>, Run), NotYet> {
        let now = Instant::now();
        if now - self.tidied_at > LIMIT_MEMORY {
            self.queue.forget_idle(std::mem::replace(&mut self.tidied_at, now));
        }
        while self.next_wake().is_some_and(|time| time <= now) {
            self.wake_first();
        }
        match self.queue.start(now) {
            Ok((job, run)) => {
                let mut state = job.state.lock();
                state.stage = Stage::Running { again: false };
                state.tried_at = Some(now);
                drop(state);
                Ok((job, run))
            }
            Err(mut not_yet) => {
                if let Some(time) = self.next_wake() {
                    not_yet.retry_by(time);
                }
                Err(not_yet)
            }
        }
    }

    /// When the first of the sleeping jobs is to be queued.
    fn next_wake(&self) -> Option<Instant> {
        let (&(due, _), _) = self.sleeping.first_key_value()?;
        match self.first_load_at {
            Some(began) if self.queue.has_waiting_loads() => {
                Some(due.max(began + self.max_deferral))
            }
            _ => Some(due),
        }
    }

    fn wake_first(&mut self) {
        let Some((_, job)) = self.sleeping.pop_first() else { return };
        let mut state = job.state.lock();
        let is_ready = matches!(state.outcome, Outcome::Ready { .. });
        let class = if is_ready { Class::Renewal } else { Class::Backlog };
        self.enqueue(&job, &mut state, class, u32::MAX);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;
    use crate::{
        cluster::PolicyText,
        credentials::PodScope,
        warming::job::{ImageLocation, JobKey, Task},
    };

    const SECOND: Duration = Duration::from_secs(1);
    const MAX_DEFERRAL: Duration = Duration::from_secs(30);

    fn scheduler() -> Scheduler {
        Scheduler::new(JobQueue::new(96, None), MAX_DEFERRAL)
    }

    fn add(scheduler: &Scheduler, class: Class) -> Arc<Job> {
        let policy = Arc::new(PolicyText::default());
        let key = JobKey {
            scope: Arc::new(PodScope::new("team".into(), String::new(), Vec::new())),
            image: "registry.example.com/app:v1".into(),
            task: Task::Select { policy, placement: Default::default(), is_volume: false },
        };
        let job = Arc::new(Job { key, phase: 0, state: Mutex::default() });
        scheduler.add(&job, class, 0);
        job
    }

    /// Finishes the next look-up with a hit that is due for renewal after `delay`.
    async fn warm_next(scheduler: &Scheduler, delay: Duration) -> Class {
        let (job, run) = scheduler.next().await;
        job.state.lock().outcome = Outcome::Ready { location: ImageLocation::Static, digest: None };
        scheduler.finish(&job, &run, Feedback::default(), Next::SleepUntil(Instant::now() + delay));
        run.class
    }

    #[tokio::test(start_paused = true)]
    async fn a_job_sleeps_until_it_is_due_or_requeued() {
        let scheduler = scheduler();
        let job = add(&scheduler, Class::Backlog);
        let began = Instant::now();
        assert_eq!(warm_next(&scheduler, 60 * SECOND).await, Class::Backlog);
        assert_eq!(warm_next(&scheduler, 60 * SECOND).await, Class::Renewal);
        scheduler.requeue(&job);
        assert_eq!(warm_next(&scheduler, 60 * SECOND).await, Class::Changed);
        assert_eq!(began.elapsed().as_secs(), 60);
    }

    #[tokio::test(start_paused = true)]
    async fn a_running_job_goes_again_after_a_change_but_not_after_its_removal() {
        let scheduler = scheduler();
        add(&scheduler, Class::Backlog);
        let (job, run) = scheduler.next().await;
        scheduler.requeue(&job);
        scheduler.finish(&job, &run, Feedback::default(), Next::Fetch);
        let (job, run) = scheduler.next().await;
        assert_eq!(run.class, Class::Changed);
        scheduler.remove(&job);
        scheduler.finish(&job, &run, Feedback::default(), Next::Fetch);
        assert!(timeout(3600 * SECOND, scheduler.next()).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_load_that_finds_nothing_joins_the_backlog() {
        let scheduler = scheduler();
        add(&scheduler, Class::Load);
        let (job, run) = scheduler.next().await;
        scheduler.finish(&job, &run, Feedback::default(), Next::Fetch);
        assert_eq!(scheduler.next().await.1.class, Class::Backlog);
    }

    #[tokio::test(start_paused = true)]
    async fn renewals_wait_for_loads_but_not_for_ever() {
        let scheduler = scheduler();
        for _ in 0..100 {
            add(&scheduler, Class::Load);
        }
        let began = Instant::now();
        warm_next(&scheduler, Duration::ZERO).await;
        // The other loads hang.
        while scheduler.next().await.1.class == Class::Load {}
        assert_eq!(began.elapsed().as_secs(), MAX_DEFERRAL.as_secs());
    }
}
