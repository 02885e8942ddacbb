//! Between the messages of a search for a tag and the resolver's types.

use std::sync::Arc;

use crate::{
    api::convert::{self, duration, invalid},
    image::{
        Failure, Name,
        pod::Placement,
        policy::{Level, Order, Policy, Rule},
    },
    proto::{self, tag_policy},
    resolver::{Answered, Eligible, TagChoice, TagSearch, invalid_reference, parse_image},
};

const MAX_RUNNERS_UP: usize = 10;

/// A repository, or an image if it has a tag or digest.
pub fn name(text: &str) -> Result<Name, Failure> {
    Name::parse(text).map_err(|error| invalid_reference(text, &error))
}

/// What `SelectTag` is about.
pub fn subject(repository: &str, image: &str) -> Result<Name, Failure> {
    if image.is_empty() {
        return convert::repository(repository).map(Name::Repository);
    }
    let image = parse_image(image)?;
    if !repository.is_empty() && convert::repository(repository)? != *image.repository() {
        return Err(invalid("`image` is not in `repository`; set only one of them"));
    }
    Ok(Name::Image(image))
}

pub fn of(
    name: Name,
    policy: Option<proto::TagPolicy>,
    runners_up: i32,
) -> Result<TagSearch, Failure> {
    let (repository, running) = match name {
        Name::Repository(repository) => (repository, None),
        Name::Image(image) => (image.repository().clone(), Some(image)),
    };
    let message = policy.unwrap_or_default();
    let mut policy = Policy::new(&message.pattern, &message.extract, rule(message.rule)?)
        .and_then(|policy| policy.excluding(&message.exclude))
        .and_then(|policy| policy.starting_from(running))
        .map_err(invalid)?;
    policy.min_age = duration("min_age", message.min_age)?.unwrap_or_default();
    let runners_up = usize::try_from(runners_up).ok().filter(|count| *count <= MAX_RUNNERS_UP);
    Ok(TagSearch {
        repository,
        policy: Arc::new(policy),
        placement: Placement::default(),
        is_volume: false,
        runners_up: runners_up
            .ok_or_else(|| invalid(format!("there can be 0 to {MAX_RUNNERS_UP} runners-up")))?,
    })
}

fn rule(rule: Option<tag_policy::Rule>) -> Result<Rule, Failure> {
    let order = |order| match tag_policy::Order::try_from(order) {
        Ok(tag_policy::Order::Ascending | tag_policy::Order::Unspecified) => Ok(Order::Ascending),
        Ok(tag_policy::Order::Descending) => Ok(Order::Descending),
        Err(_) => Err(invalid("the policy's order is unknown")),
    };
    let level = |level| match tag_policy::Level::try_from(level) {
        Ok(tag_policy::Level::Digest) => Ok(Level::Digest),
        Ok(tag_policy::Level::Patch) => Ok(Level::Patch),
        Ok(tag_policy::Level::Minor) => Ok(Level::Minor),
        Ok(tag_policy::Level::Major) => Ok(Level::Major),
        Ok(tag_policy::Level::Unspecified) | Err(_) => {
            Err(invalid("the policy's level must be patch, minor, major or digest"))
        }
    };
    match rule {
        Some(tag_policy::Rule::Level(value)) => level(value).map(Rule::Level),
        Some(tag_policy::Rule::Semver(range)) => Ok(Rule::Semver(range)),
        Some(tag_policy::Rule::Alphabetical(value)) => order(value).map(Rule::Alphabetical),
        Some(tag_policy::Rule::Numerical(value)) => order(value).map(Rule::Numerical),
        Some(tag_policy::Rule::Created(value)) => order(value).map(Rule::Created),
        None => Err(invalid(
            "the policy needs a rule: level, semver, alphabetical, numerical or created",
        )),
    }
}

impl From<&Eligible> for proto::RunnerUp {
    fn from(eligible: &Eligible) -> Self {
        Self {
            tag: eligible.selected.image.tag().unwrap_or_default().to_owned(),
            digest: eligible.selected.digest.to_string(),
            age: eligible.age.map(|age| proto::TagAge {
                since: Some(age.since.into()),
                source: age.source.as_str().to_owned(),
            }),
        }
    }
}

impl From<Answered<TagChoice>> for proto::SelectTagResponse {
    fn from(Answered { value: choice, provenance }: Answered<TagChoice>) -> Self {
        let proto::RunnerUp { tag, digest, age } = (&choice.chosen).into();
        let passed_over = choice.passed_over.into_iter().map(|one| proto::PassedOverTag {
            tag: one.tag,
            reason: one.gate.reason().to_owned(),
            message: one.cause.message,
        });
        Self {
            pinned_reference: provenance.pinned_reference(&choice.chosen.selected.image, &digest),
            tag,
            digest,
            provenance: Some(provenance.into()),
            newer: choice.is_newer,
            age,
            passed_over: passed_over.collect(),
            runners_up: choice.runners_up.iter().map(Into::into).collect(),
        }
    }
}

impl From<Answered<TagChoice>> for proto::WatchImageResponse {
    fn from(answered: Answered<TagChoice>) -> Self {
        let choice = proto::SelectTagResponse::from(answered);
        Self {
            tag: choice.tag,
            digest: choice.digest,
            pinned_reference: choice.pinned_reference,
            provenance: choice.provenance,
            newer: choice.newer,
            age: choice.age,
            passed_over: choice.passed_over,
        }
    }
}
