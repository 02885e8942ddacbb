//! Whether a node, too, would have fallen back to the host that named a tag's digest.
//!
//! Hosts may hold different images under one tag, and a node takes the first that answers it. So a
//! grant from a later host stands only beside a record of what the earlier ones said to this scope.

use super::{Request, failures::Failures};
use crate::{
    cache::{Cache, Fallback, Record},
    credentials::{Access, Candidates, Login, Material, Subject},
    image::{Caveat, CaveatReason, MirrorLogins, Selector},
    registry::Error,
    support::{Key, Moment},
};

/// `None` if the hosts before `access` must be asked first. Otherwise, the answer's caveat.
pub(super) fn fresh(
    cache: &Cache,
    request: &Request,
    candidates: &Candidates,
    access: &Access,
) -> Option<Option<Caveat>> {
    let Some(key) = key(candidates, access) else { return Some(None) };
    let fallback = cache.fallback(&key, access)?;
    let is_fresh = request.is_fresh(fallback.at) && cache.is_valid(access, fallback.at);
    if is_fresh { Some(caveat_of(&fallback)) } else { None }
}

/// The caveat for an answer from `access`, by whatever the hosts before it said last.
pub(super) fn caveat(cache: &Cache, candidates: &Candidates, access: &Access) -> Option<Caveat> {
    match cache.fallback(&key(candidates, access)?, access) {
        Some(fallback) => caveat_of(&fallback),
        None => Some(mirror_unread("it was not asked")),
    }
}

/// Remembers why the hosts before `access` were passed over, if they were asked just now.
pub(super) fn note(cache: &Cache, candidates: &Candidates, access: &Access, failures: &Failures) {
    let Some(key) = key(candidates, access) else { return };
    let asked = || passed_over(candidates, access).filter_map(|one| Some((one, failures.of(one)?)));
    if asked().next().is_none() {
        return;
    }
    // A host that lacks the tag for one login has nothing to give another.
    let lacks_tag = |at| asked().any(|(one, error)| one.shares_place(at) && error.is_missing());
    let unanswered = asked().find(|(one, error)| !lacks_tag(*one) && !is_same_for_node(one, error));
    let unanswered = unanswered.map(|(_, error)| error.to_string().into());
    cache.note_fallback(key, access, Fallback { at: Moment::now(), unanswered });
}

/// Whether an earlier endpoint has the top manifest and then failed, which ends CRI-O's pull of
/// that name.
pub(super) fn is_past_dead_end(
    cache: &Cache,
    request: &Request,
    candidates: &Candidates,
    access: &Access,
    failures: &Failures,
) -> bool {
    let has_top_manifest = |one: &Access| match cache.record(one) {
        Some(Record::Refusal { refusal, .. }) => refusal.is_midway,
        _ => request.fresh_grant(cache, one).is_some(),
    };
    let mut earlier = candidates.iter().take_while(|one| one.grant_key() != access.grant_key());
    earlier.any(|one| {
        !one.shares_place(access)
            && one.repository() == access.repository()
            && failures.contains(one)
            && has_top_manifest(one)
    })
}

/// Whether the candidates for a tag span several hosts, so that their order decides the answer.
pub(super) fn order_matters(candidates: &Candidates) -> bool {
    candidates.iter().any(|access| passed_over(candidates, access).next().is_some())
}

/// The candidates at other hosts that come before `access`. None for a digest, which names one image.
fn passed_over<'a>(
    candidates: &'a Candidates,
    access: &'a Access,
) -> impl Iterator<Item = &'a Access> {
    let is_tag = matches!(access.subject(), Subject::Manifest(Selector::Tag(_)));
    let earlier = candidates.iter().take_while(|one| one.grant_key() != access.grant_key());
    earlier.filter(move |one| is_tag && !one.shares_place(access))
}

/// The same for scopes that would ask the same hosts with the same logins on the way to `access`.
fn key(candidates: &Candidates, access: &Access) -> Option<Key> {
    let earlier: Vec<_> =
        passed_over(candidates, access).flat_map(|one| one.grant_key().0).collect();
    if earlier.is_empty() {
        return None;
    }
    Some(Key::of(&[b"fallback", &earlier, &access.grant_key().0]))
}

/// Whether a node would have met `error` too. It sends the image's logins, and where the pod has
/// none it may have one of its own.
fn is_same_for_node(access: &Access, error: &Error) -> bool {
    match error {
        Error::NoLogin => true,
        Error::Refused(refusal) if refusal.is_block() => true,
        Error::Refused(_) => {
            let is_anonymous =
                matches!(access.credential().material(), Material::Held(Login::Anonymous));
            access.endpoint().logins != MirrorLogins::OwnName && !is_anonymous
        }
        _ => false,
    }
}

fn caveat_of(fallback: &Fallback) -> Option<Caveat> {
    fallback.unanswered.as_deref().map(mirror_unread)
}

fn mirror_unread(cause: &str) -> Caveat {
    CaveatReason::MirrorUnread.because(format!(
        "a node asks another host for this tag first, and may get another image there: {cause}"
    ))
}
