//! How old a tag is, and on whose word.
//!
//! The registry protocol tells no push time. So the daemon notes when it first sees each candidate
//! at each digest, and takes the publisher's build time only for a tag that it did not see arrive.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::{
    cache::{Cache, Sighting},
    image::{Image, Repository, Tags},
    resolver::{Request, Selected},
    support::{Key, Moment},
    sync::budget::Tenant,
};

/// The start of 2013. Reproducible builds claim 1970 or 1980, which says nothing of their age.
const EARLIEST_BUILD: Duration = Duration::from_secs(1_356_998_400);

/// The time from which a tag's age counts.
#[derive(Clone, Copy, Debug)]
pub struct TagAge {
    pub since: SystemTime,
    pub source: AgeSource,
}

/// On whose word an age rests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgeSource {
    /// The daemon's own. The tag is at least this old.
    FirstSeen,
    /// The publisher's.
    BuildTime,
}

impl AgeSource {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::FirstSeen => "FIRST_SEEN",
            Self::BuildTime => "BUILD_TIME",
        }
    }
}

impl TagAge {
    /// `None` if the image states no build time that could be true.
    pub(super) fn of_build(image: &Image) -> Option<Self> {
        let since = SystemTime::try_from(image.summary().created?).ok()?;
        if since < SystemTime::UNIX_EPOCH + EARLIEST_BUILD {
            return None;
        }
        Some(Self { since, source: AgeSource::BuildTime })
    }

    pub(super) fn is_at_least(&self, age: Duration) -> bool {
        Moment::now().wall.duration_since(self.since).is_ok_and(|elapsed| elapsed >= age)
    }

    /// Such as "it was first seen at 2026-01-31T09:00:00Z".
    pub(super) fn describe(&self) -> String {
        let time = prost_types::Timestamp { nanos: 0, ..self.since.into() };
        match self.source {
            AgeSource::FirstSeen => format!("it was first seen at {time}"),
            AgeSource::BuildTime => format!("its publisher says that it was built at {time}"),
        }
    }
}

/// When a tag was first seen at its present digest.
pub(super) struct FirstSeen {
    pub age: TagAge,
    /// It was seen to be absent, or at another digest, before that. No build time then counts.
    pub has_arrived: bool,
}

/// What one tenant has seen of one repository. Another's would tell when that one looked.
pub(super) struct TagHistory<'a> {
    cache: &'a Cache,
    tenant: Tenant,
    repository: &'a Repository,
    first_list: Option<Tags>,
}

impl<'a> TagHistory<'a> {
    /// `tags` is the list as it is now, if it was read.
    pub fn open(
        cache: &'a Cache,
        request: &Request,
        repository: &'a Repository,
        tags: Option<Tags>,
    ) -> Self {
        let tenant = request.scope.tenant();
        let mut history = Self { cache, tenant, repository, first_list: None };
        let key = history.key("");
        match (cache.sighting(&key, tenant).as_deref(), tags) {
            (Some(Sighting::List(first)), _) => history.first_list = Some(first.clone()),
            (_, Some(tags)) => cache.note_sighting(key, tenant, Arc::new(Sighting::List(tags))),
            (_, None) => {}
        }
        history
    }

    /// Notes that a tag names this digest now.
    pub fn see(&self, selected: &Selected) -> FirstSeen {
        let tag = selected.image.tag().unwrap_or_default();
        let key = self.key(tag);
        let seen = |since, has_arrived| FirstSeen {
            age: TagAge { since, source: AgeSource::FirstSeen },
            has_arrived,
        };
        let has_arrived = match self.cache.sighting(&key, self.tenant).as_deref() {
            Some(Sighting::Tag { digest, at, has_arrived }) if *digest == selected.digest => {
                return seen(*at, *has_arrived);
            }
            Some(_) => true,
            None => self.first_list.as_ref().is_some_and(|list| list.iter().all(|old| old != tag)),
        };
        let at = Moment::now().wall;
        let sighting = Sighting::Tag { digest: selected.digest.clone(), at, has_arrived };
        self.cache.note_sighting(key, self.tenant, Arc::new(sighting));
        seen(at, has_arrived)
    }

    fn key(&self, tag: &str) -> Key {
        let repository = self.repository.as_str().as_bytes();
        Key::of(&[b"sighting", &self.tenant.to_bytes(), repository, tag.as_bytes()])
    }
}
