use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use futures::future::join_all;
use tokio::time::sleep;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const LATENCY: Duration = Duration::from_millis(100);
const LIFETIME: Lifetime = Lifetime {
    refresh_after: Duration::from_secs(8),
    fresh_for: Duration::from_secs(10),
    valid_for: Duration::from_secs(60),
};

/// Which load gave it, counting from 1.
#[derive(Clone, Debug, PartialEq)]
struct Version(u32);

#[derive(Clone, Debug, PartialEq)]
struct Down;

impl From<Stopping> for Down {
    fn from(_: Stopping) -> Self {
        Self
    }
}

impl Refreshable for Version {
    type Error = Down;

    fn weight(&self) -> usize {
        4
    }
}

/// A cache, and the server that it loads from.
struct Scene {
    cache: Arc<RefreshCache<&'static str, Version>>,
    loads: AtomicU32,
    is_down: AtomicBool,
}

impl Scene {
    fn new(retry_interval: Duration) -> Arc<Self> {
        let backoff = ExponentialBuilder::new().with_min_delay(SECOND).with_max_delay(SECOND * 4);
        let settings =
            RefreshSettings { capacity: 1 << 20, retention: None, backoff, retry_interval };
        let cache = RefreshCache::new(settings);
        Arc::new(Self { cache, loads: AtomicU32::new(0), is_down: AtomicBool::new(false) })
    }

    async fn with_a_value() -> Arc<Self> {
        let scene = Self::new(Duration::ZERO);
        assert_eq!(scene.get().await, (Ok(Version(1)), LATENCY));
        scene
    }

    async fn load(self: Arc<Self>) -> Result<Loaded<Version>, Down> {
        let asked_at = Instant::now();
        let version = Version(self.loads.fetch_add(1, Relaxed) + 1);
        sleep(LATENCY).await;
        if self.is_down.load(Relaxed) {
            return Err(Down);
        }
        Ok(Loaded::new(version, asked_at, LIFETIME))
    }

    /// The outcome, and how long the caller waited for it.
    async fn get(self: &Arc<Self>) -> (Result<Version, Down>, Duration) {
        let began = Instant::now();
        let result = self.cache.get(&"key", |_| self.clone().load()).await;
        (result, began.elapsed())
    }
}

#[tokio::test(start_paused = true)]
async fn many_callers_share_one_load_and_later_ones_do_not_wait() {
    let scene = Scene::new(Duration::ZERO);
    for outcome in join_all((0..10).map(|_| scene.get())).await {
        assert_eq!(outcome, (Ok(Version(1)), LATENCY));
    }
    sleep(SECOND * 7).await;
    assert_eq!(scene.get().await, (Ok(Version(1)), Duration::ZERO));
    sleep(SECOND).await;
    assert_eq!(scene.loads.load(Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn an_ageing_value_is_refreshed_while_it_is_used() {
    let scene = Scene::with_a_value().await;
    sleep(SECOND * 8).await;
    assert_eq!(scene.get().await, (Ok(Version(1)), Duration::ZERO));
    sleep(LATENCY * 2).await;
    assert_eq!(scene.get().await, (Ok(Version(2)), Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn a_caller_waits_once_the_value_is_as_old_as_its_lifetime_since_it_was_asked_for() {
    let scene = Scene::with_a_value().await;
    sleep(LIFETIME.fresh_for - LATENCY).await;
    assert_eq!(scene.get().await, (Ok(Version(2)), LATENCY));
}

#[tokio::test(start_paused = true)]
async fn a_value_outlasts_failed_loads_only_while_it_is_valid() {
    let scene = Scene::with_a_value().await;
    scene.is_down.store(true, Relaxed);
    sleep(SECOND * 59 + LATENCY * 5).await;
    assert_eq!(scene.get().await, (Ok(Version(1)), LATENCY));
    assert_eq!(scene.get().await, (Ok(Version(1)), Duration::ZERO));

    // The back-off has not ended, and excuses nothing.
    sleep(LATENCY * 3).await;
    assert_eq!(scene.get().await, (Err(Down), LATENCY));
}

#[tokio::test(start_paused = true)]
async fn the_back_off_doubles_up_to_its_limit_and_begins_anew_after_a_success() {
    let scene = Scene::with_a_value().await;
    for _ in 0..2 {
        scene.is_down.store(true, Relaxed);
        sleep(LIFETIME.fresh_for).await;
        for seconds in [1, 2, 4, 4, 4] {
            assert_eq!(scene.get().await.1, LATENCY);
            sleep(SECOND * seconds - LATENCY).await;
            assert_eq!(scene.get().await.1, Duration::ZERO);
            sleep(LATENCY).await;
        }
        scene.is_down.store(false, Relaxed);
        assert_eq!(scene.get().await.0, Ok(Version(scene.loads.load(Relaxed))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_no_value_waits_for_the_retry_interval_and_gets_no_old_error() {
    for retry_interval in [Duration::ZERO, LATENCY * 3] {
        let scene = Scene::new(retry_interval);
        scene.is_down.store(true, Relaxed);
        assert_eq!(scene.get().await, (Err(Down), LATENCY));
        scene.is_down.store(false, Relaxed);
        assert_eq!(scene.get().await, (Ok(Version(2)), retry_interval + LATENCY));
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_is_not_stored_if_its_own_key_was_invalidated_meanwhile() {
    for (invalidated, next) in [("key", 2), ("other", 1)] {
        let scene = Scene::new(Duration::ZERO);
        let invalidate = async {
            sleep(LATENCY / 2).await;
            scene.cache.invalidate(&invalidated);
        };
        _ = tokio::join!(scene.get(), invalidate);
        assert_eq!(scene.get().await.0, Ok(Version(next)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_invalidated_value_is_not_kept_by_a_load_that_fails() {
    let scene = Scene::with_a_value().await;
    scene.is_down.store(true, Relaxed);
    sleep(LIFETIME.fresh_for).await;
    let invalidate = async {
        sleep(LATENCY / 2).await;
        scene.cache.invalidate(&"key");
    };
    assert_eq!(tokio::join!(scene.get(), invalidate).0.0, Err(Down));
}

#[tokio::test(start_paused = true)]
async fn refusals_of_one_value_cause_one_load() {
    let scene = Scene::with_a_value().await;
    for _ in 0..3 {
        scene.cache.discard(&"key", |version| *version == Version(1));
        assert_eq!(scene.get().await.0, Ok(Version(2)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_looked_before_the_last_load_ended_causes_no_other() {
    let scene = Scene::with_a_value().await;
    let mut ticket = scene.cache.refresh(&"key", None, |_| scene.clone().load());
    assert_eq!(ticket.wait().await.unwrap().result(), Ok(Version(1)));
}

#[tokio::test(start_paused = true)]
async fn a_load_can_store_its_value_under_another_key_and_not_its_own() {
    let scene = Scene::new(Duration::ZERO);
    let cache = scene.cache.clone();
    let load = async move {
        cache.insert(&"key", Loaded::new(Version(7), Instant::now(), LIFETIME));
        Ok(Loaded::uncached(Version(7)))
    };
    assert_eq!(scene.cache.get(&"other", |_| load).await, Ok(Version(7)));
    assert!(scene.cache.peek(&"other").is_none());
    assert_eq!(scene.get().await, (Ok(Version(7)), Duration::ZERO));
}
