//! One condition of a node selector or affinity, by the scheduler's rules.

use serde::Deserialize;

use super::lenient;
use crate::image::{Node, Platform};

const HOSTNAME: &str = "kubernetes.io/hostname";

lenient! {
    pub(super) struct Term {
        match_expressions: Vec<Expression>,
        match_fields: Vec<Expression>,
    }

    struct Expression {
        key: String,
        operator: Operator,
        values: Vec<String>,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    /// It rules out no node.
    #[default]
    #[serde(other)]
    Unknown,
}

/// A condition on one label of a node, or on its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Requirement {
    key: NodeKey,
    operator: Operator,
    /// In order.
    values: Vec<String>,
}

/// What a requirement reads of a node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum NodeKey {
    Os,
    Architecture,
    WindowsBuild,
    Name,
    Label(Box<str>),
}

impl NodeKey {
    fn of_label(key: &str) -> Self {
        match key {
            "kubernetes.io/os" | "beta.kubernetes.io/os" => Self::Os,
            "kubernetes.io/arch" | "beta.kubernetes.io/arch" => Self::Architecture,
            "node.kubernetes.io/windows-build" => Self::WindowsBuild,
            _ => Self::Label(key.into()),
        }
    }
}

impl Term {
    pub(super) fn requirements(&self) -> Vec<Requirement> {
        let requirement = |key, expression: &Expression| {
            let mut values = expression.values.clone();
            values.sort_unstable();
            Requirement { key, operator: expression.operator, values }
        };
        let labels = self.match_expressions.iter();
        // The name is the only field that the API server accepts.
        let names = self.match_fields.iter().filter(|field| field.key == "metadata.name");
        let labels = labels.map(|label| requirement(NodeKey::of_label(&label.key), label));
        labels.chain(names.map(|name| requirement(NodeKey::Name, name))).collect()
    }
}

impl Requirement {
    pub(super) fn equals(key: NodeKey, value: &str) -> Self {
        Self { key, operator: Operator::In, values: vec![value.to_owned()] }
    }

    pub(super) fn of_selector((key, value): (&String, &String)) -> Self {
        Self::equals(NodeKey::of_label(key), value)
    }

    /// The values that it allows for `key`, if it lists them.
    pub(super) fn listed(&self, key: &NodeKey) -> Option<&[String]> {
        if self.operator == Operator::In && self.key == *key { Some(&self.values) } else { None }
    }

    pub(super) fn is_on_platform(&self) -> bool {
        matches!(self.key, NodeKey::Os | NodeKey::Architecture | NodeKey::WindowsBuild)
    }

    /// Whether only the machines that it lists can meet it, and so no new one.
    pub(super) fn lists_machines(&self) -> bool {
        let is_on_machine = match &self.key {
            NodeKey::Label(key) => &**key == HOSTNAME,
            key => *key == NodeKey::Name,
        };
        is_on_machine && self.operator == Operator::In
    }

    /// Whether it demands one value of a label that tells pools apart. Any pool may span zones.
    pub(super) fn names_pool(&self) -> bool {
        matches!(&self.key, NodeKey::Label(key) if !key.starts_with("topology."))
            && self.operator == Operator::In
            && self.values.len() == 1
    }

    /// Whether some node of this platform could meet it.
    pub(super) fn admits(&self, platform: &Platform) -> bool {
        match self.key {
            NodeKey::Os => self.holds_for(Some(platform.os())),
            NodeKey::Architecture => self.holds_for(Some(platform.architecture())),
            NodeKey::WindowsBuild => self.holds_for(platform.windows_build().as_deref()),
            NodeKey::Name | NodeKey::Label(_) => true,
        }
    }

    pub(super) fn is_met_by(&self, name: &str, node: &Node) -> bool {
        match &self.key {
            NodeKey::Name => self.holds_for(Some(name)),
            NodeKey::Label(key) => self.holds_for(node.label(key)),
            _ => self.admits(&node.platform),
        }
    }

    pub(super) fn weight(&self) -> usize {
        let values = self.values.iter().map(|value| size_of_val(value) + value.len());
        size_of::<Self>() + values.sum::<usize>()
    }

    fn holds_for(&self, value: Option<&str>) -> bool {
        let is_listed =
            |value: &str| self.values.binary_search_by(|one| (**one).cmp(value)).is_ok();
        let numbers = || -> Option<(i64, i64)> {
            Some((value?.parse().ok()?, self.values.first()?.parse().ok()?))
        };
        match self.operator {
            Operator::In => value.is_some_and(is_listed),
            Operator::NotIn => !value.is_some_and(is_listed),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => numbers().is_some_and(|(own, bound)| own > bound),
            Operator::Lt => numbers().is_some_and(|(own, bound)| own < bound),
            Operator::Unknown => true,
        }
    }
}
