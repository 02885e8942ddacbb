//! The flags that choose a tag.

use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::{
    app::config::duration,
    image::policy::{Level, Order, Rule},
    proto::{self, tag_policy},
};

/// A tag policy, as flags.
#[derive(Args)]
pub struct PolicyArgs {
    /// The highest version within this step from the image's own tag
    #[arg(long, group = "rule")]
    level: Option<LevelArg>,
    /// The highest version in a range such as '>=1.2 <2'
    #[arg(long, value_name = "RANGE", group = "rule")]
    semver: Option<String>,
    /// The last tag in this alphabetical order
    #[arg(long, value_name = "ORDER", group = "rule")]
    alphabetical: Option<OrderArg>,
    /// The last tag in this numerical order
    #[arg(long, value_name = "ORDER", group = "rule")]
    numerical: Option<OrderArg>,
    /// The last tag in this order of build time
    #[arg(long, value_name = "ORDER", group = "rule")]
    created: Option<OrderArg>,
    /// Consider only tags that match this regular expression
    #[arg(long, value_name = "REGEX", requires = "rule")]
    pattern: Option<String>,
    /// Compare this template over the pattern's groups, such as '$ts'
    #[arg(long, value_name = "TEMPLATE", requires = "pattern")]
    extract: Option<String>,
    /// Pass over tags that match this regular expression; may be repeated
    #[arg(long, value_name = "REGEX", requires = "rule")]
    exclude: Vec<String>,
    /// Pass over tags that are younger than this, such as 3d
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "rule")]
    min_age: Option<Duration>,
}

/// The value of `--level`.
#[derive(Clone, Copy, ValueEnum)]
pub enum LevelArg {
    Patch,
    Minor,
    Major,
    Digest,
}

#[derive(Clone, Copy, ValueEnum)]
enum OrderArg {
    #[value(alias = "ascending")]
    Asc,
    #[value(alias = "descending")]
    Desc,
}

impl From<LevelArg> for Rule {
    fn from(level: LevelArg) -> Self {
        Self::Level(match level {
            LevelArg::Patch => Level::Patch,
            LevelArg::Minor => Level::Minor,
            LevelArg::Major => Level::Major,
            LevelArg::Digest => Level::Digest,
        })
    }
}

impl PolicyArgs {
    pub fn message(&self) -> Option<proto::TagPolicy> {
        let order = |order: Option<OrderArg>| match order? {
            OrderArg::Asc => Some(Order::Ascending),
            OrderArg::Desc => Some(Order::Descending),
        };
        let rule = (self.level.map(Rule::from))
            .or(self.semver.clone().map(Rule::Semver))
            .or(order(self.alphabetical).map(Rule::Alphabetical))
            .or(order(self.numerical).map(Rule::Numerical))
            .or(order(self.created).map(Rule::Created))?;
        Some(proto::TagPolicy {
            rule: Some(rule_message(rule)),
            pattern: self.pattern.clone().unwrap_or_default(),
            extract: self.extract.clone().unwrap_or_default(),
            exclude: self.exclude.clone(),
            min_age: self.min_age.and_then(|age| age.try_into().ok()),
        })
    }
}

pub fn rule_message(rule: Rule) -> tag_policy::Rule {
    let order = |order| match order {
        Order::Ascending => i32::from(tag_policy::Order::Ascending),
        Order::Descending => i32::from(tag_policy::Order::Descending),
    };
    match rule {
        Rule::Level(level) => tag_policy::Rule::Level(i32::from(match level {
            Level::Digest => tag_policy::Level::Digest,
            Level::Patch => tag_policy::Level::Patch,
            Level::Minor => tag_policy::Level::Minor,
            Level::Major => tag_policy::Level::Major,
        })),
        Rule::Semver(range) => tag_policy::Rule::Semver(range),
        Rule::Alphabetical(value) => tag_policy::Rule::Alphabetical(order(value)),
        Rule::Numerical(value) => tag_policy::Rule::Numerical(order(value)),
        Rule::Created(value) => tag_policy::Rule::Created(order(value)),
    }
}
