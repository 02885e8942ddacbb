//! `tests/formats` holds entries as each version writes them. They are never regenerated: every
//! later release must find and open them.

use std::{fs, io::Read};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;

use super::*;
use crate::{
    cache::{Extent, InvalidationKind},
    checks::candidates,
    credentials::{Access, Subject},
    image::{Digest, Discovery, Repository, Selector},
    registry::Granted,
};

const PROVED_AT: u64 = 1_790_000_000_000_000;
const CONFIG: &str = r#"{"os":"linux","architecture":"amd64","config":{"Entrypoint":["/app"]}}"#;

fn key() -> Secret {
    Secret::new("0123456789abcdef0123456789abcdef")
}

fn repository() -> Repository {
    "reg.example/team/app".parse().unwrap()
}

fn manifest() -> String {
    format!(
        r#"{{"config":{{"digest":"{}","size":{}}}}}"#,
        Digest::sha256(CONFIG.as_bytes()),
        CONFIG.len()
    )
}

fn digest() -> Digest {
    Digest::sha256(manifest().as_bytes())
}

async fn access(subject: Subject) -> Access {
    let config = r#"{"auths":{"reg.example":{"auth":"dTpw"}}}"#.into();
    let found =
        candidates(config, &key(), Default::default(), repository().as_str(), &subject).await;
    found.iter().next().unwrap().clone()
}

async fn tagged(tag: &str) -> Access {
    access(Subject::Manifest(Selector::Tag(tag.into()))).await
}

fn stored(key_of_entry: Key) -> (Moment, Vec<u8>) {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/valkey-1.json");
    let entries: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let seal = Seal::new(&key()).unwrap();
    let name = seal.name(key_of_entry);
    let value =
        BASE64_STANDARD.decode(entries[&name].as_str().expect("the name has changed")).unwrap();
    let (micros, payload) = seal.open(&name, &value).unwrap();
    assert_eq!(micros, PROVED_AT);
    (Moment::from_micros(micros).unwrap(), payload)
}

fn stored_record(access: &Access) -> StoredRecord {
    let (at, payload) = stored(access.grant_key());
    payload::decode_entry(&payload, at).unwrap()
}

#[tokio::test]
async fn records_of_version_1_open() {
    let granted = |entry: StoredRecord| entry.outcome.unwrap();
    assert_eq!(granted(stored_record(&tagged("v1").await)), Granted::Digest(digest()));

    let Granted::Tags(tags) = granted(stored_record(&access(Subject::Tags).await)) else {
        panic!("not tags")
    };
    assert_eq!(tags.iter().collect::<Vec<_>>(), ["v1", "v2"]);

    let referrers = granted(stored_record(&access(Subject::Referrers(digest())).await));
    let Granted::Referrers(referrers) = referrers else { panic!("not referrers") };
    assert_eq!(
        (referrers[0].discovery, referrers[0].manifest.artifact_type.as_str()),
        (Discovery::CosignTag, "sig")
    );
    assert_eq!(referrers[0].manifest.annotations.0["a"], "b");

    let refused = stored_record(&tagged("gone").await);
    assert!(refused.outcome.unwrap_err().is_missing());
}

#[tokio::test]
async fn content_floors_and_notices_of_version_1_open() {
    let (access, address) = (tagged("v1").await, ContentAddress::Manifest(digest()));
    let content = payload::decode_content(stored(address.key(&access)).1, &address);
    let Some(Content::Image(image)) = content else { panic!("not an image") };
    assert_eq!(
        (image.summary().entrypoint, image.raw_config()),
        (vec!["/app".to_owned()], CONFIG.into())
    );

    let invalidation =
        Invalidation::of(InvalidationKind::Invalidated, &Extent::Repository(repository()))[0].key();
    assert!(stored(invalidation).1.is_empty());
    let notice = serde_json::from_slice(&stored(notices_key()).1).unwrap();
    assert!(matches!(notice, Notice::Invalidation(it) if it.key() == invalidation));
}

#[test]
fn a_value_opens_only_under_its_own_name_time_and_key() {
    let seal = Seal::new(&key()).unwrap();
    let value = seal.close("a", PROVED_AT, b"payload".to_vec()).unwrap();
    assert_eq!(seal.open("a", &value), Some((PROVED_AT, b"payload".to_vec())));
    assert_eq!(seal.open("b", &value), None);
    assert_eq!(Seal::new(&Secret::new("another")).unwrap().open("a", &value), None);
    for position in 0..value.len() {
        let mut altered = value.clone();
        altered[position] ^= 1;
        assert_eq!(seal.open("a", &altered), None, "byte {position}");
        assert_eq!(seal.open("a", &value[..position]), None, "{position} bytes");
    }
}

async fn disk_in(
    folder: &std::path::Path,
    budget: Arc<Budget>,
    tasks: &mut tokio::task::JoinSet<()>,
) -> SealedTier {
    let for_ever = Duration::from_secs(u32::MAX.into());
    let bounds = disk::Bounds { size: 32 << 20, retention: for_ever };
    let disk = disk::Disk::start(folder, bounds, budget.clone(), tasks).await;
    SealedTier::private(disk, &disk::key_in(folder, &key()).unwrap(), budget).unwrap()
}

#[tokio::test]
async fn a_folder_of_version_1_opens() {
    let (folder, mut tasks, mut file) =
        (tempfile::tempdir().unwrap(), Default::default(), Vec::new());
    let packed =
        fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/disk-1.redb.gz")).unwrap();
    flate2::read::GzDecoder::new(&*packed).read_to_end(&mut file).unwrap();
    fs::write(folder.path().join("cache-1.redb"), file).unwrap();
    fs::write(folder.path().join("key"), key().expose()).unwrap();
    let tier = disk_in(folder.path(), Budget::new(None), &mut tasks).await;

    let outcome = async |access: Access| tier.entry(access.grant_key()).await.unwrap().outcome;
    assert_eq!(outcome(tagged("v1").await).await.unwrap(), Granted::Digest(digest()));
    assert!(outcome(tagged("gone").await).await.unwrap_err().is_missing());
    assert!(matches!(outcome(access(Subject::Tags).await).await, Ok(Granted::Tags(_))));
    let (access, address) = (tagged("v1").await, ContentAddress::Manifest(digest()));
    let content = tier.content(address.key(&access), &address).await;
    assert!(matches!(content, Some(Content::Image(image)) if image.raw_config() == CONFIG));
    let invalidation =
        Invalidation::of(InvalidationKind::Hinted, &Extent::Repository(repository()))[0].key();
    assert_eq!(tier.invalidation(invalidation).await.unwrap().unwrap().micros(), PROVED_AT);
    assert!(tier.has_hint(access.hint_key()).await);
}

#[tokio::test]
async fn only_what_ends_access_waits_for_the_disk() {
    let (folder, mut tasks) = (tempfile::tempdir().unwrap(), Default::default());
    let tier = disk_in(folder.path(), Budget::new(None), &mut tasks).await;
    let (granted, refused) = (tagged("v1").await, tagged("gone").await);
    let invalidation =
        Invalidation::of(InvalidationKind::Invalidated, &Extent::Repository(repository()))
            .remove(0);

    // The writer shares this thread, so it commits nothing until the test waits.
    let grant = stored_record(&granted);
    assert!(tier.put_entry(granted.grant_key(), &grant).now_or_never().is_some());
    assert!(tier.put_hint(granted.hint_key(), true).now_or_never().is_some());
    assert!(tier.put_invalidation(&invalidation, Moment::now()).now_or_never().is_none());
    tier.put_entry(refused.grant_key(), &stored_record(&refused)).await;
    for access in [refused, granted] {
        assert!(tier.entry(access.grant_key()).await.is_some());
    }
}

#[test]
fn the_folders_key_alone_opens_nothing() {
    let (seal, own) = (Seal::new(&key()).unwrap(), Key::of(&[b"own"]));
    let value = seal.close_for(own, PROVED_AT, b"payload".to_vec()).unwrap();
    assert_eq!(seal.open_for(own, &value), Some((PROVED_AT, b"payload".to_vec())));
    assert_eq!(seal.open_for(Key::of(&[b"another"]), &value), None);
    assert_eq!((seal.open(&seal.name(own), &value), seal.open("", &value)), (None, None));
}

#[tokio::test]
async fn an_entry_from_a_clock_that_runs_ahead_is_a_miss_and_stays() {
    let (folder, mut tasks) = (tempfile::tempdir().unwrap(), Default::default());
    let disk = disk_in(folder.path(), Budget::new(None), &mut tasks).await;
    let tier = SealedTier::shared(disk.store, &key(), disk.budget).unwrap();
    let (access, mut ahead) = (tagged("v1").await, Moment::now());
    ahead.wall += Duration::from_secs(3600);
    tier.put_entry(access.grant_key(), &StoredRecord { at: ahead, ..stored_record(&access) }).await;
    tier.flush().await;

    assert!(tier.entry(access.grant_key()).await.is_none());
    assert!(tier.store.get(&tier.seal.name(access.grant_key())).await.unwrap().is_some());
}

#[tokio::test]
async fn a_large_value_is_a_miss_while_memory_is_short_and_a_small_one_is_not() {
    let (folder, mut tasks) = (tempfile::tempdir().unwrap(), Default::default());
    let budget = Budget::measured_by(Some(256 << 20), || None);
    let tier = disk_in(folder.path(), budget.clone(), &mut tasks).await;
    let store = async |data: Vec<u8>| {
        let (key, address) = (Key::of(&[&data]), ContentAddress::Blob(Digest::sha256(&data)));
        tier.put_content(key, &Content::Blob(data.into()), true).await;
        (key, address)
    };
    let noise = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
    let all = [store(vec![0; 100]).await, store(vec![0; 1 << 20]).await, store(noise).await];
    tier.flush().await;
    let found = async || {
        let reads = all.iter().map(async |(key, at)| tier.content(*key, at).await.is_some());
        futures::future::join_all(reads).await
    };

    let mut others = budget.account(crate::sync::budget::Tenant::of("others"));
    others.record(256 << 20);
    assert_eq!(found().await, [true, false, false]);
    drop(others);
    assert_eq!(found().await, [true; 3]);
}
