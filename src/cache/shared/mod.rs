//! The Valkey tier. The store is untrusted: names are keyed hashes, values are sealed, and any
//! failure is a miss.

mod connection;
mod link;
mod payload;
mod seal;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

pub use connection::Target;
use link::{Link, Unavailable};
use payload::Notice;
use redis::cmd;
use seal::Seal;
use tokio::time::{Instant, sleep};

use super::{Address, Record};
use crate::{clock::Moment, image::Content, key::Key, metrics, registry::Refusal, secret::Secret};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const NOTICES_KEPT: usize = 10_000;
const NOTICES_PER_POLL: usize = 500;
/// A replica that dies while warming holds up that image no longer than this.
const TURN_LENGTH: Duration = Duration::from_secs(15);
const TURN_POLL_INTERVAL: Duration = Duration::from_millis(50);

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

pub enum Event {
    Refusal(Key, Record),
    Floor(Key, Moment),
}

pub struct Shared {
    link: Arc<Link>,
    seal: Seal,
    retention_ms: u64,
    notices: String,
}

/// One replica's exclusive time with an image. Ends on drop.
pub struct Turn {
    link: Arc<Link>,
    name: String,
}

impl Shared {
    /// Tries to connect once, so that the first look-up can use it. Failing that is no error.
    pub async fn start(
        target: Target,
        key: &Secret,
        timeout: Duration,
        retention: Duration,
    ) -> Option<Self> {
        let seal = Seal::new(key)?;
        let link = Arc::new(Link::new(target, timeout));
        link.connect_if_down().await;
        let notices = seal.name(notices_key());
        Some(Self { link, seal, retention_ms: (retention.as_millis() as u64).max(1), notices })
    }

    pub(super) async fn record(&self, key: Key) -> Option<Record> {
        self.get(key, |at, payload| payload::decode_record(&payload, at)).await.ok()?
    }

    pub(super) async fn put_record(&self, key: Key, record: &Record) {
        self.set_if_newer(key, record.at(), payload::encode_record(record)).await;
        if let Record::Refusal { refusal, at } = record {
            self.announce(&Notice::Refusal { key: key.0, refusal: Refusal::clone(refusal) }, *at)
                .await;
        }
    }

    pub(super) async fn floor(&self, key: Key) -> Result<Option<Moment>, Unavailable> {
        self.get(key, |at, _| Some(at)).await
    }

    pub(super) async fn put_floor(&self, key: Key, at: Moment) {
        self.set_if_newer(key, at, Vec::new()).await;
        self.announce(&Notice::Floor { key: key.0 }, at).await;
    }

    pub(super) async fn content(&self, key: Key, address: &Address) -> Option<Content> {
        self.get(key, |_, payload| payload::decode_content(payload, address)).await.ok()?
    }

    /// Content never changes, so it is sent only if it is `new` here or gone from there.
    pub(super) async fn put_content(&self, key: Key, content: &Content, is_new: bool) {
        let extend = cmd("PEXPIRE").arg(self.seal.name(key)).arg(self.retention_ms).clone();
        if is_new || matches!(self.link.run(&extend).await, Ok(false)) {
            self.set_if_newer(key, Moment::now(), payload::encode_content(content)).await;
        }
    }

    pub(super) async fn has_hint(&self, key: Key) -> bool {
        matches!(self.get(key, |_, _| Some(())).await, Ok(Some(())))
    }

    pub(super) async fn put_hint(&self, key: Key) {
        self.set_if_newer(key, Moment::now(), Vec::new()).await;
    }

    /// `None` if Valkey is away or the turn never comes: then this replica goes ahead anyway.
    pub(super) async fn take_turn(&self, key: Key) -> Option<Turn> {
        let name = self.seal.name(key);
        let claim = cmd("SET")
            .arg(&name)
            .arg("")
            .arg("NX")
            .arg("PX")
            .arg(TURN_LENGTH.as_millis() as u64)
            .clone();
        let give_up_at = Instant::now() + TURN_LENGTH;
        while Instant::now() < give_up_at {
            if self.link.run::<Option<String>>(&claim).await.ok()?.is_some() {
                return Some(Turn { link: self.link.clone(), name });
            }
            sleep(TURN_POLL_INTERVAL).await;
        }
        None
    }

    /// Polls a stream rather than subscribing, so that nothing is lost across a reconnection.
    pub(super) async fn follow(&self, apply: impl Fn(Event)) {
        let mut after = "-".to_owned();
        loop {
            self.link.connect_if_down().await;
            let read = cmd("XRANGE")
                .arg(&self.notices)
                .arg(&after)
                .arg("+")
                .arg("COUNT")
                .arg(NOTICES_PER_POLL)
                .clone();
            let entries: Vec<(String, Vec<Vec<u8>>)> =
                self.link.run(&read).await.unwrap_or_default();
            let is_caught_up = entries.len() < NOTICES_PER_POLL;
            for (id, fields) in entries {
                after = format!("({id}");
                match fields.last().and_then(|value| self.open_notice(value)) {
                    Some(event) => apply(event),
                    None => metrics::shared_operation("rejected"),
                }
            }
            if is_caught_up {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    fn open_notice(&self, value: &[u8]) -> Option<Event> {
        let (micros, payload) = self.seal.open(&self.notices, value)?;
        // A refusal from a replica whose clock runs ahead is still a refusal.
        let at = Moment::from_micros(micros).unwrap_or_else(Moment::now);
        Some(match serde_json::from_slice(&payload).ok()? {
            Notice::Refusal { key, refusal } => {
                Event::Refusal(Key(key), Record::new(Err(refusal), at))
            }
            Notice::Floor { key } => Event::Floor(Key(key), at),
        })
    }

    async fn announce(&self, notice: &Notice, at: Moment) {
        self.store(APPEND_NOTICE, &self.notices, at, payload::json(notice)).await;
    }

    async fn set_if_newer(&self, key: Key, at: Moment, payload: Vec<u8>) {
        self.store(SET_IF_NEWER, &self.seal.name(key), at, payload).await;
    }

    async fn store(&self, script: &str, name: &str, at: Moment, payload: Vec<u8>) {
        let Some(value) = self.seal.close(name, at.micros(), payload) else { return };
        let mut command = cmd("EVAL");
        command.arg(script).arg(1).arg(name).arg(value).arg(self.retention_ms).arg(NOTICES_KEPT);
        if self.link.run::<i64>(&command).await.is_ok() {
            metrics::shared_operation("stored");
        }
    }

    async fn get<T>(
        &self,
        key: Key,
        decode: impl FnOnce(Moment, Vec<u8>) -> Option<T>,
    ) -> Result<Option<T>, Unavailable> {
        let name = self.seal.name(key);
        let Some(value) = self.link.run::<Option<Vec<u8>>>(cmd("GET").arg(&name)).await? else {
            metrics::shared_operation("miss");
            return Ok(None);
        };
        let opened = self
            .seal
            .open(&name, &value)
            .and_then(|(micros, payload)| decode(Moment::from_micros(micros)?, payload));
        metrics::shared_operation(if opened.is_some() { "hit" } else { "rejected" });
        if opened.is_none() {
            // Left there with a time in the future, it would keep out every honest write.
            _ = self.link.run::<i64>(cmd("DEL").arg(&name)).await;
        }
        Ok(opened)
    }
}

fn notices_key() -> Key {
    Key::of(&[b"notices"])
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (link, release) = (self.link.clone(), cmd("DEL").arg(&self.name).clone());
        tokio::spawn(async move { link.run::<i64>(&release).await });
    }
}
