//! Push events. One is only a hint to look again: each caller still asks with its own credentials.
//!
//! A repository's first event is acted on at once. Later ones are gathered into rounds, which
//! become rare under a flood, since each round sends every watcher back to the registry.

mod rounds;

use std::sync::Arc;

use rounds::Rounds;

use super::{Api, Call, report};
use crate::{
    model::{Failure, Name, Reason, Repository},
    resolver::Resolver,
};

/// A tag that was pushed or deleted, or with none, anything in the repository.
#[derive(Debug, PartialEq)]
pub struct Push {
    repository: Repository,
    tag: Option<String>,
}

impl Push {
    /// `None` for a name that no pod could have, and for a digest, whose content cannot change.
    pub fn of(name: &str) -> Option<Self> {
        match Name::parse(name).ok().filter(|_| !name.contains('@'))? {
            Name::Repository(repository) => Some(Self { repository, tag: None }),
            Name::Image(image) => {
                let tag = image.tag().map(str::to_owned);
                Some(Self { repository: image.repository().clone(), tag })
            }
        }
    }
}

pub struct Pushes {
    resolver: Arc<Resolver>,
    rounds: Arc<Rounds>,
}

impl Pushes {
    pub fn new(api: &Api) -> Self {
        Self { resolver: api.resolver.clone(), rounds: Arc::default() }
    }

    /// The call only shows that the sender was checked, and has a place.
    pub fn announce(&self, _: &Call, Push { repository, tag }: Push) -> Result<(), Failure> {
        let resolver = self.resolver.clone();
        let hint = move |repository: Repository, tag: Option<String>| {
            let resolver = resolver.clone();
            async move { resolver.hint_push(&repository, tag.as_deref()).await }
        };
        if self.rounds.add(repository, tag, hint) {
            return Ok(());
        }
        Err(Reason::Overloaded.because("too many repositories are being pushed to at once"))
            .inspect_err(report)
    }
}
