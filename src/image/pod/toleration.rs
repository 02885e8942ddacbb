//! Which taints a pod puts up with.

use serde::Deserialize;

use super::lenient;
use crate::image::{Taint, TaintEffect};

lenient! {
    #[derive(Debug, PartialEq, Eq, Hash)]
    pub struct Toleration {
        key: String,
        operator: TolerationOperator,
        value: String,
        effect: TaintEffect,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
enum TolerationOperator {
    #[default]
    #[serde(alias = "")]
    Equal,
    /// `Exists`, or one that compares numbers and is taken to hold.
    #[serde(other)]
    AnyValue,
}

impl Toleration {
    pub(super) fn of_everything() -> Self {
        Self { operator: TolerationOperator::AnyValue, ..Self::default() }
    }

    /// False for those that the API server adds to every pod.
    pub(super) fn matters(&self) -> bool {
        Taint::is_lasting(&self.key, self.effect)
    }

    pub(super) fn tolerates(&self, taint: &Taint) -> bool {
        (self.effect == TaintEffect::Unstated || self.effect == taint.effect)
            && (self.key.is_empty() || *self.key == *taint.key)
            && (self.operator == TolerationOperator::AnyValue || *self.value == *taint.value)
    }
}
