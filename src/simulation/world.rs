//! Everything outside the daemon, and the settings that the daemon promises to keep to.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{catalog::Catalog, cluster::Cluster, ledger::Ledger, registries::Registries};

pub const TTL: Duration = Duration::from_secs(60);
pub const MAX_STALE: Duration = Duration::from_secs(300);
pub const SECRET_TTL: Duration = Duration::from_secs(10);
pub const NEGATIVE_TTL: Duration = Duration::from_secs(5);
pub const REGISTRY_TIMEOUT: Duration = Duration::from_secs(1);

pub type Host = &'static str;

/// Hands out tokens, and redirects blobs to storage.
pub const BEARER: Host = "bearer.test";
/// Takes the password with each request, and answers 404 where a login may not read.
pub const BASIC: Host = "basic.test";
/// Mirrors `BEARER` in half of the histories, with accounts and permissions of its own.
pub const MIRROR: Host = "mirror.test";
pub const HOSTS: [Host; 3] = [BEARER, BASIC, MIRROR];

pub const USERS: [&str; 3] = ["ann", "bob", "cat"];
/// The daemon's own identity, lent to one namespace.
pub const CLOUD: Login = Login { host: BEARER, user: "cloud", generation: 0 };
pub const CLOUD_NAMESPACE: &str = "blue";

/// One password of one account. Only the latest generation is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Login {
    pub host: Host,
    pub user: &'static str,
    pub generation: u32,
}

impl Login {
    pub fn password(&self) -> String {
        format!("{}/{}", self.host, self.generation)
    }

    pub fn from_pair(pair: &str) -> Option<Self> {
        let (user, password) = pair.split_once(':')?;
        let (host, generation) = password.split_once('/')?;
        Some(Self {
            host: HOSTS.into_iter().find(|known| *known == host)?,
            user: USERS.into_iter().chain([CLOUD.user]).find(|known| *known == user)?,
            generation: generation.parse().ok()?,
        })
    }
}

pub fn docker_config(logins: &[Login]) -> String {
    let entry = |login @ Login { host, user, .. }: &Login| {
        format!(r#""{host}":{{"username":"{user}","password":"{}"}}"#, login.password())
    };
    format!(r#"{{"auths":{{{}}}}}"#, logins.iter().map(entry).collect::<Vec<_>>().join(","))
}

/// Never zero, so that calls overlap and no two requests of one call share an instant.
pub fn latency(rng: &mut Rng) -> Duration {
    let longest = if rng.u32(..10) == 0 { 400 } else { 20 };
    Duration::from_millis(rng.u64(1..longest))
}

pub struct World {
    seed: u64,
    /// Draws the steps of the history.
    pub rng: Rng,
    pub began: Instant,
    pub catalog: Catalog,
    pub registries: Registries,
    pub cluster: Cluster,
    pub ledger: Ledger,
}

pub type SharedWorld = Arc<Mutex<World>>;

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            rng: Rng::with_seed(seed),
            began: Instant::now(),
            catalog: Catalog::default(),
            registries: Registries::default(),
            cluster: Cluster::default(),
            ledger: Ledger::default(),
        }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    /// Draws the fate of one request. Tokio wakes the tasks of one instant in an order that cannot
    /// be seeded, so a replay must not depend on which of them asks first.
    pub fn luck_of(&self, request: impl Hash) -> Rng {
        let mut hasher = DefaultHasher::new();
        (self.seed, self.began.elapsed(), request).hash(&mut hasher);
        Rng::with_seed(hasher.finish())
    }

    /// A login for most hosts, now and then with a revoked password.
    pub fn some_logins(&mut self) -> Vec<Login> {
        let mut logins = Vec::new();
        for host in HOSTS {
            let user = self.pick(&USERS);
            let behind = u32::from(self.one_in(8));
            let generation = self.registries.generation(host, user).saturating_sub(behind);
            logins.extend((!self.one_in(6)).then_some(Login { host, user, generation }));
        }
        logins
    }
}
