//! Everything outside the daemon.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    accounts::Registries,
    catalog::Catalog,
    cluster::Cluster,
    ledger::Ledger,
    process::{Process, ProcessId},
    settings::{HOSTS, Login, USERS},
    setup::Setup,
    store::{Place, Store},
};

pub struct World {
    seed: u64,
    /// Draws the steps of the history.
    pub rng: Rng,
    pub began: Instant,
    pub setup: Setup,
    pub processes: Vec<Process>,
    pub tiers: HashMap<Place, Store>,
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
            setup: Setup::of(seed),
            processes: Vec::new(),
            tiers: HashMap::new(),
            catalog: Catalog::default(),
            registries: Registries::default(),
            cluster: Cluster::default(),
            ledger: Ledger::default(),
        }
    }

    pub fn new_process(&mut self, replica: usize) -> ProcessId {
        self.processes.push(Process {
            replica,
            killed: None,
            busy_until: HashMap::new(),
            downloads: HashMap::new(),
        });
        self.processes.len() - 1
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
