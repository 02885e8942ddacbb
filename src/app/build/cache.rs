//! From flags to the memory budget, the cache and its tiers.

use std::{fs, path::Path, sync::Arc};

use bytesize::ByteSize;
use tokio::task::JoinSet;

use super::Problems;
use crate::{
    app::config::Config,
    cache::{
        self, Cache,
        replicas::{self, Replicas},
        tier::{
            SealedTier,
            disk::{self, Disk},
            valkey::{self, Valkey},
        },
    },
    support::Secret,
    sync::budget::Budget,
};

const MIN_KEY_BYTES: usize = 32;
const UNLIMITED_CACHE_SIZE: u64 = 64 << 20;
const LARGEST_DEFAULT_CACHE_SIZE: u64 = 512 << 20;

pub fn budget(config: &Config) -> Arc<Budget> {
    Budget::new(memory_limit(config))
}

pub fn memory_limit(config: &Config) -> Option<u64> {
    let from_cgroup = || {
        cgroup_limit(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
    };
    config.cache.memory_limit.map(|limit| limit.as_u64()).or_else(from_cgroup)
}

/// The lowest limit on this process's cgroup or any above it, under version 1 or 2.
fn cgroup_limit(memberships: &str, root: &Path) -> Option<u64> {
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| {
            fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    // Version 1 writes "no limit" as a huge number.
    limits.min().filter(|limit| *limit < 1 << 60)
}

/// The operator's, the folder's, or a random one that lasts as long as the process.
pub fn key(config: &Config, problems: &mut Problems) -> Option<Secret> {
    if let Some(path) = &config.valkey.cache_key_file {
        let key = Secret::new(problems.read("--cache-key-file", path)?);
        let key = (key.expose().len() >= MIN_KEY_BYTES).then_some(key);
        return problems.note("--cache-key-file", key.ok_or("it must hold at least 32 bytes"));
    }
    let mut random = [0; MIN_KEY_BYTES];
    problems.note("cannot make a cache key", aws_lc_rs::rand::fill(&mut random))?;
    let random = Secret::new(random);
    let Some(folder) = &config.cache.cache_dir else { return Some(random) };
    Some(disk::key_in(folder, &random).unwrap_or_else(|error| {
        tracing::warn!(path = %folder.display(), %error, "cannot keep a key in --cache-dir, so nothing will outlast a restart");
        random
    }))
}

pub async fn start(
    config: &Config,
    key: &Secret,
    valkey: Option<valkey::ValkeyUrl>,
    replicas: Option<Arc<Replicas>>,
    budget: Arc<Budget>,
    background: &mut JoinSet<()>,
) -> Arc<Cache> {
    let (mut tiers, retention) = (Vec::new(), config.retention());
    if let Some(folder) = &config.cache.cache_dir {
        let bounds = disk::Bounds { size: config.cache.cache_dir_size.as_u64(), retention };
        let disk = Disk::start(folder, bounds, budget.clone(), background).await;
        tiers.extend(SealedTier::private(disk, key, budget.clone()));
    }
    if let Some(target) = valkey {
        let valkey = Valkey::start(target, config.valkey.valkey_timeout, retention).await;
        tiers.extend(SealedTier::shared(Arc::new(valkey), key, budget.clone()));
    }
    let size = size(config.cache.cache_size, budget.usage().limit);
    if let Some(replicas) = &replicas {
        background.spawn(replicas.clone().run());
    }
    let settings = cache::Settings { size, ttl: config.cache.ttl, retention };
    let cache = Cache::new(settings, tiers, replicas, budget);
    background.spawn(cache.clone().follow_replicas());
    background.spawn(cache.clone().keep_up());
    cache
}

fn size(asked: Option<ByteSize>, limit: Option<u64>) -> u64 {
    match (asked.map(|size| size.as_u64()), limit) {
        (None, None) => UNLIMITED_CACHE_SIZE,
        // At 256 MiB, room for the 30,000 images of the largest cluster.
        (None, Some(limit)) => LARGEST_DEFAULT_CACHE_SIZE.min(limit / 16 * 9),
        (Some(size), Some(limit)) if size > limit / 4 * 3 => {
            let size = ByteSize(limit / 4 * 3);
            tracing::warn!(%size, "--cache-size is cut to three quarters of --memory-limit");
            size.as_u64()
        }
        (Some(size), _) => size,
    }
}

pub fn replicas(config: &Config, key: &Secret, problems: &mut Problems) -> Option<Arc<Replicas>> {
    if config.valkey.replicas.is_empty() {
        return None;
    }
    let settings = replicas::Settings {
        names: config.valkey.replicas.clone(),
        uses_tls: config.callers.tls_cert_file.is_some(),
        ttl: config.cache.ttl,
    };
    problems.note("--replicas", Replicas::new(settings, key))
}

pub fn valkey_target(config: &Config, problems: &mut Problems) -> Option<valkey::ValkeyUrl> {
    let flags = &config.valkey;
    let url = String::from_utf8_lossy(flags.valkey_url.as_ref()?.expose());
    let mut target: valkey::ValkeyUrl = problems.note("--valkey-url", url.parse())?;
    if let Some(path) = &flags.valkey_password_file {
        let password = Secret::new(problems.read("--valkey-password-file", path)?);
        target.password = Some(Secret::new(password.expose().trim_ascii_end()));
    }
    target.roots =
        flags.valkey_ca_file.as_ref().and_then(|path| problems.read("--valkey-ca-file", path));
    Some(target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_parents_counts() {
        let root = tempfile::tempdir().unwrap();
        for (path, limit) in [
            ("pods/memory.max", "1000\n"),
            ("pods/app/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/app/memory.limit_in_bytes", "500\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_limit("0::/pods/app\n", root.path()), Some(1000));
        assert_eq!(cgroup_limit("5:cpu:/pods\n4:memory:/app\n0::/\n", root.path()), Some(500));
        assert_eq!(cgroup_limit("4:memory:/other\n", root.path()), None);
    }
}
