//! One seeded history: calls that overlap, among changes to the world and steps of the clock.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    accounts::{Fault, Outage},
    calls::{Call, Client, Image},
    catalog::{REPOSITORIES, Repository, TAGS},
    cluster::{self, CALLERS, NAMESPACES, SECRETS},
    daemon,
    ledger::Ledger,
    oracle::{Caller, Terms},
    settings::{
        ARCHITECTURES, CLOUD, HOSTS, Host, MAX_STALE, ROLES, SECRET_TTL, TTL, USERS, latency,
    },
    world::World,
};

pub fn run(seed: u64, steps: u64) -> Ledger {
    // The daemon's jitter comes from this thread's generator.
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        // The oracle looks back from the first call, too.
        sleep(MAX_STALE * 2).await;
        let world = Arc::new(Mutex::new(World::new(seed)));
        world.lock().populate();
        let replicas = world.lock().setup.replicas;
        let mut daemons: Vec<_> =
            (0..replicas).map(|replica| daemon::start(&world, replica)).collect();
        let mut calls = JoinSet::new();
        let mut last = world.lock().new_call();
        for _ in 0..steps {
            let step = world.lock().step(&last);
            match step {
                Step::Changed => {}
                Step::Wait(duration) => sleep(duration).await,
                Step::Restart(replica) => {
                    daemons[replica].kill(&world);
                    daemons[replica] = daemon::start(&world, replica);
                    world.lock().ledger.count("restart");
                }
                Step::Call(call, terms, patience) => {
                    if !matches!(call, Call::Push(_)) {
                        last = (call.clone(), terms.clone());
                    }
                    let world = world.clone();
                    let client = Client {
                        daemon: daemons[terms.replica].clone(),
                        world: world.clone(),
                        terms,
                    };
                    let killed = client.daemon.killed.clone();
                    calls.spawn(killed.run_until_cancelled_owned(async move {
                        if timeout(patience, Box::pin(client.make(call))).await.is_err() {
                            world.lock().ledger.count("cancelled call");
                        }
                    }));
                }
            }
        }
        calls.join_all().await;
        std::mem::take(&mut world.lock().ledger)
    })
}

#[expect(clippy::large_enum_variant, reason = "only one exists at a time")]
enum Step {
    Changed,
    Wait(Duration),
    /// Of this replica, with no drain.
    Restart(usize),
    /// With how long its caller stays.
    Call(Call, Terms, Duration),
}

impl World {
    fn populate(&mut self) {
        for repository in REPOSITORIES {
            TAGS.into_iter().for_each(|tag| self.catalog.push(repository, tag));
            HOSTS.into_iter().for_each(|host| self.reassign_readers(host, repository));
        }
        for namespace in NAMESPACES {
            SECRETS.into_iter().for_each(|name| self.rotate_secret(namespace, name));
            self.relink_account(namespace);
            self.redeploy(namespace);
            CALLERS.into_iter().for_each(|caller| self.reassign_role(caller, namespace));
        }
    }

    fn step(&mut self, (last_call, last_terms): &(Call, Terms)) -> Step {
        if self.one_in(250) {
            return Step::Restart(self.some_replica());
        }
        let (call, terms) = match self.rng.u32(..100) {
            0..12 => self.new_call(),
            // What someone has just asked for is where another's answer could be had.
            12..28 => {
                let (caller, replica) = (self.some_caller(), self.some_replica());
                (last_call.clone(), Terms { caller, replica, ..last_terms.clone() })
            }
            28..35 => (last_call.clone(), last_terms.clone()),
            // News of what was just asked for is what a cache could miss.
            35 => {
                let tag = (!self.one_in(3)).then(|| self.pick(&TAGS).into());
                let terms = Terms { replica: self.some_replica(), ..last_terms.clone() };
                (Call::Push(tag), terms)
            }
            36..46 => (self.new_call().0, last_terms.clone()),
            46..88 => return Step::Wait(self.some_pause()),
            _ => {
                self.change();
                return Step::Changed;
            }
        };
        let gives_up = self.one_in(15);
        let patience = if gives_up { latency(&mut self.rng) } else { TTL * 2 };
        Step::Call(call, terms, patience)
    }

    /// Mostly within a request's latency, and now and then past one of the bounds.
    fn some_pause(&mut self) -> Duration {
        let longest = match self.rng.u32(..200) {
            0 => MAX_STALE * 3 / 2,
            1..6 => TTL * 3 / 2,
            6..26 => SECRET_TTL * 3 / 2,
            26..80 => Duration::from_secs(1),
            _ => Duration::from_millis(30),
        };
        longest.mul_f64(self.rng.f64())
    }

    fn change(&mut self) {
        let (host, user, caller) = (self.pick(&HOSTS), self.pick(&USERS), self.pick(&CALLERS));
        let (repository, tag) = (self.pick(&REPOSITORIES), self.pick(&TAGS));
        let (namespace, name) = (self.pick(&NAMESPACES), self.pick(&SECRETS));
        let until = Instant::now()
            + self.pick(&[SECRET_TTL, TTL, MAX_STALE * 2]).mul_f64(self.rng.f64().powi(2));
        match self.rng.u32(..100) {
            0..14 => self.rotate_secret(namespace, name),
            20..25 => self.redeploy(namespace),
            25..30 => self.reassign_role(caller, namespace),
            30..36 => self.cluster.set_secret(namespace, name, None),
            14..20 | 36..42 => self.relink_account(namespace),
            42..52 => self.registries.revoke_password(host, user),
            52..55 => self.registries.void_tokens(),
            55..72 => self.reassign_readers(host, repository),
            72..86 => self.catalog.push(repository, tag),
            86..88 => self.catalog.untag(repository, tag),
            88..91 => {
                use cluster::Fault::*;
                let fault = self.pick(&[ServerError, Silent, Forbidding, Overloaded, ProxyPage]);
                self.cluster.fail(fault, until);
            }
            _ => {
                let faults =
                    [Fault::Unreachable, Fault::Hangs, Fault::ServerError, Fault::RateLimited];
                let outage =
                    Outage { fault: self.pick(&faults), until, one_in: self.pick(&[1, 1, 3]) };
                self.registries.outages.insert(host, outage);
            }
        }
    }

    fn rotate_secret(&mut self, namespace: &str, name: &str) {
        let logins = self.some_logins();
        self.cluster.set_secret(namespace, name, Some(logins));
    }

    fn relink_account(&mut self, namespace: &str) {
        let current = self.cluster.accounts.get(namespace).map(|account| account.current().clone());
        let mut account = current.unwrap_or_default();
        // One change at a time, so that each must show in the fingerprint by itself.
        match self.rng.u32(..3) {
            0 => account.secrets = self.some_secret_names(),
            1 => account.role = (!self.one_in(3)).then(|| self.rng.usize(..3)),
            _ => account.uid += 1,
        }
        self.cluster.set_account(namespace, account);
    }

    fn redeploy(&mut self, namespace: &'static str) {
        let template = (self.pick(&REPOSITORIES), self.pick(&TAGS), self.some_secret_names());
        let deletes = self.one_in(6);
        self.cluster.deploy(namespace, template, deletes);
    }

    fn reassign_role(&mut self, caller: &'static str, namespace: &'static str) {
        let is_held = self.rng.bool();
        self.cluster.roles.entry((caller, namespace)).or_default().set(is_held);
    }

    fn reassign_readers(&mut self, host: Host, repository: Repository) {
        for user in USERS.into_iter().chain(ROLES).chain([CLOUD.user]).map(Some).chain([None]) {
            let may_read = if user.is_some() { !self.one_in(3) } else { self.one_in(8) };
            self.registries.readers.remove(&(host, repository, user));
            self.registries.readers.extend(may_read.then_some((host, repository, user)));
        }
    }

    fn some_secret_names(&mut self) -> Vec<String> {
        let [first, second] = SECRETS;
        let lists: [&[&str]; 4] = [&[], &[first], &[second], &[second, first]];
        self.pick(&lists).iter().map(|name| name.to_string()).collect()
    }

    fn some_replica(&mut self) -> usize {
        self.rng.usize(..self.setup.replicas)
    }

    /// The images of a pod's other containers.
    fn some_sidecars(&mut self) -> Vec<Image> {
        let count = self.rng.usize(..3);
        (0..count).map(|_| (self.pick(&REPOSITORIES), self.pick(&TAGS).into())).collect()
    }

    fn some_caller(&mut self) -> Caller {
        match self.rng.u32(..10) {
            0 => Caller::Nobody,
            1..3 => Caller::Inline(self.some_logins()),
            _ => {
                Caller::Pod { namespace: self.pick(&NAMESPACES), secrets: self.some_secret_names() }
            }
        }
    }

    fn new_call(&mut self) -> (Call, Terms) {
        let mut rarely = |choices: &[Duration]| self.one_in(10).then(|| self.pick(choices));
        let max_age = rarely(&[Duration::ZERO, TTL / 6, TTL * 10]);
        let max_stale = rarely(&[Duration::ZERO, MAX_STALE / 3, MAX_STALE * 10]);
        let deadline =
            self.one_in(6).then(|| Duration::from_millis(self.pick(&[10, 200, 200, 500])));
        let architecture = self.rng.bool().then(|| self.pick(&ARCHITECTURES));
        let (caller, repository) = (self.some_caller(), self.pick(&REPOSITORIES));
        let tag = self.pick(&TAGS);
        // Sometimes another repository's digest, which is no secret.
        let source = if self.one_in(8) { self.pick(&REPOSITORIES) } else { repository };
        let push = self.catalog.last_push(source).clone();
        let image = if self.one_in(4) { push.image } else { tag.into() };
        let call = match self.rng.u32(..100) {
            0..30 => Call::GetImageConfig(image),
            30..49 => Call::ResolveDigest(image),
            49..52 => Call::GetAttachment(image),
            52..54 => Call::ListManifests(image),
            54..62 => Call::ResolvePod(image, self.some_sidecars()),
            62..65 => Call::Explain(image),
            65..70 => Call::ListBindings,
            70..80 => Call::ListTags,
            80..85 => Call::SelectTag { by_creation: self.one_in(3) },
            85..89 => Call::ListReferrers(image),
            89..96 => Call::GetArtifact(push.signature),
            96..98 => Call::Invalidate((!self.one_in(3)).then(|| tag.into())),
            _ => Call::WatchImage((!self.one_in(3)).then(|| tag.into())),
        };
        let replica = self.some_replica();
        let token = self.one_in(5).then(|| self.pick(&CALLERS));
        (
            call,
            Terms {
                replica,
                token,
                caller,
                repository,
                architecture,
                max_age,
                max_stale,
                deadline,
            },
        )
    }
}
