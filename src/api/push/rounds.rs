//! Gathers each repository's events into rounds. An event may wait, but is never lost.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::model::Repository;

const MAX_REPOSITORIES: usize = 1024;
/// More in one round count as the whole repository.
const MAX_TAGS: usize = 32;
const SHORTEST_GAP: Duration = Duration::from_millis(250);
/// The gap once a flood has spent the burst.
const STEADY_GAP: Duration = Duration::from_secs(5);
const BURST: u32 = 12;

/// `None` is the whole repository.
type Tags = BTreeSet<Option<String>>;

/// A repository has an entry for as long as it has a task.
#[derive(Default)]
pub struct Rounds(Mutex<HashMap<Repository, Tags>>);

impl Rounds {
    /// Has `hint` called for `tag`, or for its whole repository. False if there is no room.
    pub fn add<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        repository: Repository,
        tag: Option<String>,
        hint: impl Fn(Repository, Option<String>) -> F + Send + Sync + 'static,
    ) -> bool {
        let mut waiting = self.0.lock();
        if let Some(tags) = waiting.get_mut(&repository) {
            tags.insert(tag);
            if tags.len() > MAX_TAGS || tags.contains(&None) {
                *tags = Tags::from([None]);
            }
        } else if waiting.len() < MAX_REPOSITORIES {
            waiting.insert(repository.clone(), Tags::from([tag]));
            tokio::spawn(self.clone().run(repository, hint));
        } else {
            return false;
        }
        true
    }

    async fn run<F: Future<Output = ()>>(
        self: Arc<Self>,
        repository: Repository,
        hint: impl Fn(Repository, Option<String>) -> F,
    ) {
        // When the rounds so far would have ended, had each taken the steady gap.
        let mut paid_off = Instant::now();
        while let Some(tags) = self.take(&repository, paid_off) {
            if !tags.is_empty() {
                join_all(tags.into_iter().map(|tag| hint(repository.clone(), tag))).await;
                paid_off = paid_off.max(Instant::now()) + STEADY_GAP;
            }
            sleep(SHORTEST_GAP).await;
            if let Some(due) = paid_off.checked_sub(STEADY_GAP * BURST) {
                sleep_until(due).await;
            }
        }
    }

    /// `None` once there is nothing to do or to remember.
    fn take(&self, repository: &Repository, paid_off: Instant) -> Option<Tags> {
        let mut waiting = self.0.lock();
        let tags = std::mem::take(waiting.get_mut(repository)?);
        if tags.is_empty() && paid_off <= Instant::now() {
            waiting.remove(repository);
            return None;
        }
        Some(tags)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Sender {
        rounds: Arc<Rounds>,
        hints: Arc<Mutex<Vec<String>>>,
    }

    impl Sender {
        fn push(&self, repository: &str, tag: impl ToString) -> bool {
            let hints = self.hints.clone();
            let hint = move |repository: Repository, tag: Option<String>| {
                hints.lock().push(format!("{}:{}", repository.path(), tag.unwrap_or("*".into())));
                async {}
            };
            let repository = format!("example.test/{repository}").parse().unwrap();
            self.rounds.add(repository, Some(tag.to_string()), hint)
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
            assert_eq!(sender.hints_after(SECOND / 2).await, [format!("app:{tag}")]);
        }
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
        assert!(sender.rounds.0.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn many_tags_become_their_repository_and_too_many_repositories_are_refused() {
        let sender = Sender::default();
        assert!((0..1000).all(|tag| sender.push("app", tag)));
        assert_eq!(sender.hints_after(SECOND).await, ["app:*"]);

        assert!((1..MAX_REPOSITORIES).all(|n| sender.push(&format!("r{n}"), "v1")));
        assert!(!sender.push("late", "v1"));
        sleep(STEADY_GAP + SECOND).await;
        assert!(sender.push("late", "v1"));
    }
}
