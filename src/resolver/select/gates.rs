//! What a candidate must pass before an image moves to it, the cheapest check first.
//!
//! Only a definite answer passes a tag over. An outage fails the search, or it would lead to an
//! older tag.

use std::sync::Arc;

use super::{
    Contender, TagSearch,
    age::{TagAge, TagHistory},
    is_withheld,
    offer::{Offer, is_runnable},
};
use crate::{
    image::{
        ConfigQuery, Failure, ImageRef, ImageView, Platform, Reason, Selector, Tags, platform_list,
    },
    resolver::{Answered, Request, Resolver, Selected, tags::pin, verify_by_policy},
};

/// A candidate that passed every gate.
#[derive(Clone, Debug)]
pub struct Eligible {
    pub selected: Selected,
    /// Set where a minimum age was applied to it.
    pub age: Option<TagAge>,
}

/// A candidate that did not.
#[derive(Clone, Debug)]
pub struct PassedOver {
    pub tag: String,
    pub gate: Gate,
    pub cause: Failure,
}

impl PassedOver {
    pub(super) fn is_excluded(&self) -> bool {
        self.gate == Gate::Exclusion
    }
}

/// One check on a candidate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Exclusion,
    Pull,
    Platforms,
    Age,
    Signature,
}

impl Gate {
    /// The API's stable name for failing it.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Exclusion => "EXCLUDED",
            Self::Pull => "NOT_PULLABLE",
            Self::Platforms => "PLATFORM_MISSING",
            Self::Age => "TOO_NEW",
            Self::Signature => "NOT_SIGNED",
        }
    }

    fn closed(self, message: impl ToString) -> Halt {
        Halt::Closed(self, Reason::NoMatchingTag.because(message))
    }
}

/// Why the checks on a candidate ended early.
enum Halt {
    Closed(Gate, Failure),
    /// Nothing was learnt of it.
    Failed(Failure),
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        match failure.reason {
            Reason::PlatformNotFound => Self::Closed(Gate::Platforms, failure),
            Reason::ImageNotFound | Reason::NotAnImage => Self::Closed(Gate::Pull, failure),
            _ if is_withheld(&failure) => Self::Closed(Gate::Pull, failure),
            _ => Self::Failed(failure),
        }
    }
}

/// What the image in use demands of its successor.
#[derive(Clone)]
enum Baseline {
    /// There is none, or it is an artifact such as a chart. Any manifest will do.
    Anything,
    /// An image that runs on each of these, and on some node in any case.
    Image(Arc<[Platform]>),
}

/// Judges the candidates of one search.
pub(super) struct Gates<'a> {
    resolver: &'a Resolver,
    request: Request,
    for_running: &'a Request,
    search: &'a TagSearch,
    /// The nodes that the pod may land on.
    query: ConfigQuery,
    /// Only under a minimum age.
    history: Option<TagHistory<'a>>,
    /// Read when the first candidate needs it.
    baseline: Option<Baseline>,
    /// Set if a gate could not be applied in full.
    pub warning: Option<String>,
}

impl<'a> Gates<'a> {
    pub fn new(
        resolver: &'a Resolver,
        request: &Request,
        for_running: &'a Request,
        search: &'a TagSearch,
        tags: Option<Tags>,
    ) -> Self {
        let history = if search.policy.min_age.is_zero() {
            None
        } else {
            Some(TagHistory::open(&resolver.cache, request, &search.repository, tags))
        };
        Self {
            resolver,
            // A static entry says nothing of what the registry holds.
            request: Request { takes_static: false, ..request.clone() },
            for_running,
            search,
            query: resolver.query_for(&search.placement),
            history,
            baseline: None,
            warning: None,
        }
    }

    /// The outer error ends the search.
    pub async fn judge(
        &mut self,
        contender: &Contender,
    ) -> Result<Result<Answered<Eligible>, PassedOver>, Failure> {
        match self.check(contender).await {
            Ok(eligible) => Ok(Ok(eligible)),
            Err(Halt::Closed(gate, cause)) => {
                Ok(Err(PassedOver { tag: contender.tag.clone(), gate, cause }))
            }
            Err(Halt::Failed(failure)) => Err(failure),
        }
    }

    async fn check(&mut self, contender: &Contender) -> Result<Answered<Eligible>, Halt> {
        if contender.is_excluded {
            return Err(Gate::Exclusion.closed("it is on the exclusion list"));
        }
        let image = ImageRef::tagged(self.search.repository.clone(), &contender.tag);
        if let Some(kept) = Box::pin(self.in_use(&image)).await? {
            return Ok(kept.map(|selected| Eligible { selected, age: None }));
        }
        let baseline = Box::pin(self.baseline()).await.map_err(Halt::Failed)?;
        if let Baseline::Image(required) = &baseline {
            Box::pin(self.check_offer(&image, required)).await?;
        }
        let pinned = Box::pin(pin(self.resolver, &self.request, image.clone())).await?;
        let age = Box::pin(self.check_age(&pinned.value)).await?;
        if let Baseline::Image(required) = &baseline {
            Box::pin(self.check_images(&image, required)).await?;
        }
        Box::pin(self.check_signature(&pinned.value)).await?;
        Ok(pinned.map(|selected| Eligible { selected, age }))
    }

    /// The image in use, if that is what `image` names. It has no gate to pass.
    async fn in_use(&self, image: &ImageRef) -> Result<Option<Answered<Selected>>, Failure> {
        let running = self.search.policy.running().filter(|running| running.tag() == image.tag());
        let Some(running) = running else { return Ok(None) };
        let named = pin(self.resolver, &self.request, image.clone()).await?;
        if let Some(history) = &self.history {
            history.see(&named.value);
        }
        let pinned = match running.selector() {
            Selector::Digest(pinned) if *pinned != named.value.digest => pinned,
            _ => return Ok(Some(named)),
        };
        // It may be pinned to one platform of the very index that its tag names.
        match Offer::read(self.resolver, &self.request, image).await {
            Ok(offer) if offer.entries.contains(pinned) => {
                Ok(Some(named.map(|named| Selected { digest: pinned.clone(), ..named })))
            }
            Err(failure) if failure.reason != Reason::NotAnImage => Err(failure),
            Ok(_) | Err(_) => Ok(None),
        }
    }

    async fn baseline(&mut self) -> Result<Baseline, Failure> {
        if let Some(known) = &self.baseline {
            return Ok(known.clone());
        }
        let search = self.search;
        let baseline = match search.policy.running() {
            Some(running) if !search.is_volume => {
                match Offer::read(self.resolver, self.for_running, running).await {
                    Ok(offer) => Baseline::Image(self.served_by(&offer)),
                    Err(failure) if failure.reason == Reason::NotAnImage => Baseline::Anything,
                    Err(failure) => match Halt::from(failure) {
                        // A tag that is gone may still have a successor.
                        Halt::Closed(_, cause) => {
                            self.warning = Some(format!(
                                "the image in use cannot be read, so its platforms were not compared: {cause}"
                            ));
                            Baseline::Image(Arc::default())
                        }
                        Halt::Failed(failure) => return Err(failure),
                    },
                }
            }
            _ => Baseline::Anything,
        };
        Ok(self.baseline.insert(baseline).clone())
    }

    /// The nodes' platforms that `offer` serves. Where those are unknown, any that it has may be one.
    fn served_by(&self, offer: &Offer) -> Arc<[Platform]> {
        let mut served: Vec<Platform> = Vec::new();
        if self.knows_nodes() {
            served.extend(self.query.platforms.iter().filter(|node| offer.serves(node)).cloned());
            return served.into();
        }
        for platform in &offer.platforms {
            if self.search.placement.admits(platform) && !served.contains(platform) {
                served.push(platform.clone());
            }
        }
        served.into()
    }

    fn knows_nodes(&self) -> bool {
        self.query.unknown_nodes.is_none() || self.query.is_for_empty_pool
    }

    async fn check_offer(&self, image: &ImageRef, required: &[Platform]) -> Result<(), Halt> {
        let offer = Offer::read(self.resolver, &self.request, image).await?;
        let missing = platform_list(required.iter().filter(|node| !offer.serves(node)));
        if missing.is_empty() {
            return Ok(());
        }
        let advice = if self.knows_nodes() { "" } else { "; --platforms names those that matter" };
        let message = format!("it lacks {missing}, which the image in use serves{advice}");
        Err(Gate::Platforms.closed(message))
    }

    /// An index may list an image that was never pushed, or has been collected.
    async fn check_images(&self, image: &ImageRef, required: &[Platform]) -> Result<(), Halt> {
        let view = self.view(image, &self.query).await?;
        if !is_runnable(&view.chosen.image) {
            return Err(Gate::Pull.closed("it is an attachment, and no container image"));
        }
        let is_unread = |node: &&Platform| required.contains(node) && !view.runs_on.contains(node);
        let unread = platform_list(self.query.platforms.iter().filter(is_unread));
        if !unread.is_empty() {
            return Err(Gate::Pull.closed(format!("its image for {unread} is missing or broken")));
        }
        if view.runs_on.is_empty() {
            let nodes = platform_list(self.query.platforms.iter());
            return Err(Gate::Platforms.closed(format!("it has no image for {nodes}")));
        }
        Ok(())
    }

    async fn check_age(&self, selected: &Selected) -> Result<Option<TagAge>, Halt> {
        let Some(history) = &self.history else { return Ok(None) };
        let min_age = self.search.policy.min_age;
        let seen = history.see(selected);
        let mut age = seen.age;
        let mut remark = "";
        if !seen.has_arrived && !age.is_at_least(min_age) {
            match self.build_time(&selected.image).await? {
                // A build time in the future must not hold a tag back for good.
                Some(built) if built.since < age.since => age = built,
                _ => {
                    remark = ", which only a daemon remembers, and states no build time that could be true"
                }
            }
        }
        if age.is_at_least(min_age) {
            return Ok(Some(age));
        }
        let min_age = humantime::format_duration(min_age);
        Err(Gate::Age.closed(format!("{}{remark}; the minimum age is {min_age}", age.describe())))
    }

    async fn check_signature(&self, selected: &Selected) -> Result<(), Halt> {
        let image = selected.image.at_digest(&selected.digest);
        let verification = verify_by_policy(self.resolver, &self.request, &image).await;
        match verification.as_ref().and_then(|verification| verification.failure()) {
            None => Ok(()),
            // No tag of its repository has a rule, so no other would fare better.
            Some(failure) if failure.reason == Reason::NoTrustRule => Ok(()),
            Some(failure) if failure.reason.is_unverified() => {
                Err(Halt::Closed(Gate::Signature, failure.clone()))
            }
            Some(failure) => Err(Halt::Failed(failure.clone())),
        }
    }

    async fn build_time(&self, image: &ImageRef) -> Result<Option<TagAge>, Failure> {
        match self.view(image, &self.resolver.nodes().query_for_any()).await {
            Ok(view) => Ok(TagAge::of_build(&view.chosen.image)),
            Err(failure) if failure.reason == Reason::NotAnImage => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    async fn view(&self, image: &ImageRef, query: &ConfigQuery) -> Result<Arc<ImageView>, Failure> {
        Ok(self.resolver.config(&self.request, image, query).await?.value)
    }
}
