//! An invalidation is a time before which no record of a tag or repository counts. So it also
//! catches a fetch that was under way, and needs no index from images to credentials.
//!
//! None is forgotten. When there are too many, a tag's becomes its repository's, a repository's becomes its
//! registry's, and a registry's becomes that of everything.

use std::{collections::HashMap, iter::successors, time::Duration};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use super::marks::{Mark, Marks};
use crate::{
    credentials::Subject,
    image::{Repository, Selector},
    support::Key,
};

/// About 2 MiB.
const CAPACITY: usize = 7000;
/// How far two readings of the wall clock and the monotonic one may disagree.
const CLOCK_TOLERANCE: Duration = Duration::from_micros(100);

/// Why records stopped counting, which decides whether they still serve in an outage.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InvalidationKind {
    /// From a caller who proved that the registry is up. Older records are gone.
    Invalidated,
    /// From a push event, which proves nothing. Older grants still serve in an outage.
    #[default]
    Hinted,
}

pub const ANY: &[InvalidationKind] = &[InvalidationKind::Invalidated, InvalidationKind::Hinted];

/// The marks that could cover one grant.
pub type GrantMarks = [Mark; 4];

/// What may have changed.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Extent {
    /// With its repository's tag list.
    Tag(Repository, String),
    Repository(Repository),
    Registry(String),
    Everything,
}

impl Extent {
    pub fn of(repository: &Repository, tag: Option<&str>) -> Self {
        match tag {
            Some(tag) => Self::Tag(repository.clone(), tag.to_owned()),
            None => Self::Repository(repository.clone()),
        }
    }

    /// The smallest extent around this one.
    pub fn widened(&self) -> Self {
        match self {
            Self::Tag(repository, _) => Self::Repository(repository.clone()),
            Self::Repository(repository) => Self::Registry(repository.registry().to_owned()),
            Self::Registry(_) | Self::Everything => Self::Everything,
        }
    }
}

/// Names one invalidation, and the wider ones that can take its place. Part of the stored format,
/// in which only `key` is required.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Invalidation {
    key: [u8; 32],
    /// The repository's key and then the registry's, as far as they are wider.
    #[serde(default)]
    wider: Vec<[u8; 32]>,
    #[serde(default, rename = "floor")]
    kind: InvalidationKind,
}

// Neither is a valid tag.
const WHOLE: &str = "*";
const TAG_LIST: &str = "/tags";

impl Invalidation {
    pub const EVERYTHING: Self = Self::outermost([0; 32]);

    /// The invalidations that a change to `extent` raises.
    pub fn of(kind: InvalidationKind, extent: &Extent) -> Vec<Self> {
        match extent {
            Extent::Tag(repository, tag) => {
                vec![Self::part(kind, repository, tag), Self::part(kind, repository, TAG_LIST)]
            }
            Extent::Repository(repository) => vec![Self::part(kind, repository, WHOLE)],
            Extent::Registry(host) => vec![Self::outermost(registry_key(host))],
            Extent::Everything => vec![Self::EVERYTHING],
        }
    }

    /// The invalidations that apply to `subject`. What a digest names cannot change, so it has none.
    pub fn over(
        kinds: &[InvalidationKind],
        repository: &Repository,
        subject: &Subject,
    ) -> Vec<Self> {
        let part = match subject {
            Subject::Manifest(Selector::Digest(_)) | Subject::Layer(_) => return Vec::new(),
            Subject::Manifest(Selector::Tag(tag)) => &**tag,
            Subject::Tags => TAG_LIST,
            Subject::Referrers(_) | Subject::Detached(_) => WHOLE,
        };
        let of_kind = |&kind: &InvalidationKind| {
            successors(Some(Self::part(kind, repository, part)), Self::widened)
                .take_while(move |invalidation| invalidation.kind == kind)
        };
        kinds.iter().flat_map(of_kind).collect()
    }

    /// Those of a tag and of its repository, for each kind.
    pub fn marks_over(repository: &Repository, subject: &Subject) -> GrantMarks {
        let mut marks = [Mark::WIDE; 4];
        let mut applicable = Self::over(ANY, repository, subject);
        applicable.retain(|invalidation| !invalidation.wider.is_empty());
        for (mark, invalidation) in marks.iter_mut().zip(applicable) {
            *mark = invalidation.mark();
        }
        marks
    }

    /// One that was stored with its key alone may be any, and so counts as wide.
    fn mark(&self) -> Mark {
        if self.wider.is_empty() { Mark::WIDE } else { Mark::of(&self.key) }
    }

    pub fn key(&self) -> Key {
        Key(self.key)
    }

    fn part(kind: InvalidationKind, repository: &Repository, part: &str) -> Self {
        let label: &[u8] =
            if kind == InvalidationKind::Hinted { b"hinted floor" } else { b"floor" };
        let key = |part: &str| Key::of(&[label, repository.as_str().as_bytes(), part.as_bytes()]).0;
        let registry = registry_key(repository.registry());
        let wider = if part == WHOLE { vec![registry] } else { vec![key(WHOLE), registry] };
        Self { key: key(part), wider, kind }
    }

    /// Past a repository it is only a hint, or a flood from one tenant would take away the
    /// stale answers of all the others.
    const fn outermost(key: [u8; 32]) -> Self {
        Self { key, wider: Vec::new(), kind: InvalidationKind::Hinted }
    }

    fn widened(&self) -> Option<Self> {
        match &self.wider[..] {
            [] if self.key == Self::EVERYTHING.key => None,
            [] => Some(Self::EVERYTHING),
            [registry] => Some(Self::outermost(*registry)),
            [key, wider @ ..] => Some(Self { key: *key, wider: wider.to_vec(), kind: self.kind }),
        }
    }

    /// The largest class is widened first, so that a flood of one kind costs only that kind.
    fn class(&self) -> (InvalidationKind, usize) {
        (self.kind, self.wider.len())
    }
}

fn registry_key(host: &str) -> [u8; 32] {
    Key::of(&[b"registry floor", host.as_bytes()]).0
}

/// A bounded set of invalidations, each with its time.
#[derive(Default)]
pub struct InvalidationTimes(HashMap<Key, (Invalidation, Instant)>);

impl InvalidationTimes {
    pub fn raise(&mut self, invalidation: Invalidation, to: Instant) {
        self.insert(invalidation, to);
        while self.0.len() > CAPACITY {
            self.widen_oldest();
        }
    }

    /// Those raised to `time` or later, the oldest first.
    pub fn since(&self, time: Instant) -> Vec<(Invalidation, Instant)> {
        let mut found: Vec<_> = self.0.values().filter(|(_, at)| *at >= time).cloned().collect();
        found.sort_by_key(|(_, at)| *at);
        found
    }

    fn reaches(&self, invalidation: &Invalidation, time: Instant) -> bool {
        self.0.get(&invalidation.key()).is_some_and(|(_, at)| *at >= time)
    }

    fn insert(&mut self, invalidation: Invalidation, to: Instant) {
        let (_, at) = self.0.entry(invalidation.key()).or_insert((invalidation, to));
        *at = to.max(*at);
    }

    /// Widens the older half of the largest class.
    fn widen_oldest(&mut self) {
        let mut classes = HashMap::<_, Vec<_>>::new();
        for (key, (invalidation, at)) in &self.0 {
            classes.entry(invalidation.class()).or_default().push((*key, *at));
        }
        let mut largest = classes.into_values().max_by_key(Vec::len).unwrap_or_default();
        largest.sort_by_key(|(_, at)| *at);
        for (key, _) in &largest[..largest.len().div_ceil(2)] {
            if let Some((invalidation, at)) = self.0.remove(key) {
                self.insert(invalidation.widened().unwrap_or(invalidation), at);
            }
        }
    }
}

/// The invalidations that this daemon knows of, from any source.
#[derive(Default)]
pub struct Invalidations {
    times: RwLock<InvalidationTimes>,
    marks: Marks,
    /// The highest of all, which spares most checks a look at the rest.
    highest: watch::Sender<Option<Instant>>,
}

impl Invalidations {
    pub fn raise(&self, invalidation: Invalidation, to: Instant) {
        self.marks.raise(invalidation.mark(), to);
        self.times.write().raise(invalidation, to);
        self.highest.send_modify(|highest| *highest = Some(to).max(*highest));
    }

    /// For one that a tier holds, which each miss reads again. Its time is worked out from the wall
    /// clock anew, so raising it again would wake its watchers again.
    pub fn recover(&self, invalidation: Invalidation, at: Instant) {
        let about_then = at.checked_sub(CLOCK_TOLERANCE).unwrap_or(at);
        if !self.times.read().reaches(&invalidation, about_then) {
            self.raise(invalidation, at);
        }
    }

    /// False only if what was learnt at `time` is certainly still valid.
    pub fn may_void(&self, marks: &GrantMarks, time: Instant) -> bool {
        self.marks.may_reach(marks, time)
    }

    /// Whether what was learnt of `subject` at `time` has been invalidated since.
    pub fn voids(
        &self,
        kinds: &[InvalidationKind],
        repository: &Repository,
        subject: &Subject,
        time: Instant,
    ) -> bool {
        if self.highest.borrow().is_none_or(|highest| highest < time) {
            return false;
        }
        let applicable = Invalidation::over(kinds, repository, subject);
        let held = self.times.read();
        applicable.iter().any(|invalidation| held.reaches(invalidation, time))
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<Instant>> {
        self.highest.subscribe()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Invalidates `r.test/app:v1`, and then 30,000 tags of the repositories that `name` gives.
    /// Tells whether a tag that was read before all that is void.
    fn flooded(
        kind: InvalidationKind,
        name: fn(u64) -> String,
    ) -> impl Fn(&[InvalidationKind], &str, &str) -> bool {
        let invalidations = Invalidations::default();
        let read_at = Instant::now();
        let raise = |kind, repository: &str, tag: &str, micros| {
            let extent = Extent::of(&repository.parse().unwrap(), Some(tag));
            for invalidation in Invalidation::of(kind, &extent) {
                invalidations.raise(invalidation, read_at + Duration::from_micros(micros));
            }
        };
        raise(InvalidationKind::Invalidated, "r.test/app", "v1", 0);
        (1..=30_000).for_each(|n| raise(kind, &name(n), &n.to_string(), n));
        assert!(invalidations.times.read().0.len() <= CAPACITY);
        move |kinds, repository, tag| {
            let subject = Subject::Manifest(Selector::Tag(tag.into()));
            invalidations.voids(kinds, &repository.parse().unwrap(), &subject, read_at)
        }
    }

    const EVEN_IF_STALE: &[InvalidationKind] = &[InvalidationKind::Invalidated];

    #[test]
    fn an_invalidation_that_is_dropped_covers_its_repository() {
        let is_void = flooded(InvalidationKind::Invalidated, |_| "r.test/busy".into());
        assert!(is_void(EVEN_IF_STALE, "r.test/app", "v1"));
        assert!(is_void(ANY, "r.test/app", "v2"));
        assert!(!is_void(ANY, "r.test/other", "v1"));
    }

    #[test]
    fn dropped_again_it_covers_its_registry_and_leaves_stale_answers() {
        let is_void = flooded(InvalidationKind::Invalidated, |n| format!("busy.test/r{n}"));
        assert!(is_void(ANY, "r.test/app", "v1"));
        assert!(!is_void(EVEN_IF_STALE, "r.test/other", "v1"));
        assert!(!is_void(ANY, "quiet.test/app", "v1"));
    }

    #[test]
    fn a_flood_of_hints_is_not_forgotten_and_widens_no_invalidation() {
        let is_void = flooded(InvalidationKind::Hinted, |n| format!("r{n}.test/app"));
        assert!(is_void(ANY, "r1.test/app", "1"));
        assert!(is_void(EVEN_IF_STALE, "r.test/app", "v1"));
        assert!(!is_void(EVEN_IF_STALE, "r.test/app", "v2"));
    }
}
