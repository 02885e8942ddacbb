//! The cluster's nodes, as far as they are known, and those of them that a pod may land on.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use super::{
    Caveat, CaveatReason, ConfigQuery, ImageView, Node, NodeType, Others, Platform, Runtime,
    platform_list,
    pod::{Alternative, MAX_NAMED_PLATFORMS, Placement},
};
use crate::support::bounded_cache;

/// Holds the queries of some two thousand placements.
const QUERY_CACHE_BYTES: u64 = 1 << 20;

const UNKNOWN_CLASS: &str = "the daemon sees no RuntimeClass of the pod's runtimeClassName, so that does not narrow its nodes";
const UNTOLERATED: &str =
    "the pod does not tolerate the taints of the Nodes that it selects, and is judged as if it did";
const NO_NODE: &str = "no Node suits the pod, so its pool is taken to be scaled to zero, and its platforms are a guess";

/// The nodes that one pod may land on.
#[derive(Clone)]
pub struct Narrowed {
    /// For one image of each type of them.
    pub query: ConfigQuery,
    /// What had to be assumed.
    pub warning: Option<&'static str>,
}

/// What the operator says of the nodes, with `--platforms` and `--runtime`.
#[derive(Clone, Debug, Default)]
pub struct StatedNodes {
    pub platforms: Vec<Platform>,
    pub runtime: Option<Runtime>,
}

/// What the API server says of them.
#[derive(Default, PartialEq)]
pub struct SeenNodes {
    /// In order of name.
    pub nodes: Vec<(Arc<str>, Arc<Node>)>,
    /// What each RuntimeClass adds to its pods.
    pub classes: BTreeMap<Arc<str>, Placement>,
}

/// The nodes at one moment. It never changes, so each placement is narrowed only once.
pub struct Nodes {
    stated: StatedNodes,
    seen: SeenNodes,
    /// Those of `seen`, each once.
    seen_types: Vec<NodeType>,
    /// By preference, and never empty.
    platforms: Vec<Platform>,
    /// Never empty.
    runtimes: Vec<Runtime>,
    any_node: ConfigQuery,
    /// For a pod that demands nothing, as most do.
    any_pod: Narrowed,
    /// By a hash of the placement whose key no tenant can know.
    queries: moka::sync::Cache<u64, Narrowed>,
    hasher: RandomState,
}

impl Nodes {
    pub fn new(stated: StatedNodes, seen: SeenNodes) -> Arc<Self> {
        let mut seen_types = Vec::new();
        for (_, node) in &seen.nodes {
            add(&mut seen_types, stated.type_of(node));
        }
        // An order that does not depend on the number of Nodes, so that scaling changes no answer.
        seen_types.sort_by_cached_key(|NodeType { platform, runtime }| {
            (platform.os() != "linux", platform.to_string(), *runtime)
        });
        let mut platforms = stated.platforms.clone();
        let mut runtimes = Vec::new();
        for NodeType { platform, runtime } in &seen_types {
            if !platforms.iter().any(|known| describes(known, platform)) {
                platforms.push(platform.clone());
            }
            add(&mut runtimes, *runtime);
        }
        // The flag is for pools at zero, which must not take the lead from those that always have Nodes.
        let added = &platforms[stated.platforms.len()..];
        let leading = added.iter().take_while(|platform| platform.os() == "linux").count();
        platforms[..stated.platforms.len() + leading].rotate_right(leading);
        if platforms.is_empty() {
            platforms.extend(usual_platforms());
        }
        if runtimes.is_empty() {
            runtimes.push(stated.runtime.unwrap_or_default());
        }

        let weigh = |Narrowed { query, .. }: &Narrowed| {
            let placement = query.unknown_nodes.as_ref().map_or(0, Placement::weight);
            size_of_val(query) + 2 * size_of_val(&*query.node_types) + placement
        };
        let mut nodes = Self {
            stated,
            seen,
            seen_types,
            platforms,
            runtimes,
            any_node: ConfigQuery::any_of(Vec::new()),
            any_pod: Narrowed { query: ConfigQuery::any_of(Vec::new()), warning: None },
            queries: bounded_cache(QUERY_CACHE_BYTES, weigh).build(),
            hasher: RandomState::new(),
        };
        nodes.any_node = ConfigQuery::any_of(nodes.types_of(&nodes.platforms));
        if !nodes.are_known() {
            nodes.any_node.unknown_nodes = Some(Placement::default());
        }
        nodes.any_pod = nodes.narrow(&Placement::default());
        Arc::new(nodes)
    }

    /// False if neither Nodes nor `--platforms` said which they are. The platforms then only say
    /// which images to read first, and no answer may rest on them.
    pub fn are_known(&self) -> bool {
        !self.stated.platforms.is_empty() || !self.seen.nodes.is_empty()
    }

    pub fn seen(&self) -> &SeenNodes {
        &self.seen
    }

    /// By preference.
    pub fn platforms(&self) -> &[Platform] {
        &self.platforms
    }

    pub fn runtimes(&self) -> &[Runtime] {
        &self.runtimes
    }

    /// The image of the first platform that has one.
    pub fn query_for_any(&self) -> ConfigQuery {
        self.any_node.clone()
    }

    /// The image of a platform that a caller names.
    pub fn query_for_platform(&self, platform: Platform) -> ConfigQuery {
        ConfigQuery { is_required: true, ..ConfigQuery::any_of(self.types_of(&[platform])) }
    }

    /// The images to compare for a pod: one for each type of node that it may land on.
    pub fn query_for(&self, placement: &Placement) -> ConfigQuery {
        self.narrowed(placement).query
    }

    pub fn narrowed(&self, placement: &Placement) -> Narrowed {
        if placement.demands_nothing() {
            return self.any_pod.clone();
        }
        let key = self.hasher.hash_one(placement);
        self.queries.get(&key).unwrap_or_else(|| {
            let narrowed = match placement.runtime_class() {
                Some(name) => self.narrow_by_class(placement, name),
                None => self.narrow(placement),
            };
            self.queries.insert(key, narrowed.clone());
            narrowed
        })
    }

    fn narrow_by_class(&self, placement: &Placement, name: &str) -> Narrowed {
        let class = self.seen.classes.get(name);
        let mut narrowed = self.narrow(&placement.with_class(class));
        if class.is_none() && !self.seen.nodes.is_empty() {
            narrowed.warning.get_or_insert(UNKNOWN_CLASS);
        }
        narrowed
    }

    fn narrow(&self, placement: &Placement) -> Narrowed {
        if self.seen.nodes.is_empty() || placement.is_too_large() {
            let mut query = self.query_by_platform(placement, &self.platforms);
            if !self.are_known() {
                query.unknown_nodes = Some(placement.of_platform_alone());
            }
            return Narrowed { query, warning: None };
        }
        if let Some(types) = self.matching_types(placement) {
            return Narrowed { query: query_for_pod(types), warning: None };
        }
        // Admission may yet add the toleration, as it does for a pod that asks for a GPU.
        if placement.alternatives().all(Alternative::names_pool)
            && let Some(types) = self.matching_types(&placement.tolerating_everything())
        {
            return Narrowed { query: query_for_pod(types), warning: Some(UNTOLERATED) };
        }
        let query = ConfigQuery {
            unknown_nodes: Some(placement.of_platform_alone()),
            is_for_empty_pool: true,
            ..self.query_by_platform(placement, &self.likely_platforms(placement))
        };
        Narrowed { query, warning: Some(NO_NODE) }
    }

    /// What a pool at zero may be made of. A platform that only tainted Nodes have is kept for
    /// other pods, unless that leaves none.
    fn likely_platforms(&self, placement: &Placement) -> Vec<Platform> {
        let mut platforms = self.platforms.clone();
        if self.stated.platforms.is_empty() {
            self.add_named(&mut platforms, usual_platforms());
        }
        let is_open = |platform: &Platform| {
            let takes_pod = |(_, node): &(Arc<str>, Arc<Node>)| {
                covers(platform, &node.platform) && placement.tolerates(node)
            };
            !self.is_seen(platform) || self.seen.nodes.iter().any(takes_pod)
        };
        let has_open_node = self.seen.nodes.iter().any(|(_, node)| placement.tolerates(node));
        if has_open_node && platforms.iter().any(|one| placement.admits(one) && is_open(one)) {
            platforms.retain(is_open);
        }
        platforms
    }

    /// For those of `possible` that the pod admits, and the platforms that it names.
    fn query_by_platform(&self, placement: &Placement, possible: &[Platform]) -> ConfigQuery {
        let mut platforms = possible.to_vec();
        platforms.retain(|platform| placement.admits(platform));
        let known =
            Vec::from_iter(self.platforms.iter().filter(|one| possible.contains(one)).cloned());
        for alternative in placement.alternatives().take(MAX_NAMED_PLATFORMS) {
            self.add_named(&mut platforms, alternative.named_platforms(&known));
        }
        // A pod that no node could ever match is the scheduler's to report.
        if platforms.is_empty() {
            platforms.clone_from(&self.platforms);
        }
        query_for_pod(self.types_of(&platforms))
    }

    /// The types of the Nodes that match, and of the pools at zero that could. `None` if no Node does.
    fn matching_types(&self, placement: &Placement) -> Option<Vec<NodeType>> {
        let mut matching = Vec::new();
        let mut of_empty_pools = Vec::new();
        for alternative in placement.alternatives() {
            let own = self.types_that_meet(alternative);
            // A pool that has Nodes is not at zero, and another would not have its label.
            let is_one_pool =
                alternative.names_pool() && !own.is_empty() && !alternative.names_architecture();
            if !alternative.lists_machines() && !is_one_pool {
                // The Nodes speak for their own platforms, unless this term matches none of them.
                let is_empty_pool = own.is_empty() && alternative.names_architecture();
                let is_open = |platform: &Platform| is_empty_pool || !self.is_seen(platform);
                for known in &self.platforms {
                    if alternative.admits(known) && is_open(known) {
                        add(&mut of_empty_pools, known.clone());
                    }
                }
                let named = alternative.named_platforms(&self.platforms);
                self.add_named(&mut of_empty_pools, named.into_iter().filter(is_open));
            }
            matching.extend(own);
        }
        if matching.is_empty() {
            return None;
        }
        let mut types = self.any_node.node_types.to_vec();
        types.retain(|known| {
            let is_described = |node: &NodeType| {
                node.runtime == known.runtime && describes(&known.platform, &node.platform)
            };
            matching.iter().any(is_described) || of_empty_pools.contains(&known.platform)
        });
        for named in self.types_of(&of_empty_pools) {
            add(&mut types, named);
        }
        Some(types)
    }

    fn types_that_meet(&self, alternative: Alternative) -> Vec<NodeType> {
        let nodes = &self.seen.nodes;
        let mut types = Vec::new();
        if let Some(names) = alternative.node_names() {
            let find = |name: &String| nodes.binary_search_by(|(own, _)| (**own).cmp(name)).ok();
            for (name, node) in names.iter().filter_map(find).map(|position| &nodes[position]) {
                if alternative.is_met_by(name, node) {
                    add(&mut types, self.stated.type_of(node));
                }
            }
            return types;
        }
        types.extend(self.seen_types.iter().cloned());
        types.retain(|wanted| {
            let is_match = |(name, node): &(Arc<str>, Arc<Node>)| {
                node.platform == wanted.platform
                    && self.stated.runtime_of(node) == wanted.runtime
                    && alternative.is_met_by(name, node)
            };
            alternative.admits(&wanted.platform) && nodes.iter().any(is_match)
        });
        types
    }

    /// Adds up to a limit, and none that is there already under a better description.
    fn add_named(&self, platforms: &mut Vec<Platform>, named: impl IntoIterator<Item = Platform>) {
        let limit = self.platforms.len() + MAX_NAMED_PLATFORMS;
        for named in named {
            if platforms.len() < limit && !platforms.iter().any(|known| covers(&named, known)) {
                platforms.push(named);
            }
        }
    }

    /// Whether some Node has it.
    pub fn is_seen(&self, platform: &Platform) -> bool {
        self.seen_types.iter().any(|seen| covers(platform, &seen.platform))
    }

    /// Each with the runtimes of its Nodes, or else with those of the cluster's other Nodes.
    fn types_of(&self, platforms: &[Platform]) -> Vec<NodeType> {
        let mut types = Vec::new();
        for platform in platforms {
            let alike = self.seen_types.iter().filter(|seen| covers(platform, &seen.platform));
            let mut runtimes = Vec::from_iter(alike.map(|seen| seen.runtime));
            if runtimes.is_empty() {
                runtimes.clone_from(&self.runtimes);
            }
            for runtime in runtimes {
                add(&mut types, node_type(platform, runtime));
            }
        }
        types
    }
}

impl Narrowed {
    /// What a pod's author should know of where `view` runs.
    pub fn warnings(&self, view: &ImageView) -> Vec<String> {
        let lacked = platform_list(self.lacked_by(view).iter());
        let mut warnings = Vec::from_iter(self.warning.map(str::to_owned));
        if !lacked.is_empty() {
            warnings.push(format!("the pod may land on {lacked}, for which the image has nothing"));
        }
        warnings
    }

    /// The pod's platforms that have no image in `view`.
    pub fn lacked_by(&self, view: &ImageView) -> Vec<Platform> {
        let ConfigQuery { platforms, unknown_nodes, .. } = &self.query;
        // An image that suits no node, or was not wholly read, says so itself.
        let is_unread = |caveat: &Caveat| caveat.reason == CaveatReason::PlatformUnread;
        if view.runs_on.is_empty() || unknown_nodes.is_some() || view.caveats.iter().any(is_unread)
        {
            return Vec::new();
        }
        platforms.iter().filter(|one| !view.runs_on.contains(one)).cloned().collect()
    }
}

impl fmt::Debug for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.any_node.node_types.iter()).finish()
    }
}

impl StatedNodes {
    fn type_of(&self, node: &Node) -> NodeType {
        NodeType { platform: node.platform.clone(), runtime: self.runtime_of(node) }
    }

    fn runtime_of(&self, node: &Node) -> Runtime {
        runtime_on(&node.platform, node.runtime.or(self.runtime).unwrap_or_default())
    }
}

fn query_for_pod(types: Vec<NodeType>) -> ConfigQuery {
    ConfigQuery { is_required: true, others: Others::Wanted, ..ConfigQuery::any_of(types) }
}

fn node_type(platform: &Platform, runtime: Runtime) -> NodeType {
    NodeType { platform: platform.clone(), runtime: runtime_on(platform, runtime) }
}

/// There is no CRI-O for Windows.
fn runtime_on(platform: &Platform, runtime: Runtime) -> Runtime {
    if runtime.is_cri_o() && platform.is_windows() { Runtime::default() } else { runtime }
}

fn usual_platforms() -> impl Iterator<Item = Platform> {
    ["amd64", "arm64"].into_iter().filter_map(|cpu| Platform::new("linux", cpu, ""))
}

/// A Node's labels have no variant, so a stated `linux/arm/v6` is the better description.
fn describes(known: &Platform, node: &Platform) -> bool {
    known.has_same_labels(node) && known.windows_build() == node.windows_build()
}

/// As `describes`, but a Windows of no particular build stands for any.
fn covers(named: &Platform, node: &Platform) -> bool {
    named.has_same_labels(node)
        && (named.windows_build().is_none() || named.windows_build() == node.windows_build())
}

fn add<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}
