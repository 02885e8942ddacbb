//! The flags that choose a tag.

use clap::{Args, ValueEnum};

use crate::proto::{self, tag_policy};

/// A tag policy, as flags.
#[derive(Args)]
pub struct PolicyArgs {
    /// The highest version in a range such as '>=1.2 <2'
    #[arg(long, value_name = "RANGE", group = "rule")]
    semver: Option<String>,
    /// The last tag in this alphabetical order
    #[arg(long, value_name = "ORDER", group = "rule")]
    alphabetical: Option<Order>,
    /// The last tag in this numerical order
    #[arg(long, value_name = "ORDER", group = "rule")]
    numerical: Option<Order>,
    /// The last tag in this order of build time
    #[arg(long, value_name = "ORDER", group = "rule")]
    created: Option<Order>,
    /// Consider only tags that match this regular expression
    #[arg(long, value_name = "REGEX", requires = "rule")]
    pattern: Option<String>,
    /// Compare this template over the pattern's groups, such as '$ts'
    #[arg(long, value_name = "TEMPLATE", requires = "pattern")]
    extract: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    #[value(alias = "ascending")]
    Asc,
    #[value(alias = "descending")]
    Desc,
}

impl PolicyArgs {
    pub fn message(&self) -> Option<proto::TagPolicy> {
        let order = |order: Option<Order>| match order? {
            Order::Asc => Some(i32::from(tag_policy::Order::Ascending)),
            Order::Desc => Some(i32::from(tag_policy::Order::Descending)),
        };
        let rule = (self.semver.clone().map(tag_policy::Rule::Semver))
            .or(order(self.alphabetical).map(tag_policy::Rule::Alphabetical))
            .or(order(self.numerical).map(tag_policy::Rule::Numerical))
            .or(order(self.created).map(tag_policy::Rule::Created))?;
        let (pattern, extract) =
            (self.pattern.clone().unwrap_or_default(), self.extract.clone().unwrap_or_default());
        Some(proto::TagPolicy { pattern, extract, rule: Some(rule) })
    }
}
