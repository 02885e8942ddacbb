//! The ways to rank tags, and how annotations and comments spell them.

use std::{cmp::Ordering, str::FromStr};

use super::Level;

/// The last tag in this order wins, so `Ascending` picks the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    Ascending,
    Descending,
}

impl Order {
    pub(super) fn apply(self, ascending: Ordering) -> Ordering {
        match self {
            Self::Ascending => ascending,
            Self::Descending => ascending.reverse(),
        }
    }
}

/// How tags are ranked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    Level(Level),
    Semver(String),
    Alphabetical(Order),
    Numerical(Order),
    Created(Order),
}

/// Reads `minor`, `semver:~1.4` or `numerical:desc`.
impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let (name, argument) = text.split_once(':').unwrap_or((text, ""));
        let argument = argument.trim();
        let order = || match &*argument.to_ascii_lowercase() {
            "" | "asc" | "ascending" => Ok(Order::Ascending),
            "desc" | "descending" => Ok(Order::Descending),
            _ => Err("the order must be asc or desc"),
        };
        let level = |level| match argument {
            "" => Ok(Self::Level(level)),
            _ => Err("nothing may follow patch, minor, major or digest"),
        };
        match &*name.trim().to_ascii_lowercase() {
            "digest" => level(Level::Digest),
            "patch" => level(Level::Patch),
            "minor" => level(Level::Minor),
            "major" => level(Level::Major),
            "semver" if argument.is_empty() => Err("it needs a range, as in semver:~1.4"),
            "semver" => Ok(Self::Semver(argument.to_owned())),
            "alphabetical" => order().map(Self::Alphabetical),
            "numerical" => order().map(Self::Numerical),
            "created" => order().map(Self::Created),
            _ => Err(
                "it must be semver:RANGE, patch, minor, major, digest, alphabetical, numerical, created or ignore",
            ),
        }
    }
}
