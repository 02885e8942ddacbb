//! What a pod demands of its node: by its `os`, selector, required affinity, tolerations,
//! `nodeName` and RuntimeClass.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    lenient,
    requirement::{NodeKey, Requirement, Term},
    toleration::Toleration,
};
use crate::image::{Node, Platform};

/// Bounds the images that an affinity with thousands of values can have read.
pub const MAX_NAMED_PLATFORMS: usize = 8;
/// Bounds the work for each Node. With more requirements or tolerations, only platforms count.
const MAX_CONDITIONS: usize = 64;

lenient! {
    pub(super) struct Affinity {
        node_affinity: NodeAffinity,
    }

    struct NodeAffinity {
        required_during_scheduling_ignored_during_execution: NodeSelector,
    }

    struct NodeSelector {
        node_selector_terms: Vec<Term>,
    }
}

/// The fields of a pod, or of a RuntimeClass, that say where pods go.
#[derive(Default)]
pub(super) struct PlacementFields<'a> {
    pub os: &'a str,
    pub node_name: &'a str,
    pub runtime_class: &'a str,
    pub selector: Option<&'a BTreeMap<String, String>>,
    pub affinity: Option<&'a Affinity>,
    pub tolerations: &'a [Toleration],
}

/// What a pod demands of its node, if anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Placement(Option<Arc<Demands>>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Demands {
    all: Vec<Requirement>,
    /// If there are any, all requirements of one of them must hold too.
    terms: Vec<Vec<Requirement>>,
    tolerations: Vec<Toleration>,
    runtime_class: String,
}

static NO_DEMANDS: Demands = Demands {
    all: Vec::new(),
    terms: Vec::new(),
    tolerations: Vec::new(),
    runtime_class: String::new(),
};

/// One way to meet a placement: one term of its affinity, with all else that it demands.
#[derive(Clone, Copy)]
pub struct Alternative<'a> {
    demands: &'a Demands,
    term: &'a [Requirement],
}

impl Placement {
    pub(super) fn new(fields: &PlacementFields) -> Self {
        let mut demands = Demands {
            all: fields.selector.into_iter().flatten().map(Requirement::of_selector).collect(),
            terms: Vec::new(),
            tolerations: fields.tolerations.iter().filter(|one| one.matters()).cloned().collect(),
            runtime_class: fields.runtime_class.to_owned(),
        };
        if let Some(Affinity { node_affinity }) = fields.affinity {
            let required = &node_affinity.required_during_scheduling_ignored_during_execution;
            let terms = required.node_selector_terms.iter().map(Term::requirements);
            // An empty term matches no node.
            demands.terms = terms.filter(|term| !term.is_empty()).collect();
        }
        if !fields.os.is_empty() {
            demands.all.push(Requirement::equals(NodeKey::Os, fields.os));
        }
        if !fields.node_name.is_empty() {
            // The scheduler never sees such a pod, and its node's labels may have changed since.
            demands.retain(Requirement::is_on_platform);
            demands.all.push(Requirement::equals(NodeKey::Name, fields.node_name));
            demands.tolerations = vec![Toleration::of_everything()];
        }
        demands.into()
    }

    /// What a RuntimeClass adds to its pods.
    pub fn of_class(selector: &BTreeMap<String, String>, tolerations: &[Toleration]) -> Self {
        Self::new(&PlacementFields { selector: Some(selector), tolerations, ..Default::default() })
    }

    pub fn demands_nothing(&self) -> bool {
        self.0.is_none()
    }

    pub fn runtime_class(&self) -> Option<&str> {
        Some(&*self.demands().runtime_class).filter(|name| !name.is_empty())
    }

    /// With what its RuntimeClass adds. A class that is not known might tolerate any taint.
    pub fn with_class(&self, class: Option<&Self>) -> Self {
        let Some(class) = class.map(Self::demands) else { return self.tolerating_everything() };
        let mut demands = self.demands().clone();
        demands.all.extend_from_slice(&class.all);
        demands.tolerations.extend_from_slice(&class.tolerations);
        demands.into()
    }

    pub fn tolerating_everything(&self) -> Self {
        Demands { tolerations: vec![Toleration::of_everything()], ..self.demands().clone() }.into()
    }

    pub fn tolerates(&self, node: &Node) -> bool {
        self.demands().tolerate(node)
    }

    /// Without the terms by which a DaemonSet's controller ties each pod to one Node.
    pub fn without_node_names(self) -> Self {
        let is_open = |one: &Requirement| one.listed(&NodeKey::Name).is_none();
        if self.demands().terms.iter().flatten().all(is_open) {
            return self;
        }
        let mut demands = self.demands().clone();
        demands.retain(is_open);
        demands.into()
    }

    /// Only what it demands of a node's platform.
    pub fn of_platform_alone(&self) -> Self {
        let Demands { all, terms, .. } = self.demands();
        let mut demands = Demands { all: all.clone(), terms: terms.clone(), ..Demands::default() };
        demands.retain(Requirement::is_on_platform);
        demands.into()
    }

    /// Whether it is too large to be tried on every Node.
    pub fn is_too_large(&self) -> bool {
        let Demands { all, terms, tolerations, .. } = self.demands();
        let of_terms: usize = terms.iter().map(Vec::len).sum();
        all.len() + of_terms > MAX_CONDITIONS || tolerations.len() > MAX_CONDITIONS
    }

    /// Whether some node of this platform could take the pod.
    pub fn admits(&self, platform: &Platform) -> bool {
        let Demands { all, terms, .. } = self.demands();
        let admit = |list: &Vec<Requirement>| list.iter().all(|one| one.admits(platform));
        admit(all) && (terms.is_empty() || terms.iter().any(admit))
    }

    /// There is always one.
    pub fn alternatives(&self) -> impl Iterator<Item = Alternative<'_>> {
        let demands = self.demands();
        let no_term = if demands.terms.is_empty() { Some(&[][..]) } else { None };
        let terms = demands.terms.iter().map(Vec::as_slice).chain(no_term);
        terms.map(move |term| Alternative { demands, term })
    }

    /// Roughly the bytes that its requirements hold.
    pub fn weight(&self) -> usize {
        let Demands { all, terms, .. } = self.demands();
        all.iter().chain(terms.iter().flatten()).map(Requirement::weight).sum()
    }

    fn demands(&self) -> &Demands {
        self.0.as_deref().unwrap_or(&NO_DEMANDS)
    }
}

impl From<Demands> for Placement {
    fn from(demands: Demands) -> Self {
        Self(if demands == NO_DEMANDS { None } else { Some(Arc::new(demands)) })
    }
}

impl Demands {
    fn tolerate(&self, node: &Node) -> bool {
        node.taints.iter().all(|taint| self.tolerations.iter().any(|one| one.tolerates(taint)))
    }

    fn retain(&mut self, is_kept: impl Fn(&Requirement) -> bool) {
        self.all.retain(&is_kept);
        self.terms.iter_mut().for_each(|term| term.retain(&is_kept));
        // A term that has lost all its requirements rules nothing out.
        if self.terms.iter().any(Vec::is_empty) {
            self.terms.clear();
        }
    }
}

impl<'a> Alternative<'a> {
    pub fn is_met_by(self, name: &str, node: &Node) -> bool {
        self.demands.tolerate(node)
            && self.requirements().all(|requirement| requirement.is_met_by(name, node))
    }

    pub fn admits(self, platform: &Platform) -> bool {
        self.requirements().all(|requirement| requirement.admits(platform))
    }

    /// The only Nodes that can meet it, if it lists their names.
    pub fn node_names(self) -> Option<&'a [String]> {
        self.requirements().find_map(|requirement| requirement.listed(&NodeKey::Name))
    }

    /// Whether it lists its machines, so that no pool which is scaled to zero can meet it.
    pub fn lists_machines(self) -> bool {
        self.requirements().any(Requirement::lists_machines)
    }

    pub fn names_pool(self) -> bool {
        self.requirements().any(Requirement::names_pool)
    }

    pub fn names_architecture(self) -> bool {
        !self.listed(&NodeKey::Architecture).is_empty()
    }

    /// The platforms that it spells out. What it leaves open is supposed to be as on `nodes`.
    pub fn named_platforms(self, nodes: &[Platform]) -> Vec<Platform> {
        let builds = self.listed(&NodeKey::WindowsBuild);
        let architectures = self.listed(&NodeKey::Architecture);
        let mut systems = self.listed(&NodeKey::Os);
        if systems.is_empty() && builds.is_empty() && architectures.is_empty() {
            return Vec::new();
        }
        if systems.is_empty() {
            systems.push(if builds.is_empty() { "linux" } else { "windows" });
        }

        let mut named = Vec::new();
        for os in systems {
            let mut architectures = architectures.clone();
            if architectures.is_empty() {
                let has_os = nodes.iter().any(|node| node.os() == os);
                let alike = nodes.iter().filter(|node| !has_os || node.os() == os);
                architectures.extend(alike.map(Platform::architecture));
            }
            for platform in architectures.iter().filter_map(|cpu| Platform::new(os, cpu, "")) {
                if builds.is_empty() {
                    named.push(platform);
                } else {
                    named.extend(builds.iter().map(|one| platform.clone().with_os_version(one)));
                }
            }
        }
        named.retain(|platform| self.admits(platform));
        named
    }

    fn listed(self, key: &NodeKey) -> Vec<&'a str> {
        let lists = self.requirements().filter_map(|requirement| requirement.listed(key));
        lists.flatten().map(String::as_str).take(MAX_NAMED_PLATFORMS).collect()
    }

    fn requirements(self) -> impl Iterator<Item = &'a Requirement> {
        self.demands.all.iter().chain(self.term)
    }
}
