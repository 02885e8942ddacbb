//! Gathers each repository's events into batches. An event may wait, but is never lost.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::cache::Extent;

/// An event for a further repository counts for its whole registry.
const MAX_REPOSITORIES: usize = 1024;
/// And one for a further registry counts for everything.
const MAX_REGISTRIES: usize = 64;
/// More in one batch count as the whole repository.
const MAX_TAGS: usize = 32;
const SHORTEST_GAP: Duration = Duration::from_millis(250);
/// The gap once a flood has spent the burst.
const STEADY_GAP: Duration = Duration::from_secs(5);
const BURST: u32 = 12;
/// A registry may announce a push before it moves the tag, as distribution does. So each hint is
/// given again after these delays.
const REPEATS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];

type Extents = HashSet<Extent>;

/// What waits for each repository, or wider extent. Each has an entry for as long as it has a task.
#[derive(Default)]
pub struct Debouncer(Mutex<HashMap<Extent, Extents>>);

impl Debouncer {
    /// Has `hint` called for `extent`, or for one around it.
    pub fn add<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        mut extent: Extent,
        hint: impl Fn(Extent) -> F + Send + Sync + 'static,
    ) {
        let mut waiting = self.0.lock();
        let mut group = match extent {
            Extent::Tag(..) => extent.widened(),
            _ => extent.clone(),
        };
        while !waiting.contains_key(&group) && waiting.len() >= limit_for(&group) {
            group = group.widened();
            extent = group.clone();
        }
        let extents = waiting.entry(group.clone()).or_insert_with(|| {
            tokio::spawn(self.clone().run(group.clone(), hint));
            Extents::new()
        });
        extents.insert(extent);
        simplify(&group, extents);
    }

    async fn run<F: Future<Output = ()>>(
        self: Arc<Self>,
        group: Extent,
        hint: impl Fn(Extent) -> F,
    ) {
        // When the batches so far would have ended, had each taken the steady gap.
        let mut paid_off = Instant::now();
        let mut repeats: Vec<(Instant, Extents)> = Vec::new();
        loop {
            let now = Instant::now();
            let is_idle = repeats.is_empty() && paid_off <= now;
            let Some(mut extents) = self.take(&group, is_idle) else { return };
            if !extents.is_empty() {
                repeats.extend(REPEATS.map(|delay| (now + delay, extents.clone())));
                paid_off = paid_off.max(now) + STEADY_GAP;
            }
            extents.extend(repeats.extract_if(.., |(due, _)| *due <= now).flat_map(|(_, it)| it));
            simplify(&group, &mut extents);
            join_all(extents.into_iter().map(&hint)).await;
            sleep(SHORTEST_GAP).await;
            if let Some(due) = paid_off.checked_sub(STEADY_GAP * BURST) {
                sleep_until(due).await;
            }
        }
    }

    /// `None` once nothing waits for a task that is idle.
    fn take(&self, group: &Extent, is_idle: bool) -> Option<Extents> {
        let mut waiting = self.0.lock();
        let extents = std::mem::take(waiting.get_mut(group)?);
        if extents.is_empty() && is_idle {
            waiting.remove(group);
            return None;
        }
        Some(extents)
    }
}

/// How many entries there may be before one for `group` is added.
fn limit_for(group: &Extent) -> usize {
    match group {
        Extent::Tag(..) | Extent::Repository(_) => MAX_REPOSITORIES,
        Extent::Registry(_) => MAX_REPOSITORIES + MAX_REGISTRIES,
        Extent::Everything => usize::MAX,
    }
}

fn simplify(group: &Extent, extents: &mut Extents) {
    if extents.len() > MAX_TAGS || extents.contains(group) {
        *extents = Extents::from([group.clone()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Sender {
        debouncer: Arc<Debouncer>,
        hints: Arc<Mutex<Vec<String>>>,
    }

    impl Sender {
        fn push(&self, repository: &str, tag: impl ToString) {
            self.push_to("example.test", repository, tag);
        }

        fn push_to(&self, registry: &str, repository: &str, tag: impl ToString) {
            let hints = self.hints.clone();
            let hint = move |extent| {
                hints.lock().push(match extent {
                    Extent::Tag(repository, tag) => format!("{}:{tag}", repository.path()),
                    Extent::Repository(repository) => format!("{}:*", repository.path()),
                    Extent::Registry(host) => format!("{host}/*"),
                    Extent::Everything => "*".to_owned(),
                });
                async {}
            };
            let repository = format!("{registry}/{repository}").parse().unwrap();
            self.debouncer.add(Extent::Tag(repository, tag.to_string()), hint);
        }

        async fn hints_after(&self, wait: Duration) -> Vec<String> {
            sleep(wait).await;
            std::mem::take(&mut self.hints.lock())
        }
    }

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn each_push_of_a_release_shows_within_a_second() {
        let sender = Sender::default();
        for tag in 0..BURST {
            sender.push("app", tag);
            assert!(sender.hints_after(SECOND / 2).await.contains(&format!("app:{tag}")));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_hint_is_given_at_once_and_again_after_one_second_and_five() {
        let sender = Sender::default();
        sender.push("app", "v1");
        let mut seconds = Vec::new();
        sleep(SECOND / 2).await;
        for second in 0..60 {
            seconds.extend(sender.hints.lock().drain(..).map(|_| second));
            sleep(SECOND).await;
        }
        assert_eq!(seconds, [0, 1, 5]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_makes_few_rounds_loses_nothing_and_delays_no_other_repository() {
        let sender = Sender::default();
        for _ in 0..6000 {
            sender.push("app", "latest");
            sleep(SECOND / 100).await;
        }
        assert!((20..=25).contains(&sender.hints_after(Duration::ZERO).await.len()));

        sender.push("other", "v1");
        assert!(sender.hints_after(SECOND / 100).await.contains(&"other:v1".into()));
        sender.push("app", "last");
        assert!(sender.hints_after(STEADY_GAP).await.contains(&"app:last".into()));

        sleep(STEADY_GAP * (BURST + 2)).await;
        assert!(sender.debouncer.0.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn too_many_tags_repositories_or_registries_count_as_what_is_around_them() {
        let sender = Sender::default();
        (0..1000).for_each(|tag| sender.push("app", tag));
        assert_eq!(sender.hints_after(SECOND / 2).await, ["app:*"]);

        (1..MAX_REPOSITORIES).for_each(|n| sender.push(&format!("r{n}"), "v1"));
        sender.push("late", "v1");
        let hints = sender.hints_after(SECOND / 2).await;
        assert!(hints.contains(&"example.test/*".into()) && !hints.contains(&"*".into()));

        (0..MAX_REGISTRIES).for_each(|n| sender.push_to(&format!("r{n}.test"), "app", "v1"));
        assert!(sender.hints_after(SECOND / 2).await.contains(&"*".into()));

        sender.hints_after(STEADY_GAP * 2).await;
        sender.push("late", "v1");
        assert_eq!(sender.hints_after(SECOND / 2).await, ["late:v1"]);
    }
}
