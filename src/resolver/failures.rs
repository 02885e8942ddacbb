//! The candidates that failed, and the one error that they add up to.

use std::time::Duration;

use crate::{
    credentials::{Access, Candidates, ProviderError, Subject},
    image::{Failure, MirrorLogins, Reason, Selector},
    registry::{Error, RetryPolicy},
    support::Key,
};

/// Errors travel in gRPC trailers, which clients cap at about 8 KiB.
const MAX_MESSAGE: usize = 2000;

pub(super) const ONLY_NODE_LOGIN: &str = "CRI-O gives that host no pull secret, only the node's own \
    login: the daemon's --docker-config, or a command's --node-auth-file";

/// The candidates of one look-up that have failed so far, in the order tried.
#[derive(Default)]
pub(super) struct Failures {
    tried: Vec<(Access, Error)>,
    /// The grant keys of those that were tried without waiting out a pause.
    hurried: Vec<Key>,
}

impl Failures {
    pub fn push(&mut self, access: Access, error: Error, retry_policy: RetryPolicy) {
        self.hurried.extend((retry_policy == RetryPolicy::Never).then(|| access.grant_key()));
        self.tried.push((access, error));
    }

    /// Gives another try to those who did not wait out a pause that `fits`. False if there are none.
    pub fn forget_pauses(&mut self, fits: impl Fn(Duration) -> bool) -> bool {
        let before = self.tried.len();
        self.tried.retain(|(access, error)| {
            !(matches!(error, Error::RateLimited { retry_after, .. } if fits(*retry_after))
                && self.hurried.contains(&access.grant_key()))
        });
        self.tried.len() < before
    }

    pub fn contains(&self, access: &Access) -> bool {
        self.of(access).is_some()
    }

    pub fn of(&self, access: &Access) -> Option<&Error> {
        let mut tried = self.tried.iter();
        tried.find(|(tried, _)| tried.grant_key() == access.grant_key()).map(|(_, error)| error)
    }

    /// Forgets credentials that the scope no longer holds.
    pub fn retain(&mut self, held: &Candidates) {
        self.tried
            .retain(|(tried, _)| held.iter().any(|access| access.grant_key() == tried.grant_key()));
    }

    /// Anonymous is tried only when no credential was to be had, as on a node.
    pub fn calls_for(&self, access: &Access) -> bool {
        let mut before = self.tried.iter().filter(|(tried, _)| tried.shares_place(access));
        !access.is_last_resort()
            || before.all(|(_, error)| matches!(error, Error::NoLogin | Error::Provider(_)))
    }

    /// The hosts that timed out.
    pub fn silent_hosts(&self) -> Vec<String> {
        let silent = self.tried.iter().filter(|(_, error)| matches!(error, Error::Timeout { .. }));
        silent.map(|(access, _)| access.host().to_owned()).collect()
    }

    pub fn is_all_outages(&self) -> bool {
        self.tried.iter().all(|(_, error)| error.allows_stale())
    }

    /// A plugin cannot say why it failed, so its failure counts as an outage while the registry has one.
    pub fn met_outage(&self, access: &Access) -> bool {
        let has_exited = |error: &Error| matches!(error, Error::Provider(ProviderError::Exited(_)));
        let mut at_host = self.tried.iter().filter(|(tried, _)| tried.host() == access.host());
        self.met(access, Error::allows_stale)
            || (self.met(access, has_exited)
                && at_host.any(|(_, error)| error.is_registry_outage()))
    }

    pub fn met_mismatch(&self, access: &Access) -> bool {
        self.met(access, |error| matches!(error, Error::DigestMismatch(_)))
    }

    fn met(&self, access: &Access, is_meant: impl Fn(&Error) -> bool) -> bool {
        self.tried
            .iter()
            .any(|(tried, error)| tried.grant_key() == access.grant_key() && is_meant(error))
    }

    /// A provider without a login or a mirror without the image is routine, and no warning.
    pub fn warnings(&self) -> Vec<String> {
        let is_routine = |access: &Access, error: &Error| {
            matches!(error, Error::NoLogin) || (error.is_missing() && is_stand_in(access))
        };
        self.tried
            .iter()
            .filter(|(access, error)| !is_routine(access, error))
            .map(describe)
            .collect()
    }

    /// Any doubt outranks a "no": a candidate that met an outage might have succeeded.
    pub fn failure(&self, candidates: &Candidates) -> Failure {
        let upstream = candidates.iter().last().map(Access::place_key);
        let weight = |(access, error): &&(Access, Error)| match error {
            Error::NoLogin => Weight::Aside,
            _ if access.endpoint().obstacle.is_some() => Weight::Aside,
            Error::Refused(_) if Some(access.place_key()) != upstream => Weight::Aside,
            Error::Refused(refusal) if refusal.is_block() => Weight::Blocked,
            Error::Refused(_) if error.is_missing() => Weight::Missing,
            Error::Refused(_) => Weight::Refused,
            Error::Provider(_) => Weight::Provider,
            _ if error.reason().is_transient() => Weight::Outage,
            _ => Weight::Fault,
        };
        let (weightiest, unreadable) =
            (self.tried.iter().max_by_key(weight), &candidates.keyring().unreadable);
        let cause = match (weightiest, unreadable) {
            (Some(entry), unreadable)
                if unreadable.is_none() || weight(&entry) >= Weight::Fault =>
            {
                Failure::from(&entry.1)
            }
            (_, Some(unreadable)) => unreadable.clone(),
            (_, None) => Reason::CredentialsRejected.because(""),
        };
        let attempts = self.tried.iter().map(describe);
        let details: Vec<_> =
            attempts.chain(candidates.keyring().warnings.iter().cloned()).collect();
        let what = candidates.iter().next().map(subject).unwrap_or_default();
        let mut message = match cause.reason {
            Reason::ImageNotFound => format!("{what} was not found: {}", details.join("; ")),
            _ => format!("cannot read {what}: {}", details.join("; ")),
        };
        if message.len() > MAX_MESSAGE {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE));
            message.push_str("... (Explain lists all)");
        }
        Failure { message, ..cause }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    Aside,
    Refused,
    Missing,
    Blocked,
    Provider,
    Fault,
    Outage,
}

/// Whether it is for a mirror, or for one of the names that a short one may stand for.
fn is_stand_in(access: &Access) -> bool {
    access.mirror().is_some() || access.renamed().is_some()
}

fn describe((access, error): &(Access, Error)) -> String {
    let (endpoint, origin) = (access.endpoint(), &access.credential().origin);
    let mut text = format!("{origin}: {error}");
    if let Some(name) = access.renamed() {
        text = format!("{text} for {name}");
    }
    let wants_login =
        matches!(error, Error::Refused(refusal) if matches!(refusal.status, 401 | 403));
    if wants_login && endpoint.logins == MirrorLogins::Node {
        text = format!("{text} ({ONLY_NODE_LOGIN})");
    }
    text
}

fn subject(access: &Access) -> String {
    let repository = access.repository();
    match access.subject() {
        Subject::Manifest(Selector::Tag(tag)) => format!("{repository}:{tag}"),
        Subject::Manifest(Selector::Digest(digest)) => format!("{repository}@{digest}"),
        Subject::Layer(digest) => format!("the layer {digest} of {repository}"),
        Subject::Tags => format!("the tag list of {repository}"),
        Subject::Referrers(digest) => format!("the referrers of {repository}@{digest}"),
        Subject::Detached(digest) => format!("the referrers of {digest} in {repository}"),
    }
}
