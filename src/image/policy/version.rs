//! Versions as Flux reads them from tags: looser than SemVer 2.0, in the same order.

use std::cmp::Ordering;

const MAX_VERSION_BYTES: usize = 256;

/// Build metadata has no part in comparisons, so it is not kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// Major, minor and patch.
    pub numbers: [u64; 3],
    pub prerelease: Vec<Identifier>,
}

/// Numbers sort before words.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Identifier {
    Number(u64),
    Word(String),
}

impl Version {
    /// Flux asks for two dots anywhere, so `1.2` is no version while `1.2-rc.1` is 1.2.0-rc.1.
    pub fn of_tag(tag: &str) -> Option<Self> {
        if tag.len() > MAX_VERSION_BYTES || tag.matches('.').count() < 2 {
            return None;
        }
        let (parts, prerelease) = split(tag)?;
        Self::from_parts(&parts, prerelease)
    }

    /// Parts that are left out count as zero.
    pub fn from_parts(parts: &[&str], prerelease: Vec<Identifier>) -> Option<Self> {
        let mut numbers = [0; 3];
        for (number, part) in numbers.iter_mut().zip(parts) {
            *number = part.parse().ok()?;
        }
        Some(Self { numbers, prerelease })
    }

    pub fn is_release(&self) -> bool {
        self.prerelease.is_empty()
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        let (this, that) = (&self.prerelease, &other.prerelease);
        (self.numbers, self.is_release(), this).cmp(&(other.numbers, other.is_release(), that))
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Splits `[v]A[.B[.C]][-PRERELEASE][+BUILD]` into its unchecked parts and its prerelease.
pub fn split(text: &str) -> Option<(Vec<&str>, Vec<Identifier>)> {
    let text = text.strip_prefix('v').unwrap_or(text);
    let text = match text.split_once('+') {
        Some((text, build)) => build.split('.').all(is_identifier).then_some(text)?,
        None => text,
    };
    let (core, prerelease) = match text.split_once('-') {
        Some((core, rest)) => (core, rest.split('.').map(identifier).collect::<Option<_>>()?),
        None => (text, Vec::new()),
    };
    let parts: Vec<_> = core.split('.').collect();
    (parts.len() <= 3).then_some((parts, prerelease))
}

fn is_identifier(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
}

fn identifier(text: &str) -> Option<Identifier> {
    let zero_padded =
        text.len() > 1 && text.starts_with('0') && text.bytes().all(|b| b.is_ascii_digit());
    (is_identifier(text) && !zero_padded)
        .then(|| text.parse().map_or_else(|_| Identifier::Word(text.into()), Identifier::Number))
}
