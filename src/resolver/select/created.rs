//! Ranks tags by the build times in their configs.

use futures::{StreamExt, stream};

use super::{Contender, TagSearch, is_withheld, offer::is_runnable};
use crate::{
    credentials::Subject,
    image::{
        Failure, ImageRef, Reason, Selection, Selector,
        policy::{MAX_CANDIDATES, Order},
    },
    resolver::{Answered, Request, Resolver, tags::listed},
};

const CONFIG_CONCURRENCY: usize = 8;

/// Images with a build time beat those without. Reproducible builds all have the same time, so
/// of equals the one in use wins, and otherwise the last tag in byte order. Also tells whether the
/// registry refused a tag.
pub(super) async fn rank(
    resolver: &Resolver,
    request: &Request,
    search: &TagSearch,
    order: Order,
    mut list: Answered<Vec<String>>,
) -> Result<(Answered<Vec<Contender>>, bool), Failure> {
    let query = &resolver.nodes().query_for_any();
    let read = |tag: String| async move {
        let subject = Subject::Manifest(Selector::Tag(tag.as_str().into()));
        (resolver.look_up(request, &search.repository, subject, query).await, tag)
    };
    let tags = std::mem::take(&mut list.value);
    let mut configs = stream::iter(tags).map(read).buffered(CONFIG_CONCURRENCY);
    let mut scored = Vec::new();
    let mut withheld = None;
    let mut has_met_refusal = false;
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
            Err(failure) if is_withheld(&failure) => {
                has_met_refusal |= failure.reason == Reason::CredentialsRejected;
                withheld.get_or_insert(failure);
                continue;
            }
            Ok(answered) if !is_runnable(&answered.value.chosen.image) => continue,
            result => result?,
        };
        let created = answered.value.chosen.image.summary().created;
        let nanos =
            created.map(|time| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos));
        let score = nanos.map(|nanos| if order == Order::Ascending { nanos } else { -nanos });
        let running = search.policy.running();
        let has_running_tag = running.and_then(ImageRef::tag) == Some(&*tag);
        let is_pinned = running.is_some_and(|image| is_pinned_within(image, &answered.value));
        scored.push((score, has_running_tag, is_pinned, tag));
        list = list.resting_on(&answered.provenance);
    }
    if let Some(withheld) = withheld {
        if scored.is_empty() {
            return Err(withheld);
        }
        let warning = format!("a tag that the registry withholds was passed over: {withheld}");
        list.provenance.warnings.push(warning);
    }
    scored.sort_unstable();
    let best = scored.into_iter().rev().take(MAX_CANDIDATES);
    let contenders = best.map(|(.., tag)| Contender { tag, is_excluded: false }).collect();
    Ok((list.map(|_| contenders), has_met_refusal))
}

/// Whether `image` is pinned to what was read, or to one of its platforms.
fn is_pinned_within(image: &ImageRef, selection: &Selection) -> bool {
    let Selector::Digest(pinned) = image.selector() else { return false };
    selection.digest.as_ref() == Some(pinned)
        || selection.index.as_deref().is_some_and(|index| listed(index).any(|one| one == pinned))
}
