//! The hosts and logins of the model, and the bounds that the daemon promises to keep to.

use std::time::Duration;

use fastrand::Rng;

pub const TTL: Duration = Duration::from_secs(60);
pub const MAX_STALE: Duration = Duration::from_secs(300);
pub const SECRET_TTL: Duration = Duration::from_secs(10);
pub const AUTH_TTL: Duration = Duration::from_secs(10);
pub const RENEWAL_RATE: u32 = 10;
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

/// Those of the nodes, the preferred first.
pub const ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];

pub const USERS: [&str; 3] = ["ann", "bob", "cat"];
/// The daemon's own identity, allowed in one namespace.
pub const CLOUD: Login = Login { host: BEARER, user: "cloud", generation: 0 };
pub const CLOUD_NAMESPACE: &str = "blue";
/// What the cloud takes ServiceAccounts for.
pub const ROLES: [&str; 12] =
    ["r0", "r1", "r2", "r3", "r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11"];
pub const ROLE_ANNOTATION: &str = "cloud.test/role";

/// One password of one account. Only the latest generation is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Login {
    pub host: Host,
    pub user: &'static str,
    pub generation: u32,
}

impl Login {
    /// Both an account's UID and its annotation decide who it is in the cloud.
    pub fn of_account(uid: usize, role: usize) -> Self {
        Self { user: ROLES[(uid * 3 + role) % ROLES.len()], ..CLOUD }
    }

    pub fn password(&self) -> String {
        format!("{}/{}", self.host, self.generation)
    }

    pub fn from_pair(pair: &str) -> Option<Self> {
        let (user, password) = pair.split_once(':')?;
        let (host, generation) = password.split_once('/')?;
        Some(Self {
            host: HOSTS.into_iter().find(|known| *known == host)?,
            user: USERS
                .into_iter()
                .chain(ROLES)
                .chain([CLOUD.user])
                .find(|known| *known == user)?,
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
