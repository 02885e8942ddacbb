//! The tag that a policy picks: its best candidate that passes every gate.

mod age;
mod created;
mod gates;
mod offer;

use std::{sync::Arc, time::Duration};

use gates::Gates;
pub use gates::{Eligible, PassedOver};

use super::{
    Answered, Provenance, Request, Resolver, Selected,
    tags::{list_tags, pin},
};
use crate::image::{
    Failure, ImageRef, Reason, Repository, Selector, Tags,
    pod::Placement,
    policy::{Choice, MAX_CANDIDATES, Order, Policy},
};

/// Each costs a pull the first time, and a HEAD whenever its grant has expired.
const MAX_TAGS_BY_CREATION: usize = 10_000;
/// A list longer than this, in bytes, is matched off the runtime's threads.
const LONG_LIST: usize = 16 << 10;

/// Where to look for a tag, and for what pod.
pub struct TagSearch {
    pub repository: Repository,
    pub policy: Arc<Policy>,
    pub placement: Placement,
    /// The image is mounted and not run, so its platforms do not matter.
    pub is_volume: bool,
    /// How many further candidates that pass the gates are wanted.
    pub runners_up: usize,
}

/// What a search came to.
#[derive(Clone, Debug)]
pub struct TagChoice {
    pub chosen: Eligible,
    /// There is an image in use, and the choice is another tag, or another digest than its pin.
    pub is_newer: bool,
    /// The candidates that outrank the choice.
    pub passed_over: Vec<PassedOver>,
    pub runners_up: Vec<Eligible>,
}

impl TagChoice {
    /// A choice that had no rival.
    pub(super) fn of(selected: Selected) -> Self {
        let chosen = Eligible { selected, age: None };
        Self { chosen, is_newer: false, passed_over: Vec::new(), runners_up: Vec::new() }
    }
}

/// A `RankedTag` that owns its name.
struct Contender {
    tag: String,
    is_excluded: bool,
}

/// A `Choice` that owns its tags.
enum Shortlist {
    Ranked(Vec<Contender>),
    ByCreation(Order, Vec<String>),
}

/// A policy's candidates, the best first, and the answers that their order rests on.
#[derive(Default)]
struct Field {
    contenders: Vec<Contender>,
    tags: Option<Tags>,
    basis: Option<Provenance>,
    has_met_refusal: bool,
}

/// `for_configs` bounds the age of what is read only for comparison: the image in use, and the
/// configs that a policy by build time ranks.
pub async fn select_tag(
    resolver: &Resolver,
    request: &Request,
    for_configs: &Request,
    search: &TagSearch,
) -> Result<Answered<TagChoice>, Failure> {
    let choose = || Box::pin(choose(resolver, request, for_configs, search));
    let (choice, has_met_refusal) = choose().await?;
    if !has_met_refusal {
        return Ok(choice);
    }
    // The credential itself may have been refused, and replaced since. Then the tag is not withheld.
    let proof = Box::pin(prove_credential(resolver, request, search)).await?;
    Ok(choose().await?.0.resting_on(&proof))
}

/// Also tells whether a tag was passed over because the registry refused it.
async fn choose(
    resolver: &Resolver,
    request: &Request,
    for_configs: &Request,
    search: &TagSearch,
) -> Result<(Answered<TagChoice>, bool), Failure> {
    let Field { contenders, tags, basis, mut has_met_refusal } =
        Box::pin(rank(resolver, request, for_configs, search)).await?;
    let mut gates = Gates::new(resolver, request, for_configs, search, tags);
    let mut contenders = contenders.into_iter();
    let mut passed_over = Vec::new();
    let running = search.policy.running();

    let mut winner = loop {
        let Some(contender) = contenders.next() else {
            return Err(none_passed(search, passed_over));
        };
        match Box::pin(gates.judge(&contender)).await? {
            Ok(eligible) => break eligible,
            Err(objection) => passed_over.push(objection),
        }
        // Its tag has moved to something unfit, which is no reason to go back to an older one.
        if let Some(pinned) = running.filter(|image| is_pinned_to(image, &contender)) {
            let kept = Box::pin(pin(resolver, request, pinned.clone())).await?;
            break kept.map(|selected| Eligible { selected, age: None });
        }
    };

    let mut runners_up = Vec::new();
    while runners_up.len() < search.runners_up
        && let Some(contender) = contenders.next()
    {
        if running.and_then(ImageRef::tag) != Some(&*contender.tag)
            && let Ok(eligible) = Box::pin(gates.judge(&contender)).await?
        {
            winner = winner.resting_on(&eligible.provenance);
            runners_up.push(eligible.value);
        }
    }

    if let Some(basis) = &basis {
        winner = winner.resting_on(basis);
    }
    has_met_refusal |=
        passed_over.iter().any(|one| one.cause.reason == Reason::CredentialsRejected);
    if passed_over.iter().filter(|one| !one.is_excluded()).count() >= MAX_CANDIDATES {
        let warning = format!("only the best {MAX_CANDIDATES} candidates were checked");
        winner.provenance.warnings.push(warning);
    }
    winner.provenance.warnings.extend(gates.warning.take());
    let choice = winner.map(|chosen| TagChoice {
        is_newer: running.is_some_and(|running| differs(running, &chosen.selected)),
        chosen,
        passed_over,
        runners_up,
    });
    Ok((choice, has_met_refusal))
}

async fn rank(
    resolver: &Resolver,
    request: &Request,
    for_configs: &Request,
    search: &TagSearch,
) -> Result<Field, Failure> {
    let policy = &search.policy;
    let mut field = Field::default();
    if policy.needs_tag_list() {
        let listed = list_tags(resolver, request, &search.repository).await?;
        field.tags = Some(listed.value.clone());
        let ranked = match shortlist(policy.clone(), listed.value.clone()).await? {
            Shortlist::Ranked(contenders) => listed.map(|_| contenders),
            Shortlist::ByCreation(order, tags) => {
                let listed = listed.map(|_| tags);
                let ranked;
                (ranked, field.has_met_refusal) =
                    created::rank(resolver, for_configs, search, order, listed).await?;
                ranked
            }
        };
        field.contenders = ranked.value;
        field.basis = Some(ranked.provenance);
    }
    if policy.is_level()
        && let Some(tag) = policy.running().and_then(ImageRef::tag)
    {
        field.contenders.push(Contender { tag: tag.to_owned(), is_excluded: false });
    }
    Ok(field)
}

async fn shortlist(policy: Arc<Policy>, tags: Tags) -> Result<Shortlist, Failure> {
    let is_long = tags.weight() > LONG_LIST;
    let shorten = move || -> Result<Shortlist, Failure> {
        match policy.choose(tags.iter()).map_err(|error| Reason::InvalidRequest.because(error))? {
            Choice::Ranked(ranked) => {
                let owned = ranked
                    .into_iter()
                    .map(|one| Contender { tag: one.tag.to_owned(), is_excluded: one.is_excluded });
                Ok(Shortlist::Ranked(owned.collect()))
            }
            Choice::ByCreation(_, tags) if tags.len() > MAX_TAGS_BY_CREATION => {
                Err(Reason::TooLarge.because(format!(
                    "{} tags pass the pattern, over the limit of {MAX_TAGS_BY_CREATION} for a policy by build time; narrow the pattern",
                    tags.len()
                )))
            }
            Choice::ByCreation(order, tags) => {
                Ok(Shortlist::ByCreation(order, tags.into_iter().map(str::to_owned).collect()))
            }
        }
    };
    if !is_long {
        return shorten();
    }
    tokio::task::spawn_blocking(shorten).await.unwrap_or_else(|_| Err(Failure::stopping()))
}

/// After a refusal of one tag, finds out whether it is the credential that is refused. A stale list
/// cannot tell, since it is older than the refusal.
async fn prove_credential(
    resolver: &Resolver,
    request: &Request,
    search: &TagSearch,
) -> Result<Provenance, Failure> {
    let anew = request.clone().with_max_age(Duration::ZERO).with_max_stale(Duration::ZERO);
    Ok(list_tags(resolver, &anew, &search.repository).await?.provenance)
}

fn is_pinned_to(running: &ImageRef, contender: &Contender) -> bool {
    matches!(running.selector(), Selector::Digest(_))
        && running.tag() == Some(&*contender.tag)
        && !contender.is_excluded
}

fn differs(running: &ImageRef, chosen: &Selected) -> bool {
    let is_other_tag = running.tag().is_some_and(|tag| Some(tag) != chosen.image.tag());
    is_other_tag || matches!(running.selector(), Selector::Digest(pin) if *pin != chosen.digest)
}

fn none_passed(search: &TagSearch, mut passed_over: Vec<PassedOver>) -> Failure {
    // The last candidate of a level is the image in use, which is then gone or refused.
    if search.policy.is_level()
        && let Some(own) = passed_over.pop()
    {
        return own.cause;
    }
    if let Some(withheld) = passed_over.iter().find(|one| is_withheld(&one.cause)) {
        return withheld.cause.clone();
    }
    let repository = &search.repository;
    Reason::NoMatchingTag.because(match passed_over.first() {
        Some(PassedOver { tag, cause, .. }) => format!(
            "each tag of {repository} that matches the policy was passed over; the best is {tag}: {cause}"
        ),
        None => format!("no tag of {repository} matches the policy"),
    })
}

/// Whether the registry has a tag, and will not hand it over.
fn is_withheld(failure: &Failure) -> bool {
    matches!(failure.reason, Reason::ImageBlocked | Reason::CredentialsRejected)
}
