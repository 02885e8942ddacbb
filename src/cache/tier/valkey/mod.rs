//! Valkey as a tier.

mod connection;
mod link;

use std::time::Duration;

pub use connection::ValkeyUrl;
use futures::{FutureExt, TryFutureExt};
use link::Link;
use redis::{Cmd, FromRedisValue, cmd};

use super::{NOTICES_PER_READ, TURN_LENGTH, Tier, TierFuture};

const NOTICES_KEPT: usize = 10_000;
/// More than the daemon ever stores. A longer value is read in part, and so fails its seal.
const MAX_VALUE_BYTES: usize = 17 << 20;
const MAX_NOTICE_BYTES: usize = 16 << 10;

/// Sets a value unless the stored one has a later time: see `seal`.
const SET_IF_NEWER: &str = "
local held = redis.pcall('GETRANGE', KEYS[1], 1, 16)
if (tonumber(held) or 0) > tonumber(string.sub(ARGV[1], 2, 17)) then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1";

const APPEND_NOTICE: &str = "
if redis.call('TYPE', KEYS[1]).ok ~= 'stream' then redis.call('DEL', KEYS[1]) end
redis.call('XADD', KEYS[1], 'MAXLEN', '~', ARGV[3], '*', 'v', ARGV[1])
return redis.call('PEXPIRE', KEYS[1], ARGV[2])";

/// Anyone who may write to Valkey could add a huge entry. It is read as an empty one.
const READ_NOTICES: &str = "
local entries = redis.call('XRANGE', KEYS[1], ARGV[1], '+', 'COUNT', ARGV[2])
for _, entry in ipairs(entries) do
  local value = entry[2][#entry[2]]
  entry[2] = #value <= tonumber(ARGV[3]) and value or ''
end
return entries";

/// The tier that replicas share.
pub struct Valkey {
    link: Link,
    retention_ms: u64,
}

impl Valkey {
    /// Tries to connect once, so that the first look-up can use it. Failing that is no error.
    pub async fn start(target: ValkeyUrl, timeout: Duration, retention: Duration) -> Self {
        let link = Link::new(target, timeout);
        link.connect_if_down().await;
        Self { link, retention_ms: (retention.as_millis() as u64).max(1) }
    }

    fn run<T: FromRedisValue>(&self, command: &mut Cmd) -> TierFuture<'_, T> {
        let command = std::mem::take(command);
        async move { self.link.run(&command).await }.boxed()
    }

    fn store(&self, script: &str, name: &str, value: Vec<u8>) -> TierFuture<'_, ()> {
        let mut command = cmd("EVAL");
        command.arg(script).arg(1).arg(name).arg(value).arg(self.retention_ms).arg(NOTICES_KEPT);
        self.run(&mut command)
    }
}

impl Tier for Valkey {
    fn get<'a>(&'a self, name: &'a str) -> TierFuture<'a, Option<Vec<u8>>> {
        let value = self.run::<Vec<u8>>(cmd("GETRANGE").arg(name).arg(0).arg(MAX_VALUE_BYTES));
        value.map_ok(|value| if value.is_empty() { None } else { Some(value) }).boxed()
    }

    fn put<'a>(&'a self, name: &'a str, value: Vec<u8>) -> TierFuture<'a, ()> {
        self.store(SET_IF_NEWER, name, value)
    }

    fn extend<'a>(&'a self, name: &'a str) -> TierFuture<'a, bool> {
        self.run(cmd("PEXPIRE").arg(name).arg(self.retention_ms))
    }

    fn remove<'a>(&'a self, name: &'a str) -> TierFuture<'a, ()> {
        self.run(cmd("DEL").arg(name))
    }

    fn claim<'a>(&'a self, name: &'a str) -> TierFuture<'a, bool> {
        let length = TURN_LENGTH.as_millis() as u64;
        let set = self.run::<Option<String>>(cmd("SET").arg(&[name, "", "NX", "PX"]).arg(length));
        set.map_ok(|reply| reply.is_some()).boxed()
    }

    fn append<'a>(&'a self, log: &'a str, value: Vec<u8>) -> TierFuture<'a, ()> {
        self.store(APPEND_NOTICE, log, value)
    }

    /// Being polled all the time, this is also what mends the connection.
    fn read_log<'a>(
        &'a self,
        log: &'a str,
        from: &'a str,
    ) -> TierFuture<'a, Vec<(String, Vec<u8>)>> {
        Box::pin(async move {
            self.link.connect_if_down().await;
            let from = if from.is_empty() { "-" } else { from };
            let mut read = cmd("EVAL");
            read.arg(READ_NOTICES).arg(1).arg(log).arg(from);
            self.run(read.arg(NOTICES_PER_READ).arg(MAX_NOTICE_BYTES)).await
        })
    }
}
