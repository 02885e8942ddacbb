//! Who may read what at the registries, and which of them are down.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    catalog::Repository,
    settings::{Host, Login},
};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Unreachable,
    Hangs,
    ServerError,
    RateLimited,
}

pub struct Outage {
    pub fault: Fault,
    pub until: Instant,
    /// One request in this many fails.
    pub one_in: u32,
}

/// It stays valid when its password is revoked, as a signed token does.
#[derive(Clone, Copy)]
pub struct Token {
    pub host: Host,
    pub login: Option<Login>,
    pub repository: Repository,
    pub issued: Instant,
    pub lifetime: Duration,
}

#[derive(Default)]
pub struct Registries {
    generations: HashMap<(Host, &'static str), u32>,
    /// Who may read what at which host. `None` makes it public.
    pub readers: HashSet<(Host, Repository, Option<&'static str>)>,
    pub outages: HashMap<Host, Outage>,
    pub tokens: Vec<Token>,
    /// Tokens numbered below this are void, as after a change of signing key.
    pub first_valid_token: usize,
}

impl Registries {
    pub fn generation(&self, host: Host, user: &'static str) -> u32 {
        self.generations.get(&(host, user)).copied().unwrap_or(0)
    }

    pub fn is_valid(&self, login: Login) -> bool {
        login.generation == self.generation(login.host, login.user)
    }

    pub fn revoke_password(&mut self, host: Host, user: &'static str) {
        *self.generations.entry((host, user)).or_default() += 1;
    }

    pub fn void_tokens(&mut self) {
        self.first_valid_token = self.tokens.len();
    }
}
