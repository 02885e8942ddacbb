//! A model test of the invariant: a caller gets metadata only if it holds a credential now, and the
//! registry accepted that same credential for that same reference within a bounded time.
//!
//! Random histories drive `api` on a paused clock. The registries, the API server and the
//! tiers are in memory and keep a ledger, and the oracle judges each answer by that ledger alone.
//!
//! `IMGMETA_MODEL_STEPS` sets the length of a run, and `IMGMETA_MODEL_SEED` its first history.

mod accounts;
mod calls;
mod catalog;
mod client;
mod cluster;
mod daemon;
mod history;
mod identity;
mod ledger;
mod oracle;
mod process;
mod registries;
mod settings;
mod setup;
mod store;
mod streams;
mod tier;
mod warming;
mod workloads;
mod world;

use std::{collections::BTreeMap, env};

const DEFAULT_STEPS: u64 = 20_000;
const STEPS_PER_HISTORY: u64 = 2_000;

/// A run in which one of these is rare has proved nothing about it.
const MUST_OCCUR: &[&str] = &[
    "answered GetImageConfig",
    "answered ResolveDigest",
    "answered ResolvePod",
    "answered Explain",
    "answered ListTags",
    "answered SelectTag",
    "answered WatchImage",
    "answered ListReferrers",
    "answered ListManifests",
    "answered GetArtifact",
    "answered GetAttachment",
    "answered Invalidate",
    "answered Pull",
    "streamed blob",
    "token of a ServiceAccount",
    "answered ListBindings",
    "cache Hit",
    "cache Miss",
    "cache Revalidated",
    "cache Stale",
    "credential anonymous",
    "credential secret",
    "credential inline",
    "credential cloud",
    "failed CREDENTIALS_REJECTED",
    "failed IMAGE_NOT_FOUND",
    "failed REGISTRY_UNAVAILABLE",
    "failed RATE_LIMITED",
    "failed CLUSTER_UNAVAILABLE",
    "answer from a mirror",
    "answer from an old Secret",
    "answer with a reused token",
    "answer to a revoked password",
    "refusal of what another could read",
    "cancelled call",
    "answer to a remote caller",
    "failed CALLER_UNKNOWN",
    "failed NAMESPACE_NOT_ALLOWED",
    "private tier gave a value",
    "shared tier gave a value",
    "tier replayed a value",
    "tier swapped a value",
    "log replayed an entry",
    "restart",
    "answer proved before a restart",
    "answer proved by another replica",
    "another replica ended freshness",
    "push event ended freshness",
    "failed OVERLOADED",
    "stale answer in an outage",
    "stale answer from a slow registry",
    "stale answer to a look-up that was shed",
    "download of what was evicted",
    "answer for amd64 among several platforms",
    "answer for arm64 among several platforms",
    "pod with several answers",
];
const STEPS_PER_OCCURRENCE: u64 = 16_000;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn every_answer_traces_to_the_callers_own_credential() {
    let steps = setting("IMGMETA_MODEL_STEPS", DEFAULT_STEPS);
    let first_seed = setting("IMGMETA_MODEL_SEED", 1);
    let mut tally = BTreeMap::<String, u64>::new();
    for seed in (first_seed..).take(steps.div_ceil(STEPS_PER_HISTORY) as usize) {
        let ledger = history::run(seed, STEPS_PER_HISTORY);
        if let Some(violation) = ledger.violations.first() {
            panic!(
                "invariant violated: {violation}\n{:?}\n\
                 replay with IMGMETA_MODEL_SEED={seed} IMGMETA_MODEL_STEPS={STEPS_PER_HISTORY}",
                setup::Setup::of(seed)
            );
        }
        for (event, count) in ledger.tally {
            *tally.entry(event).or_default() += count;
        }
    }
    println!("{steps} steps from seed {first_seed}: {tally:#?}");
    for event in MUST_OCCUR {
        let count = tally.get(*event).copied().unwrap_or(0);
        assert!(count >= steps / STEPS_PER_OCCURRENCE, "\"{event}\" occurred {count} times");
    }
}
