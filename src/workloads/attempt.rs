//! One look-up of one target, and when the next is due.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Warmer, policy,
    queue::{Class, Ticket},
    runnable,
    target::{Goal, Held, PolicyChoice, Sign, State, Target, Task},
    window::Response,
};
use crate::{
    image::{CacheStatus, Failure, ImageRef, Reason},
    metrics,
    resolver::{Effort, Provenance, Request, digest_within, parse_image, select_tag},
    support::jittered,
};

/// A grant is renewed after this share of its life, at the next beat of its target's phase. One
/// younger than half is left alone, since a caller or another replica has just renewed it.
const RENEW_FROM: f64 = 0.6;
const BEAT: f64 = 0.15;
const MIN_RENEWAL: Duration = Duration::from_millis(250);
/// Not zero, which would pass over a static entry.
const SUSPECT_AGE: Duration = Duration::from_millis(1);
/// The first and the longest wait between tries.
const OUTAGE_BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
const REFUSAL_BACKOFF: (Duration, Duration) = (Duration::from_secs(6), Duration::from_secs(300));
/// How long a throttled look-up stops its line, whose other credentials may not be throttled.
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));

impl Warmer {
    pub(super) async fn attempt(self: Arc<Self>, target: Arc<Target>, ticket: Ticket) {
        let (goal, effort) = (&target.goal, Arc::new(Mutex::new(Effort::default())));
        let mut request = self.request(&goal.scope).with_max_age(self.max_age(&target));
        request.effort = Some(effort.clone());
        let result = match parse_image(&goal.image) {
            Ok(image) => self.look_up(&request, goal, &image, ticket.class).await,
            Err(failure) => Err(failure),
        };
        let status = result.as_ref().map(|(_, provenance)| provenance.status);
        metrics::warmed(status.ok());
        let response = response(goal, *effort.lock(), status);
        let failures = {
            let failures = &mut target.record.lock().failures;
            let is_sound = status.is_ok_and(|status| status != CacheStatus::Stale);
            std::mem::replace(failures, if is_sound { 0 } else { failures.saturating_add(1) })
        };
        let (state, due) = match result {
            Ok((state, provenance)) if provenance.status == CacheStatus::Stale => {
                let state = if let Task::Select(_) = goal.task { state } else { State::Stale };
                (state, backoff(OUTAGE_BACKOFF, failures))
            }
            Ok((state, provenance)) => {
                let proved = provenance.proved.map_or(ticket.started, |proved| proved.instant);
                (state, self.renewal(proved, target.phase))
            }
            Err(failure) => {
                let waits =
                    if failure.reason.is_transient() { OUTAGE_BACKOFF } else { REFUSAL_BACKOFF };
                let asked = Instant::now() + failure.retry_after.unwrap_or_default();
                (self.failing(goal, failure).await, backoff(waits, failures).max(asked))
            }
        };
        self.record(&target, &ticket, state);
        self.agenda.finish(&target, &ticket, response, due);
    }

    fn max_age(&self, target: &Target) -> Duration {
        let record = &mut *target.record.lock();
        match (std::mem::take(&mut record.is_suspect), &record.state) {
            (true, _) => SUSPECT_AGE,
            // Whatever would be a hit will do for now, so a restart takes what the tier has.
            (false, State::Pending) => self.settings.ttl,
            (false, _) => self.settings.ttl / 2,
        }
    }

    #[tracing::instrument(name = "warm", level = "debug", skip_all, fields(namespace = goal.scope.namespace, %image))]
    async fn look_up(
        &self,
        request: &Request,
        goal: &Goal,
        image: &ImageRef,
        class: Class,
    ) -> Result<(State, Provenance), Failure> {
        match &goal.task {
            Task::Pull { placement, is_volume, user } => {
                // One turn among replicas serves every namespace that is after this image just now.
                let turn = self.turns.get(image.clone(), Default::default);
                if class != Class::Renewal {
                    turn.get_or_init(async || self.cache.take_turn(&image.to_string()).await).await;
                }
                let query = runnable::query(&self.resolver, placement, *is_volume);
                let read = self.resolver.config(request, image, &query).await?;
                runnable::check(&read.value, &query, *user)?;
                let held = match read.provenance.proved {
                    None => Held::Static,
                    Some(proved) => match self.resolver.grant_handle(request, image).await {
                        Some(grant_handle) => Held::Cached { proved: proved.instant, grant_handle },
                        None => Held::Lost,
                    },
                };
                let named = read.value.digest.as_ref().map(Sign::of);
                Ok((State::Ready { held, named }, read.provenance))
            }
            Task::Select(text) => {
                let mut policy = policy::parse(text)?;
                policy.running = Some(image.clone());
                let policy = Arc::new(policy);
                let mut for_configs = self.request(&goal.scope);
                for_configs.effort.clone_from(&request.effort);
                let chosen =
                    select_tag(&self.resolver, request, &for_configs, image.repository(), &policy)
                        .await?;
                let selected = chosen.value;
                let own_entry =
                    digest_within(&self.resolver, &for_configs, image, &selected).await?;
                let choice = PolicyChoice { selected, own_entry };
                Ok((State::Selected(Arc::new(choice)), chosen.provenance))
            }
        }
    }

    fn renewal(&self, proved: Instant, phase: u16) -> Instant {
        let earliest = proved + self.settings.ttl.mul_f64(RENEW_FROM);
        let beat = self.settings.ttl.mul_f64(BEAT).as_nanos().max(1);
        let offset = beat * u128::from(phase) / (1 << u16::BITS);
        let into_beat = ((earliest - self.started).as_nanos() + offset) % beat;
        (earliest + Duration::from_nanos((beat - into_beat) as u64))
            .max(Instant::now() + MIN_RENEWAL)
    }

    async fn failing(&self, goal: &Goal, failure: Failure) -> State {
        let failure = Arc::new(failure);
        let state = State::Failing { failure: failure.clone(), credentials: None };
        match goal.image().filter(|_| state.awaits_credentials()) {
            Some(image) => {
                let request = self.request(&goal.scope);
                let credentials = self.resolver.credentials_version(&request, &image).await;
                State::Failing { failure, credentials }
            }
            None => state,
        }
    }

    fn record(&self, target: &Target, ticket: &Ticket, state: State) {
        let before = std::mem::replace(&mut target.record.lock().state, state.clone());
        let is_news = match (&before, &state) {
            (State::Ready { named: old, held }, State::Ready { named, .. }) => {
                old != named
                    || ticket.class != Class::Renewal
                    || !self.would_hit(&target.goal, held)
            }
            (State::Selected(old), State::Selected(new)) => old != new,
            (State::Failing { failure: old, .. }, State::Failing { failure, .. }) => {
                old.reason != failure.reason
            }
            _ => true,
        };
        let Some(roster) = self.roster(&target.goal.scope.namespace).filter(|_| is_news) else {
            return;
        };
        if let State::Failing { failure, .. } = &state {
            let (namespace, reason) = (&target.goal.scope.namespace, failure.reason.as_str());
            // What is no reference may hold a password.
            let image = target.goal.image().map(|image| image.to_string());
            match target.goal.task {
                Task::Pull { .. } => {
                    tracing::info!(namespace, image, reason, error = %failure, "cannot warm an image");
                }
                Task::Select(_) => {
                    tracing::info!(namespace, image, reason, error = %failure, "cannot apply a tag policy");
                }
            }
        }
        if state.awaits_credentials() {
            roster.nudge.notify_one();
        }
        roster.announce();
        self.news.send_replace(());
    }
}

fn backoff((first, longest): (Duration, Duration), failures: u8) -> Instant {
    Instant::now() + jittered(longest.min(first * (1 << failures.min(10))), 0.9, 1.1)
}

fn response(goal: &Goal, effort: Effort, result: Result<CacheStatus, &Failure>) -> Response {
    // How long a tag list takes depends on its length.
    let latency = effort.took.checked_div(effort.exchanges);
    let latency = latency.filter(|_| matches!(goal.task, Task::Pull { .. }));
    match result {
        Ok(CacheStatus::Stale) if effort.was_throttled => Response::Throttled { pause: PAUSE.0 },
        Ok(_) if effort.was_throttled => Response::Throttled { pause: Duration::ZERO },
        Err(failure) if effort.was_throttled => Response::Throttled {
            pause: failure.retry_after.unwrap_or_default().clamp(PAUSE.0, PAUSE.1),
        },
        _ if effort.exchanges == 0 => Response::NotAsked,
        Ok(CacheStatus::Stale) => Response::Outage,
        Ok(_) => Response::Served(latency),
        Err(failure) if failure.reason == Reason::RegistryUnavailable => Response::Outage,
        Err(_) => Response::Refused(latency),
    }
}
