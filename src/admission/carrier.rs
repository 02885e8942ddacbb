//! Where a request carries facts: in the pod's annotations, or in the environment of each
//! ephemeral container that it adds, since the API server drops any other part of such a request.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{Change, facts::Facts, patch::Operation};
use crate::image::{Fact, Failure, Reason, pod::lenient};

lenient! {
    /// A pod, or a Binding, whose annotations the API server copies to its pod.
    struct Carrying {
        metadata: CarryingMetadata,
        spec: CarryingSpec,
    }

    struct CarryingMetadata {
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Vec<OwnerUid>,
    }

    struct OwnerUid {
        uid: String,
    }

    struct CarryingSpec {
        ephemeral_containers: Vec<Debugger>,
    }

    /// An ephemeral container.
    struct Debugger {
        name: String,
        env: Vec<EnvVar>,
    }

    struct EnvVar {
        name: String,
        value: String,
    }
}

/// The parts of a request that hold facts.
pub struct Carrier {
    new: Carrying,
    old: Option<Carrying>,
}

impl Carrier {
    pub fn of(change: &Change) -> Result<Self, Failure> {
        Ok(Self { new: read(change.object)?, old: change.old.map(read).transpose()? })
    }

    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.new.metadata.owner_references.iter().map(|owner| owner.uid.as_str())
    }

    pub fn adds_ephemeral_container(&self) -> bool {
        self.new_debuggers().next().is_some()
    }

    pub fn annotated(&self) -> Facts {
        self.new.annotated()
    }

    /// What the pod's annotations held before this update.
    pub fn annotated_before(&self) -> Facts {
        self.old.as_ref().map(Carrying::annotated).unwrap_or_default()
    }

    /// Each copy of the facts that the API server would store with the new images.
    pub fn carried(&self) -> Vec<Facts> {
        if !self.adds_ephemeral_container() {
            return vec![self.annotated()];
        }
        let of_variable = |it: &EnvVar| Some((Fact::of_variable(&it.name)?, it.value.clone()));
        let debuggers = self.new_debuggers();
        debuggers.map(|(_, it)| it.env.iter().filter_map(of_variable).collect()).collect()
    }

    /// The patch after which the annotations hold these facts and no others.
    pub fn annotate(&self, facts: &Facts) -> Vec<Operation> {
        let pointer =
            |fact: Fact| format!("/metadata/annotations/{}", fact.annotation().replace('/', "~1"));
        let present = self.annotated();
        let mut patch = Vec::new();
        if self.new.metadata.annotations.is_none() && !facts.is_empty() {
            patch.push(Operation::add("/metadata/annotations".to_owned(), json!({})));
        }
        let unwanted = present.iter().filter(|(fact, _)| facts.get(*fact).is_none());
        patch.extend(unwanted.map(|(fact, _)| Operation::remove(pointer(fact))));
        let changed = facts.iter().filter(|(fact, value)| present.get(*fact) != Some(value));
        patch.extend(changed.map(|(fact, value)| Operation::add(pointer(fact), value)));
        patch
    }

    /// The patch after which each new ephemeral container holds these facts and no others.
    pub fn set_variables(&self, facts: &Facts) -> Vec<Operation> {
        let mut patch = Vec::new();
        for (position, debugger) in self.new_debuggers() {
            let env = format!("/spec/ephemeralContainers/{position}/env");
            if debugger.env.is_empty() && !facts.is_empty() {
                patch.push(Operation::add(env.clone(), json!([])));
            }
            // From the end, so that no removal moves the next.
            for (at, variable) in debugger.env.iter().enumerate().rev() {
                if Fact::of_variable(&variable.name).is_some() {
                    patch.push(Operation::remove(format!("{env}/{at}")));
                }
            }
            patch.extend(facts.iter().map(|(fact, value)| {
                Operation::add(format!("{env}/-"), json!({"name": fact.variable(), "value": value}))
            }));
        }
        patch
    }

    fn new_debuggers(&self) -> impl Iterator<Item = (usize, &Debugger)> {
        let is_new = |debugger: &Debugger| {
            let is_same = |old: &Debugger| old.name == debugger.name;
            self.old.as_ref().is_some_and(|old| !old.spec.ephemeral_containers.iter().any(is_same))
        };
        self.new.spec.ephemeral_containers.iter().enumerate().filter(move |(_, it)| is_new(it))
    }
}

impl Carrying {
    fn annotated(&self) -> Facts {
        let annotations = self.metadata.annotations.iter().flatten();
        annotations
            .filter_map(|(key, value)| Some((Fact::of_annotation(key)?, value.clone())))
            .collect()
    }
}

/// Whether a request that adds an ephemeral container changes more of the spec. The API server
/// would drop that change, such as another `runAsUser`, after facts had been drawn from it.
pub fn has_dropped_edits(change: &Change) -> Result<bool, Failure> {
    #[derive(Deserialize)]
    struct Fields<'a> {
        #[serde(borrow)]
        spec: BTreeMap<&'a str, &'a RawValue>,
    }
    fn kept(pod: &[u8]) -> Result<Vec<(&str, &str)>, Failure> {
        let fields = read::<Fields>(pod)?.spec.into_iter();
        let kept = fields.filter(|(name, _)| *name != "ephemeralContainers");
        Ok(kept.map(|(name, value)| (name, value.get())).collect())
    }
    let Some(old) = change.old else { return Ok(false) };
    Ok(kept(old)? != kept(change.object)?)
}

fn read<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(json).map_err(|_| Reason::InvalidRequest.because("the pod is malformed"))
}
