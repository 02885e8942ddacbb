//! What refers to one digest, at every host that may know.

use std::{collections::HashSet, sync::Arc};

use futures::future::join_all;

use crate::{
    credentials::Subject,
    image::{
        CREATED, Digest, Failure, ImageRef, ReadError, Reason, Referrer, Repository, Selector,
    },
    registry::{Error, Granted, Referrers},
    resolver::{
        Answered, Request, Resolver,
        query::{ContentReader, Query, wrong_kind},
    },
};

/// The referrers of one digest.
pub(super) struct Listing {
    /// One for each host that gave its list.
    lists: Vec<Referrers>,
    /// Why there may be more.
    doubt: Option<Failure>,
}

impl Listing {
    /// One that several hosts have comes once for each.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Referrer> {
        self.lists.iter().flat_map(|list| list.iter())
    }

    /// Each once. Where none says when it was attached, the last to be listed is the newest.
    pub fn newest_first(&self) -> Vec<&Referrer> {
        let mut seen = HashSet::new();
        let distinct = self.iter().rev().filter(|one| seen.insert(&one.manifest.digest));
        let mut all: Vec<&Referrer> = distinct.collect();
        all.sort_by_key(|&one| std::cmp::Reverse(one.manifest.annotations.0.get(CREATED)));
        all
    }

    /// Comes before anything is said to be absent. Fails if a place could not be read.
    pub fn require_whole(&self) -> Result<(), Failure> {
        self.doubt.clone().map_or(Ok(()), Err)
    }
}

#[derive(Clone)]
struct ReferrersQuery;

impl Query for ReferrersQuery {
    type Answer = Referrers;

    fn answer(&self, reader: &ContentReader) -> Result<Referrers, ReadError> {
        let Granted::Referrers(referrers) = reader.granted() else { return Err(wrong_kind()) };
        Ok(referrers.clone())
    }
}

/// `subject` is a list of referrers.
pub(super) async fn list(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
    subject: Subject,
) -> Result<Answered<Listing>, Failure> {
    let target = resolver.target(request, repository, subject)?;
    let last = target.route.endpoints.len().saturating_sub(1);
    if last == 0 {
        return merge(vec![resolver.look_up_at(request, target, &ReferrersQuery).await]);
    }
    let hosts = target.route.endpoints.iter().enumerate();
    let hosts = hosts.filter(|(at, endpoint)| endpoint.capabilities.referrers || *at == last);
    let lists = hosts.map(|(_, endpoint)| {
        resolver.look_up_at(request, target.at_only(endpoint), &ReferrersQuery)
    });
    merge(join_all(Vec::from_iter(lists)).await)
}

/// What all hosts hold, the origin's list being the last. A place that could not be read is a warning.
fn merge(lists: Vec<Result<Answered<Referrers>, Failure>>) -> Result<Answered<Listing>, Failure> {
    let hosts = lists.len();
    let mut read = Vec::new();
    let mut warnings = Vec::new();
    let mut unread: Option<Failure> = None;
    let mut doubt = None;
    for (at, list) in lists.into_iter().enumerate() {
        match list {
            Ok(list) => {
                if let Some(refusal) = list.value.refusal() {
                    let message = format!("some referrers could not be read: {refusal}");
                    doubt = Some(Error::Refused(refusal.clone()).reason().because(&message));
                    warnings.push(message);
                }
                read.push(list);
            }
            Err(failure) => {
                if failure.reason != Reason::ImageNotFound {
                    warnings.push(failure.message.clone());
                    if at + 1 == hosts {
                        doubt = Some(failure.clone());
                    }
                }
                // Any doubt outranks a "no".
                unread = unread.filter(|it| it.reason.is_transient()).or(Some(failure));
            }
        }
    }
    let Some(source) = read.iter().find(|list| !list.value.is_empty()).or(read.last()) else {
        return Err(unread.unwrap_or_else(Failure::stopping));
    };
    let value = Listing { lists: read.iter().map(|list| list.value.clone()).collect(), doubt };
    let answered =
        Answered { value, provenance: source.provenance.clone() }.with_warnings(warnings);
    Ok(read.iter().map(|list| &list.provenance).fold(answered, Answered::resting_on))
}

/// The image's digest, and what refers to that digest itself. An empty `artifact_type` keeps every type.
pub async fn referrers(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    artifact_type: &str,
) -> Result<Answered<(Digest, Arc<[Referrer]>)>, Failure> {
    let (digest, by_tag) = match image.selector() {
        Selector::Digest(digest) => (digest.clone(), None),
        Selector::Tag(_) => {
            let answered = resolver.registry_digest(request, image).await?;
            (answered.value, Some(answered.provenance))
        }
    };
    let qualified = by_tag.as_ref().and_then(|named| named.qualified.as_ref());
    let repository = qualified.unwrap_or(image.repository());
    let mut listed =
        list(resolver, request, repository, Subject::Referrers(digest.clone())).await?;
    let mut seen = HashSet::new();
    let wanted = listed.value.iter().filter(|one| {
        (artifact_type.is_empty() || one.manifest.artifact_type == artifact_type)
            && seen.insert(one.manifest.digest.clone())
    });
    let found: Arc<[_]> = wanted.cloned().collect();
    if found.is_empty() {
        listed.value.require_whole()?;
    }
    if by_tag.is_some() {
        listed.provenance.qualified = qualified.cloned();
    }
    Ok(by_tag.iter().fold(listed, Answered::resting_on).map(|_| (digest, found)))
}
