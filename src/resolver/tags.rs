//! Tag lists, and the tag that a policy picks.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};

use super::{
    Answered, Provenance, Request, Resolver,
    query::{ContentReader, Query, TagsQuery},
};
use crate::{
    credentials::Subject,
    image::{
        Content, ContentSource, Digest, Failure, Image, ImageRef, Index, Need, ReadError, Reason,
        Repository, Selection, Selector, Tags,
        policy::{Choice, Order, Policy},
    },
};

/// Each costs a pull the first time.
const MAX_TAGS_BY_CREATION: usize = 250;
const CONFIG_CONCURRENCY: usize = 8;
/// A list longer than this, in bytes, is matched off the runtime's threads.
const LONG_LIST: usize = 16 << 10;

/// The tag that a policy picked, and its digest.
#[derive(Clone, Debug, PartialEq)]
pub struct Selected {
    pub image: ImageRef,
    pub digest: Digest,
}

/// Asks for a reference's digest, and for those that its index lists. A lone manifest lists none.
#[derive(Clone)]
struct IndexEntries;

impl Query for IndexEntries {
    type Answer = (Digest, Vec<Digest>);

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &ContentReader) -> Result<Self::Answer, ReadError> {
        let digest = reader.digest()?.clone();
        match reader.get(Need::Manifest(digest.clone()))? {
            Content::Index(index) => Ok((digest, listed(&index).cloned().collect())),
            _ => Ok((digest, Vec::new())),
        }
    }
}

/// A `Choice` that owns its tags.
enum Shortlist {
    One(String),
    ByCreation(Order, Vec<String>),
}

pub async fn list_tags(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
) -> Result<Answered<Tags>, Failure> {
    resolver.look_up(request, repository, Subject::Tags, &TagsQuery).await
}

/// `for_configs` bounds the age of the configs that a policy by build time compares.
pub async fn select_tag(
    resolver: &Resolver,
    request: &Request,
    for_configs: &Request,
    repository: &Repository,
    policy: &Arc<Policy>,
) -> Result<Answered<Selected>, Failure> {
    if let Ok(selected) = try_select(resolver, request, for_configs, repository, policy).await? {
        return Ok(selected);
    }
    // The chosen tag was deleted since it was listed, so list again.
    let anew = request.clone().with_max_age(Duration::ZERO);
    try_select(resolver, &anew, for_configs, repository, policy).await?.map_err(|gone| {
        Reason::NoMatchingTag
            .because(format!("the policy picks a tag that is listed but gone: {gone}"))
    })
}

/// The inner error is for a chosen tag that does not exist.
async fn try_select(
    resolver: &Resolver,
    request: &Request,
    for_configs: &Request,
    repository: &Repository,
    policy: &Arc<Policy>,
) -> Result<Result<Answered<Selected>, Failure>, Failure> {
    let mut listed = list_tags(resolver, request, repository).await?;
    let tag = match shortlist(policy.clone(), listed.value.clone(), repository).await? {
        Shortlist::One(tag) => tag,
        Shortlist::ByCreation(order, tags) => {
            let running = policy.running.as_ref();
            let (tag, compared) =
                by_creation(resolver, for_configs, repository, order, tags, running).await?;
            listed = compared.iter().fold(listed, Answered::resting_on);
            tag
        }
    };
    match pin(resolver, request, ImageRef::tagged(repository.clone(), &tag)).await {
        Err(gone) if gone.reason == Reason::ImageNotFound => Ok(Err(gone)),
        pinned => Ok(Ok(pinned?.resting_on(&listed.provenance))),
    }
}

/// The digest of `image`, if it is one of the images in the index that was `chosen`. That index
/// costs a pull, so it is read only if `image` is a lone manifest.
pub async fn digest_within(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
    chosen: &Selected,
) -> Result<Option<Digest>, Failure> {
    let read = async |image: &ImageRef| {
        let subject = Subject::Manifest(image.selector().clone());
        let answered = resolver.look_up(request, image.repository(), subject, &IndexEntries).await;
        answered.map(|answered| answered.value)
    };
    let own = match read(image).await {
        Ok((own, entries)) if entries.is_empty() && own != chosen.digest => own,
        Err(failure) if failure.reason.is_transient() => return Err(failure),
        // A tag that is gone may still have a successor.
        Ok(_) | Err(_) => return Ok(None),
    };
    let (_, entries) = read(&chosen.image).await?;
    Ok(entries.into_iter().find(|entry| *entry == own))
}

pub(super) async fn pin(
    resolver: &Resolver,
    request: &Request,
    image: ImageRef,
) -> Result<Answered<Selected>, Failure> {
    Ok(resolver.registry_digest(request, &image).await?.map(|digest| Selected { image, digest }))
}

/// Images with a build time beat those without. Reproducible builds all have the same time, so
/// of equals the one that is `running` wins, and otherwise the last tag in byte order.
async fn by_creation(
    resolver: &Resolver,
    request: &Request,
    repository: &Repository,
    order: Order,
    tags: Vec<String>,
    running: Option<&ImageRef>,
) -> Result<(String, Vec<Provenance>), Failure> {
    let query = &resolver.nodes().query_for_any();
    let read = |tag: String| async move {
        let subject = Subject::Manifest(Selector::Tag(tag.as_str().into()));
        (resolver.look_up(request, repository, subject, query).await, tag)
    };
    let mut configs = stream::iter(tags).map(read).buffered(CONFIG_CONCURRENCY);
    let (mut best, mut compared, mut withheld) = (None, Vec::new(), None);
    while let Some((result, tag)) = configs.next().await {
        let answered = match result {
            // Deleted since it was listed, or a signature or chart in the same repository.
            Err(failure)
                if matches!(
                    failure.reason,
                    Reason::ImageNotFound | Reason::NotAnImage | Reason::PlatformNotFound
                ) =>
            {
                continue;
            }
            Err(failure)
                if matches!(failure.reason, Reason::ImageBlocked | Reason::CredentialsRejected) =>
            {
                withheld.get_or_insert(failure);
                continue;
            }
            Ok(answered) if !is_runnable(&answered.value.chosen.image) => continue,
            result => result?,
        };
        let created = answered
            .value
            .chosen
            .image
            .summary()
            .created
            .map(|time| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos));
        let score =
            created.map(|nanos| if matches!(order, Order::Ascending) { nanos } else { -nanos });
        let is_running = running.is_some_and(|image| names(image, &tag, &answered.value));
        let score = (score, is_running);
        if best.as_ref().is_none_or(|(best, _)| score >= *best) {
            best = Some((score, tag));
        }
        compared.push(answered.provenance);
    }
    let Some((_, tag)) = best else {
        return Err(withheld.unwrap_or_else(|| no_match(repository)));
    };
    if let Some(withheld) = withheld {
        // It may be the credential that is refused, and not the tag.
        if withheld.reason == Reason::CredentialsRejected {
            let anew = request.clone().with_max_age(Duration::ZERO);
            compared.push(list_tags(resolver, &anew, repository).await?.provenance);
        }
        let warning = format!("a tag that the registry withholds was passed over: {withheld}");
        compared[0].warnings.push(warning);
    }
    Ok((tag, compared))
}

/// Whether `image` has this tag, or is pinned to what the tag names.
fn names(image: &ImageRef, tag: &str, selection: &Selection) -> bool {
    let is_pinned_to_it = match image.selector() {
        Selector::Digest(pinned) => {
            selection.digest.as_ref() == Some(pinned)
                || selection
                    .index
                    .as_deref()
                    .is_some_and(|index| listed(index).any(|one| one == pinned))
        }
        Selector::Tag(_) => false,
    };
    is_pinned_to_it || image.tag() == Some(tag)
}

fn listed(index: &Index) -> impl Iterator<Item = &Digest> {
    index.entries.iter().filter_map(|entry| entry.digest.as_ref().ok())
}

/// Cosign and BuildKit give their attachments an image's config, so the layers decide.
fn is_runnable(image: &Arc<Image>) -> bool {
    let raw = Content::Image(image.clone()).raw();
    !matches!(
        Content::parse(Digest::sha256(&raw), raw),
        Ok(Content::Manifest(manifest)) if !manifest.layers.is_empty() && !manifest.has_file_system()
    )
}

async fn shortlist(
    policy: Arc<Policy>,
    tags: Tags,
    repository: &Repository,
) -> Result<Shortlist, Failure> {
    let is_long = tags.weight() > LONG_LIST;
    let repository = repository.clone();
    let choose = move || {
        let choice = policy.choose(tags.iter());
        let (order, tags) = match choice.map_err(|error| Reason::InvalidRequest.because(error))? {
            Choice::Tag(tag) => return Ok(Shortlist::One(tag.to_owned())),
            Choice::NoMatch => return Err(no_match(&repository)),
            Choice::ByCreation(order, tags) => (order, tags),
        };
        if tags.len() > MAX_TAGS_BY_CREATION {
            return Err(Reason::TooLarge.because(format!(
                "{} tags pass the pattern, over the limit of {MAX_TAGS_BY_CREATION} for a policy by build time; narrow the pattern",
                tags.len()
            )));
        }
        Ok(Shortlist::ByCreation(order, tags.into_iter().map(str::to_owned).collect()))
    };
    if !is_long {
        return choose();
    }
    tokio::task::spawn_blocking(choose).await.unwrap_or_else(|_| Err(Failure::stopping()))
}

fn no_match(repository: &Repository) -> Failure {
    Reason::NoMatchingTag.because(format!("no tag of {repository} matches the policy"))
}
