//! The whole daemon on a paused clock, while the API server fails or is asked for what does not exist.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::super::{
    catalog::{REPOSITORIES, TAGS},
    cluster::{CALLERS, Fault},
    daemon::{self, Daemon},
    settings::{Login, MAX_STALE, SECRET_TTL, USERS},
    world::{SharedWorld, World},
};
use crate::{
    api::{Caller, Proof},
    checks::api_server::workload,
    model::proto::ResolvePodRequest,
    support::Secret,
};

const SECOND: Duration = Duration::from_secs(1);

/// `red/pull` reads one image, and a remote webhook may ask about every namespace used here.
struct Scene {
    world: SharedWorld,
    daemon: Arc<Daemon>,
    image: String,
}

impl Scene {
    async fn start() -> Self {
        let (mut world, repository) = (World::new(1), REPOSITORIES[0]);
        world.catalog.push(repository, TAGS[0]);
        world.registries.readers.insert((repository.0, repository, Some(USERS[0])));
        for namespace in ["red", "green"] {
            world.cluster.set_account(namespace, Default::default());
            world.cluster.roles.entry((CALLERS[0], namespace)).or_default().set(true);
        }
        let (world, (host, path)) = (Arc::new(Mutex::new(world)), repository);
        let daemon = daemon::start(&world, false, None);
        let scene = Self { world, daemon, image: format!("{host}/{path}:{}", TAGS[0]) };
        scene.create_secret("red", "pull");
        scene.deploy("red", "web", &["pull".into()]);
        sleep(SECOND * 5).await;
        scene.admit("red", "pull", SECOND * 5).await.unwrap();
        scene
    }

    fn create_secret(&self, namespace: &str, name: &str) {
        let login = Login { host: REPOSITORIES[0].0, user: USERS[0], generation: 0 };
        self.world.lock().cluster.set_secret(namespace, name, Some(vec![login]));
    }

    fn deploy(&self, namespace: &str, name: &str, secrets: &[String]) {
        let object = workload("Deployment", [namespace, name], &[["c", &self.image]], secrets);
        self.world.lock().cluster.server.apply(object);
    }

    fn fail(&self, fault: Fault, duration: Duration) {
        self.world.lock().cluster.fail(fault, Instant::now() + duration);
    }

    /// How long the call took, or the reason for its failure.
    async fn admit(
        &self,
        namespace: &str,
        secret: &str,
        deadline: Duration,
    ) -> Result<Duration, String> {
        let (api, began) = (&self.daemon.api, Instant::now());
        let caller = Caller::Remote(
            self.daemon.authentication.clone(),
            Proof::Token(Secret::new(CALLERS[0])),
        );
        let pod = workload("Pod", [namespace, "p"], &[["c", &self.image]], &[secret.into()]);
        let request = ResolvePodRequest { pod_json: pod.to_string().into(), ..Default::default() };
        let reply =
            async { api.resolve_pod(&api.begin(caller, Some(deadline)).await?, request).await };
        let mut reply = reply.await.map_err(|failure| failure.reason.as_str().to_owned())?;
        reply
            .containers
            .remove(0)
            .failure
            .map_or(Ok(began.elapsed()), |failure| Err(failure.reason))
    }

    /// The time that each of 30 calls took, a third of a second apart.
    async fn thirty_admissions(&self) -> Vec<Duration> {
        let mut waits = Vec::new();
        for _ in 0..30 {
            waits.push(self.admit("red", "pull", SECOND).await.unwrap());
            sleep(SECOND / 3).await;
        }
        waits
    }

    /// The most reads of Secrets called `absent…` in any one second since `start`.
    fn busiest_second(&self, start: Instant) -> usize {
        let world = self.world.lock();
        let reads = world
            .cluster
            .requests
            .iter()
            .filter(|(at, path)| *at >= start && path.contains("/absent"));
        let times = Vec::from_iter(reads.map(|(at, _)| *at));
        let within_a_second = |n: usize| times[n..].partition_point(|at| *at <= times[n] + SECOND);
        (0..times.len()).map(within_a_second).max().unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_steady_caller_never_waits_for_the_api_server() {
    let scene = Scene::start().await;
    for _ in 0..5 {
        assert_eq!(scene.thirty_admissions().await, [Duration::ZERO; 30]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_api_server_delays_one_call_by_a_moment_and_refuses_none() {
    let scene = Scene::start().await;
    scene.fail(Fault::Silent, SECOND * 60);
    sleep(SECRET_TTL * 2).await;
    let waited: Duration = scene.thirty_admissions().await.iter().sum();
    assert!(waited <= SECOND / 4, "{waited:?}");
}

#[tokio::test(start_paused = true)]
async fn a_restart_or_an_overload_refuses_no_pod() {
    for fault in [Fault::Forbidding, Fault::Overloaded, Fault::ProxyPage, Fault::ServerError] {
        let scene = Scene::start().await;
        sleep(SECRET_TTL * 2).await;
        scene.fail(fault, SECOND * 3);
        scene.thirty_admissions().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_denial_ends_access_soon_and_an_outage_at_the_stale_limit() {
    for (fault, limit) in
        [(Fault::Forbidding, SECRET_TTL + SECOND * 10), (Fault::ServerError, MAX_STALE)]
    {
        let scene = Scene::start().await;
        let began = Instant::now();
        scene.fail(fault, limit * 2);
        while scene.admit("red", "pull", SECOND).await.is_ok() {
            sleep(SECOND).await;
        }
        assert!(
            (limit - SECRET_TTL..limit + SECOND * 2).contains(&began.elapsed()),
            "{:?}",
            began.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_caller_after_an_outage_is_answered() {
    for fault in [Fault::ServerError, Fault::Silent] {
        let scene = Scene::start().await;
        scene.create_secret("green", "pull");
        scene.fail(fault, SECOND * 60);
        assert_eq!(scene.admit("green", "pull", SECOND).await.unwrap_err(), "CLUSTER_UNAVAILABLE");
        scene.fail(fault, Duration::ZERO);
        scene.admit("green", "pull", SECOND * 10).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_waits_as_long_as_retry_after_says_and_then_succeeds() {
    let scene = Scene::start().await;
    scene.create_secret("red", "new");
    let began = Instant::now();
    scene.fail(Fault::Overloaded, SECOND);
    assert!(scene.admit("red", "new", SECOND * 5).await.unwrap() >= SECOND * 2);
    let world = scene.world.lock();
    let reads =
        world.cluster.requests.iter().filter(|(at, path)| *at >= began && path.ends_with("/new"));
    assert_eq!(reads.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn absent_secrets_cost_ten_requests_a_second_and_a_caller_finds_a_new_one() {
    let scene = Scene::start().await;
    for n in 0..40 {
        scene.deploy(
            "red",
            &format!("app-{n}"),
            &Vec::from_iter((0..5).map(|m| format!("absent-{n}-{m}"))),
        );
    }
    sleep(SECOND * 60).await;
    let settled = Instant::now();
    sleep(SECOND * 60).await;

    scene.admit("red", "absent-7-3", SECOND * 5).await.unwrap_err();
    scene.create_secret("red", "absent-7-3");
    sleep(SECOND).await;
    assert!(scene.admit("red", "absent-7-3", SECOND * 5).await.unwrap() < SECOND * 4);
    assert!((1..=10).contains(&scene.busiest_second(settled)), "{}", scene.busiest_second(settled));
}

#[tokio::test(start_paused = true)]
async fn endless_new_names_are_paced_too_and_hold_up_no_other_namespace() {
    let scene = Arc::new(Scene::start().await);
    let noisy = scene.clone();
    tokio::spawn(async move {
        for round in 0.. {
            let names = Vec::from_iter((0..25).map(|n| format!("absent-{round}-{n}")));
            join_all(names.iter().map(|name| noisy.admit("red", name, SECOND))).await;
        }
    });
    sleep(SECOND * 20).await;
    let settled = Instant::now();

    scene.admit("green", "late", SECOND * 5).await.unwrap_err();
    scene.create_secret("green", "late");
    sleep(SECOND).await;
    assert!(scene.admit("green", "late", SECOND * 5).await.unwrap() < SECOND * 4);
    scene.admit("red", "pull", SECOND).await.unwrap();
    sleep(SECOND * 10).await;
    assert!((1..=10).contains(&scene.busiest_second(settled)), "{}", scene.busiest_second(settled));
}
