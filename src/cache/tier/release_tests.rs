//! What the daemon of commit 752671b left in Valkey and on disk, read back through the whole cache.
//!
//! With one login to `reg.example/team/app`, it had read the tags `v1`, `v2`, `v3` and `gone`, and
//! been sent `Invalidate` for `v2` and a push event for `v3`. Then it had listed the tags and the
//! referrers of `v1`, and read the one referrer. The fixtures are never written again.

use std::{collections::BTreeMap, fs, io::Read, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{FutureExt, future::ready};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{Event, SealedTier, Tier, TierFuture, disk, seal::time_of};
use crate::{
    cache::{Cache, ContentAddress, Record, Settings, StoredRecord},
    checks::candidates,
    credentials::{Access, Subject},
    image::{Content, Digest, Selector},
    registry::Granted,
    support::{Moment, Secret},
    sync::budget::Budget,
};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);
const INDEX: &str = "sha256:429a95cfa299a40811eab6ad2e42b72551b44352b39a5d833667d0a1393835e0";

fn key() -> Secret {
    Secret::new("0123456789abcdef0123456789abcdef")
}

/// A Valkey's content, with each value in base64.
#[derive(Deserialize)]
struct Dump {
    values: BTreeMap<String, String>,
    logs: BTreeMap<String, Vec<(String, String)>>,
}

struct Dumped(Mutex<Dump>);

fn decode(value: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(value).unwrap()
}

impl Tier for Dumped {
    fn get<'a>(&'a self, name: &'a str) -> TierFuture<'a, Option<Vec<u8>>> {
        ready(Ok(self.0.lock().values.get(name).map(|value| decode(value)))).boxed()
    }

    fn put<'a>(&'a self, name: &'a str, value: Vec<u8>) -> TierFuture<'a, ()> {
        let values = &mut self.0.lock().values;
        if values.get(name).is_none_or(|held| time_of(&decode(held)) <= time_of(&value)) {
            values.insert(name.to_owned(), BASE64_STANDARD.encode(value));
        }
        ready(Ok(())).boxed()
    }

    fn extend<'a>(&'a self, name: &'a str) -> TierFuture<'a, bool> {
        ready(Ok(self.0.lock().values.contains_key(name))).boxed()
    }

    fn remove<'a>(&'a self, name: &'a str) -> TierFuture<'a, ()> {
        self.0.lock().values.remove(name);
        ready(Ok(())).boxed()
    }

    fn read_log<'a>(&'a self, log: &'a str, _: &'a str) -> TierFuture<'a, Vec<(String, Vec<u8>)>> {
        let notices = self.0.lock().logs[log].clone();
        ready(Ok(notices.into_iter().map(|(id, value)| (id, decode(&value))).collect())).boxed()
    }
}

fn valkey() -> SealedTier {
    let dump = fs::read(format!("{FOLDER}/valkey-1-752671b.json")).unwrap();
    let store = Dumped(Mutex::new(serde_json::from_slice(&dump).unwrap()));
    SealedTier::shared(Arc::new(store), &key(), Budget::new(None)).unwrap()
}

fn cache_over(tier: SealedTier) -> Arc<Cache> {
    let settings = Settings { size: 64 << 20, ttl: FOR_EVER, retention: FOR_EVER };
    Cache::new(settings, vec![tier], None, Budget::new(None))
}

fn tag(name: &str) -> Subject {
    Subject::Manifest(Selector::Tag(name.into()))
}

/// The login's access to `subject`, once the cache has read what its tier holds for it.
async fn recover(cache: &Cache, subject: Subject) -> Access {
    let config = r#"{"auths":{"reg.example":{"auth":"dTpw"}}}"#.into();
    let found =
        candidates(config, &key(), Default::default(), "reg.example/team/app", &subject).await;
    cache.recover(&found).await;
    found.iter().next().unwrap().clone()
}

async fn opens_whole(tier: SealedTier) {
    let cache = cache_over(tier);
    let grant_for = async |subject| {
        cache
            .fresh_grant(
                &recover(&cache, subject).await,
                Duration::MAX,
                tokio::time::Instant::now(),
            )
            .unwrap()
    };
    let content = async |grant, address| cache.recover_content(grant, &address).await.unwrap();

    let digest: Digest = INDEX.parse().unwrap();
    let v1 = grant_for(tag("v1")).await;
    assert_eq!(v1.digest(), Some(&digest));
    assert!(cache.has_seen(v1.access()).await);
    let Content::Index(index) = content(&v1, ContentAddress::Manifest(digest.clone())).await else {
        panic!("not an index")
    };
    let child = index.entries[0].digest.clone().unwrap();
    let Content::Image(image) = content(&v1, ContentAddress::Manifest(child.clone())).await else {
        panic!("not an image")
    };
    assert_eq!(image.summary().entrypoint, ["/app"]);
    assert!(child.names(&image.raw_manifest()));
    let config: Digest = image.summary().config_digest.parse().unwrap();
    assert!(config.names(&content(&v1, ContentAddress::Blob(config.clone())).await.raw()));

    let invalidated = recover(&cache, tag("v2")).await;
    assert!(cache.stale_grant(&invalidated, Duration::MAX).is_none());
    let hinted = recover(&cache, tag("v3")).await;
    assert!(
        cache.fresh_grant(&hinted, Duration::MAX, tokio::time::Instant::now()).is_none()
            && cache.stale_grant(&hinted, Duration::MAX).is_some()
    );
    let gone = cache.record(&recover(&cache, tag("gone")).await);
    assert!(matches!(gone, Some(Record::Refusal { refusal, .. }) if refusal.is_missing()));

    let tags = grant_for(Subject::Tags).await;
    assert!(matches!(tags.granted(), Granted::Tags(tags) if tags.iter().eq(["v1", "v2"])));
    let referrers = grant_for(Subject::Referrers(digest)).await;
    let Granted::Referrers(referrers) = referrers.granted() else { panic!("not referrers") };
    let referrer = &referrers[0].manifest;
    assert_eq!(referrer.artifact_type, "application/x.note");
    assert_eq!(referrer.annotations.0["a"], "b");

    let artifact = grant_for(Subject::Manifest(Selector::Digest(referrer.digest.clone()))).await;
    let manifest = content(&artifact, ContentAddress::Manifest(referrer.digest.clone())).await;
    assert!(referrer.digest.names(&manifest.raw()));
    assert_eq!(
        content(&artifact, ContentAddress::Blob(Digest::sha256(b"a note"))).await.raw(),
        "a note"
    );
}

#[tokio::test]
async fn what_752671b_wrote_to_valkey_opens_whole() {
    opens_whole(valkey()).await;

    let events = valkey().next_events(&mut String::new()).await;
    let refusals = events.iter().filter(|event| matches!(event, Event::Refusal(..))).count();
    assert_eq!((refusals, events.len()), (1, 5));
}

#[tokio::test]
async fn what_752671b_wrote_to_disk_opens_whole() {
    let packed = fs::read(format!("{FOLDER}/disk-1-752671b.redb.gz")).unwrap();
    let mut file = Vec::new();
    flate2::read::GzDecoder::new(&*packed).read_to_end(&mut file).unwrap();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("cache-1.redb"), file).unwrap();

    let mut tasks = Default::default();
    let bounds = disk::Bounds { size: 32 << 20, retention: FOR_EVER };
    let disk = disk::Disk::start(folder.path(), bounds, Budget::new(None), &mut tasks).await;
    opens_whole(SealedTier::private(disk, &key(), Budget::new(None)).unwrap()).await;
}

#[tokio::test]
async fn a_grant_from_a_clock_that_runs_ahead_does_not_keep_a_refusal_out() {
    let cache = cache_over(valkey());
    let tier = &cache.tiers[0];
    let granted = recover(&cache, tag("v1")).await.grant_key();
    let refused = recover(&cache, tag("gone")).await.grant_key();
    let mut ahead = Moment::now();
    ahead.wall += Duration::from_secs(3600);
    tier.put_entry(granted, &StoredRecord { at: ahead, ..tier.entry(granted).await.unwrap() })
        .await;
    tier.flush().await;

    let refusal = StoredRecord { at: Moment::now(), ..tier.entry(refused).await.unwrap() };
    tier.put_entry(granted, &refusal).await;
    assert!(tier.entry(granted).await.unwrap().outcome.is_err());
}
