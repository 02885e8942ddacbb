//! The whole daemon on a paused clock, while the API server fails or is asked for what does not exist.

use std::{sync::Arc, time::Duration};

use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::super::{
    catalog::{REPOSITORIES, TAGS},
    cluster::{CALLERS, Fault},
    daemon::{self, Daemon},
    settings::{Login, MAX_STALE, RENEWAL_RATE, SECRET_TTL, USERS},
    world::{SharedWorld, World},
};
use crate::{
    api::{Caller, Proof},
    checks::api_server::workload,
    proto::ResolvePodRequest,
    support::Secret,
};

const SECOND: Duration = Duration::from_secs(1);
const CROWD: [&str; 12] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];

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
        for namespace in ["red", "green"].into_iter().chain(CROWD) {
            world.cluster.set_account(namespace, Default::default());
            world.cluster.roles.entry((CALLERS[0], namespace)).or_default().set(true);
        }
        let (world, (host, path)) = (Arc::new(Mutex::new(world)), repository);
        let daemon = daemon::start(&world, 0);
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
        let caller = Caller::remote(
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

    /// When each Secret whose name begins with `prefix` was read.
    fn reads_of(&self, prefix: &str) -> Vec<Instant> {
        let (world, part) = (self.world.lock(), format!("/secrets/{prefix}"));
        let reads = world.cluster.requests.iter().filter(|(_, path)| path.contains(&part));
        reads.map(|(at, _)| *at).collect()
    }

    /// Secrets called `absent…` were read ten times a second at most, beside the few new names
    /// that each namespace may try in a minute.
    fn assert_paced(&self, namespaces: usize) {
        let times = self.reads_of("absent");
        assert!(times.len() > 50);
        for seconds in [1, 10, 59] {
            let span = SECOND * seconds;
            let within = |n: usize| times[n..].partition_point(|at| *at <= times[n] + span);
            let most = (0..times.len()).map(within).max().unwrap();
            assert!(most <= 10 * seconds as usize + 16 * namespaces, "{most} in {seconds} s");
        }
    }

    /// Asks with ever new Secrets that do not exist.
    fn flood(self: &Arc<Self>, namespace: &'static str) {
        let scene = self.clone();
        tokio::spawn(async move {
            for round in 0.. {
                let names = Vec::from_iter((0..25).map(|n| format!("absent-{round}-{n}")));
                join_all(names.iter().map(|name| scene.admit(namespace, name, SECOND))).await;
            }
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_hit_does_not_wait_for_the_api_server_however_long_its_caller_was_idle() {
    let scene = Scene::start().await;
    for idle in [0, 7, 9, 11, 25, 40] {
        sleep(SECOND * idle).await;
        assert_eq!(scene.thirty_admissions().await, [Duration::ZERO; 30], "after {idle} s");
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_it_wait_at_any_point_of_an_outage() {
    for fault in [Fault::Silent, Fault::Overloaded, Fault::ProxyPage, Fault::ServerError] {
        for idle in [0, 9, 14, 20] {
            let scene = Scene::start().await;
            scene.fail(fault, SECOND * 60);
            sleep(SECOND * idle).await;
            assert_eq!(scene.thirty_admissions().await, [Duration::ZERO; 30], "{fault:?} {idle}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_caller_gets_no_further_use_of_a_deleted_secret() {
    let scene = Scene::start().await;
    scene.world.lock().cluster.set_secret("red", "pull", None);
    sleep(SECRET_TTL).await;
    assert_eq!(scene.admit("red", "pull", SECOND * 5).await.unwrap_err(), "CREDENTIALS_REJECTED");
}

#[tokio::test(start_paused = true)]
async fn renewals_keep_to_their_rate_and_a_namespace_with_many_secrets_takes_no_other_s_place() {
    let scene = Scene::start().await;
    for name in (0..300).map(|n| format!("many-{n}")) {
        scene.create_secret("green", &name);
        scene.admit("green", &name, SECOND * 5).await.unwrap();
    }
    sleep(SECOND * 20).await;
    let before = scene.reads_of("many").len();
    sleep(SECOND * 40).await;

    let per_second = (scene.reads_of("many").len() - before) as u32 / 40;
    assert!((RENEWAL_RATE / 2..=RENEWAL_RATE).contains(&per_second), "{per_second}");
    assert_eq!(scene.thirty_admissions().await, [Duration::ZERO; 30]);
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
    sleep(SECOND * 120).await;

    scene.admit("red", "absent-7-3", SECOND * 5).await.unwrap_err();
    scene.create_secret("red", "absent-7-3");
    sleep(SECOND).await;
    assert!(scene.admit("red", "absent-7-3", SECOND * 5).await.unwrap() < SECOND * 4);
    scene.assert_paced(1);
}

#[tokio::test(start_paused = true)]
async fn endless_new_names_are_paced_too_and_hold_up_no_other_namespace() {
    let scene = Arc::new(Scene::start().await);
    scene.flood("red");
    sleep(SECOND * 20).await;

    scene.admit("green", "late", SECOND * 5).await.unwrap_err();
    scene.create_secret("green", "late");
    sleep(SECOND).await;
    assert!(scene.admit("green", "late", SECOND * 5).await.unwrap() < SECOND * 4);
    scene.admit("red", "pull", SECOND).await.unwrap();
    sleep(SECOND * 10).await;
    scene.assert_paced(1);
}

#[tokio::test(start_paused = true)]
async fn many_namespaces_share_the_ten_requests_and_secrets_that_exist_are_not_paced() {
    let scene = Arc::new(Scene::start().await);
    CROWD.into_iter().for_each(|namespace| scene.flood(namespace));
    sleep(SECOND * 20).await;

    let names = Vec::from_iter((0..40).map(|n| format!("new-{n}")));
    names.iter().for_each(|name| scene.create_secret("green", name));
    let admissions = names.iter().map(|name| scene.admit("green", name, SECOND * 2));
    try_join_all(admissions).await.unwrap();
    scene.assert_paced(CROWD.len());
}
