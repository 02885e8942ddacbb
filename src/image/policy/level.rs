//! Updates from the tag in use, by the rules of Renovate's `docker` versioning.

use std::cmp::Ordering;

use super::version::Identifier;

/// Renovate takes a longer step in the first number for another scheme, such as a date.
const MAX_MAJOR_STEP: u64 = 500;

/// How far an image may move from its tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// To what the same tag names now.
    Digest,
    /// Within its first two numbers.
    Patch,
    /// Within its first number.
    Minor,
    Major,
}

impl Level {
    /// Whether an image may move from `current` to `next`.
    pub(super) fn allows(self, current: &TagVersion, next: &TagVersion) -> bool {
        let keeps = |count: usize| {
            current.numbers.iter().zip(&next.numbers).take(count).all(|(from, to)| from == to)
        };
        let is_within = match self {
            Self::Digest => false,
            Self::Patch => keeps(2),
            Self::Minor => keeps(1),
            Self::Major => !current.leaps_to(next),
        };
        // Only a pre-release moves to a pre-release, and only to one of its own version.
        let is_stable_enough = next.is_release() || (!current.is_release() && keeps(3));
        current.has_shape_of(next) && next.compare(current).is_gt() && is_within && is_stable_enough
    }
}

/// A tag of the form `[v]NUMBER[.NUMBER]...[PRERELEASE][-VARIANT]`, such as `3.13.0rc2-slim`.
#[derive(Clone, Debug)]
pub struct TagVersion {
    has_prefix: bool,
    /// Never empty.
    numbers: Vec<u64>,
    prerelease: Vec<Identifier>,
    variant: String,
}

impl TagVersion {
    pub fn parse(tag: &str) -> Option<Self> {
        if is_commit(tag) {
            return None;
        }
        let bare = tag.strip_prefix('v').unwrap_or(tag);
        let (version, variant) = bare.split_once('-').unwrap_or((bare, ""));
        let end = version.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(version.len());
        let (numbers, prerelease) = version.split_at(end);
        if prerelease.contains('.') {
            return None;
        }
        Some(Self {
            has_prefix: bare.len() < tag.len(),
            numbers: numbers.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?,
            prerelease: identifiers(prerelease),
            variant: variant.to_owned(),
        })
    }

    /// The order of two versions of one shape.
    pub(super) fn compare(&self, other: &Self) -> Ordering {
        let this = (&self.numbers, self.is_release(), &self.prerelease);
        this.cmp(&(&other.numbers, other.is_release(), &other.prerelease))
    }

    fn is_release(&self) -> bool {
        self.prerelease.is_empty()
    }

    fn has_shape_of(&self, other: &Self) -> bool {
        self.has_prefix == other.has_prefix
            && self.numbers.len() == other.numbers.len()
            && self.variant == other.variant
    }

    /// `8` leaps to `20240131`, and a commit's hash that is all digits to another. A date does not.
    fn leaps_to(&self, next: &Self) -> bool {
        let (from, to) = (self.numbers[0], next.numbers[0]);
        let are_dates = is_date(from) && is_date(to) && from.ilog10() == to.ilog10();
        to.saturating_sub(from) > MAX_MAJOR_STEP && !are_dates
    }
}

/// Whether its digits begin as `YYYYMMDD` does in this century.
fn is_date(number: u64) -> bool {
    let Some(extra) = number.checked_ilog10().and_then(|log| log.checked_sub(7)) else {
        return false;
    };
    let date = number / 10_u64.pow(extra);
    date / 1_000_000 == 20
        && (1..=12).contains(&(date / 100 % 100))
        && (1..=31).contains(&(date % 100))
}

fn is_commit(tag: &str) -> bool {
    (7..=40).contains(&tag.len())
        && tag.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
        && !tag.bytes().all(|b| b.is_ascii_digit())
}

/// Runs of digits are numbers, so that `rc10` follows `rc9`.
fn identifiers(prerelease: &str) -> Vec<Identifier> {
    let runs = prerelease.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let identifier = |run: &[u8]| {
        let text = String::from_utf8_lossy(run).to_ascii_lowercase();
        text.parse().map_or(Identifier::Word(text), Identifier::Number)
    };
    runs.map(identifier).collect()
}
