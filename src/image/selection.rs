//! From what a reference names to the images that nodes would run.

use std::sync::Arc;

use super::{
    Caveat, CaveatReason, Content, ContentSource, Digest, Failure, Index, IndexEntry, NodeType,
    Pick, Platform, ReadError, Reason, Runtime,
    pod::{Placement, UserRule},
    walk::{Doubt, Walk, ambiguous},
};

const MAX_PLATFORMS_NAMED: usize = 32;
const MAX_WINDOWS_BUILDS: usize = 8;
static OTHER_SYSTEM: Caveat = ambiguous(
    "its config says Windows, but the pod may land on Linux, whose nodes would run it all the same",
);
const UNKNOWN_BUILD: &str =
    "it runs on only some builds of Windows, and no Node or --platforms says which the nodes have";
const OUT_OF_REACH: &str = "the registry did not deliver it, and it is not cached";

/// Which images of a reference to read.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct ConfigQuery {
    /// By preference.
    pub node_types: Arc<[NodeType]>,
    /// Those of `node_types`, each once.
    pub platforms: Arc<[Platform]>,
    /// Whether to fail, rather than take any runnable image, when none of them is on offer.
    pub is_required: bool,
    /// Set where `platforms` is only a guess: a node may then have any platform that this admits.
    pub unknown_nodes: Option<Placement>,
    /// No Node suits the pod, so its pool may be scaled to zero. `unknown_nodes` then counts only
    /// for an image that has none of `platforms`.
    pub is_for_empty_pool: bool,
    pub others: Others,
    pub includes_raw: bool,
    /// It is mounted and not run, so an artifact or another platform's lone image will do.
    pub is_volume: bool,
}

/// Which images to read besides the chosen one.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Others {
    None,
    /// One for each of the wanted platforms.
    Wanted,
    All,
}

/// The images that a [`ConfigQuery`] comes to.
#[derive(Clone, Debug)]
pub struct Selection {
    /// `None` only for a static entry that states none.
    pub digest: Option<Digest>,
    pub index: Option<Arc<Index>>,
    pub chosen: Pick,
    /// With the chosen one among them, unless no others were asked for.
    pub all: Vec<Pick>,
    /// Those on offer.
    pub platforms: Vec<Platform>,
    /// The wanted platforms that have an image. Only the first is sought unless `Others::Wanted`.
    /// Where the nodes are unknown, every other platform on offer that a node may have follows.
    pub runs_on: Vec<Platform>,
    /// One of `runs_on` was out of reach, so nothing is known of its image.
    pub is_partial: bool,
    /// The platforms are a guess at a pool that is scaled to zero.
    pub is_for_empty_pool: bool,
    pub caveats: Vec<Caveat>,
}

/// What the wanted platforms came to.
#[derive(Default)]
struct Matches {
    picks: Vec<Pick>,
    runs_on: Vec<Platform>,
    /// Those that have only an older architecture's image, which not every runtime pulls.
    may_run_on: Vec<Platform>,
    doubt: Option<Doubt>,
    unread: Vec<(Platform, ReadError)>,
    is_partial: bool,
}

impl Selection {
    /// The runnable images that were read besides the chosen one.
    pub fn others(&self) -> impl Iterator<Item = &Pick> {
        let chosen = &self.chosen.image;
        self.all.iter().filter(move |pick| !pick.is_artifact && !Arc::ptr_eq(&pick.image, chosen))
    }

    /// Whether the chosen image runs on Windows. One that only says so is run by Linux nodes all the same.
    pub fn is_run_on_windows(&self) -> bool {
        self.chosen.platform().is_some_and(Platform::is_windows)
            && !(self.runs_on.is_empty() && self.caveats.contains(&OTHER_SYSTEM))
    }

    /// Fails if the kubelet would refuse its user on a platform that it runs on.
    pub fn check_user(&self, rule: UserRule) -> Result<(), Failure> {
        self.check_user_on(rule, &self.runs_on)
    }

    /// The same for the images that `nodes` take.
    pub fn check_user_on(&self, rule: UserRule, nodes: &[Platform]) -> Result<(), Failure> {
        let is_taken = |pick: &&Pick| match pick.platform() {
            Some(own) if self.index.is_some() && !nodes.is_empty() => {
                nodes.iter().any(|node| node.distance(own).is_some())
            }
            _ => true,
        };
        let picks = || [&self.chosen].into_iter().chain(&self.all).filter(is_taken);
        let check = |pick: &Pick| rule.check(pick.image.process.runs_as, pick.platform());
        // Nothing is refused for a guess. If it was wrong, the kubelet still refuses.
        if self.is_for_empty_pool && picks().any(|pick| check(pick).is_ok()) {
            return Ok(());
        }
        picks().try_for_each(check)
    }
}

impl ConfigQuery {
    /// The image for the first of `node_types` that has one, or else any image.
    pub fn any_of(node_types: Vec<NodeType>) -> Self {
        let mut platforms = Vec::new();
        node_types.iter().for_each(|node| add(&mut platforms, Some(&node.platform)));
        Self {
            node_types: node_types.into(),
            platforms: platforms.into(),
            is_required: false,
            unknown_nodes: None,
            is_for_empty_pool: false,
            others: Others::None,
            includes_raw: false,
            is_volume: false,
        }
    }

    /// By preference, and perhaps more than once.
    pub fn runtimes(&self) -> impl Iterator<Item = Runtime> {
        // Only a pod has to run on every system. For one image, another system's nodes are no rivals.
        let system = self.platforms.first().map(Platform::os);
        let counts = move |node: &&NodeType| {
            self.others == Others::Wanted || Some(node.platform.os()) == system
        };
        self.node_types.iter().filter(counts).map(|node| node.runtime)
    }

    pub fn preferred_runtime(&self) -> Runtime {
        self.runtimes().next().unwrap_or_default()
    }

    pub fn for_volume(&self) -> Self {
        Self { is_volume: true, ..self.clone() }
    }

    /// The images that nodes would take from what `digest` names.
    pub fn select(
        &self,
        digest: &Digest,
        source: &dyn ContentSource,
    ) -> Result<Selection, ReadError> {
        let walk = self.walk(source);
        let (mut selection, doubt) = match walk.top(digest)? {
            (Content::Index(index), doubt) => (self.choose(index, source)?, doubt),
            // A lone manifest is taken whatever its platform.
            (content, doubt) => (self.lone(&walk, walk.lone(&content)?)?, doubt),
        };
        selection.caveats.extend(doubt.cloned());
        Ok(Selection { digest: Some(digest.clone()), ..selection })
    }

    fn walk<'a>(&'a self, source: &'a dyn ContentSource) -> Walk<'a> {
        Walk { source, takes_artifacts: self.is_volume, node_types: &self.node_types }
    }

    fn lone(&self, walk: &Walk, pick: Pick) -> Result<Selection, ReadError> {
        let built_for = pick.platform().filter(|_| !self.is_volume);
        let runs = |node: &&Platform| built_for.is_none_or(|own| node.distance(own).is_some());
        let mut runs_on = self.platforms.iter().filter(runs).cloned().collect();
        self.add_unknown_nodes(&mut runs_on, built_for);
        // Or an image could escape the rules for Linux by claiming to be for Windows.
        let is_for_other_system = self.others == Others::Wanted
            && built_for.is_some_and(Platform::is_windows)
            && !self.platforms.iter().all(Platform::is_windows);
        let doubt = if is_for_other_system { Some(&OTHER_SYSTEM) } else { pick.doubt };
        let selection = Selection {
            digest: None,
            index: None,
            all: if self.others == Others::None { Vec::new() } else { vec![pick.clone()] },
            platforms: pick.platform().into_iter().cloned().collect(),
            runs_on,
            is_partial: false,
            is_for_empty_pool: self.is_for_empty_pool,
            caveats: doubt.cloned().into_iter().collect(),
            chosen: pick,
        };
        self.with_raw(walk, selection)
    }

    pub fn choose(
        &self,
        index: Arc<Index>,
        source: &dyn ContentSource,
    ) -> Result<Selection, ReadError> {
        let (walk, mut platforms) = (self.walk(source), Vec::new());
        walk.leaves(&index, false, &mut |_, listed| {
            add(&mut platforms, listed);
            Ok(())
        })?;
        let mut found = self.wanted(&walk, &index, &platforms)?;
        let mut caveats = Vec::new();
        if found.picks.is_empty() {
            if !found.unread.is_empty() {
                return Err(found.unread.swap_remove(0).1);
            }
            let pick = self.unwanted(&walk, &index, &mut platforms)?;
            if !pick.platform().is_some_and(|own| self.may_be_unknown_node(own)) {
                caveats.push(CaveatReason::PlatformUnread.because(format!(
                    "the image has nothing for {}; this is its {} image",
                    platform_list(self.platforms.iter()),
                    platform_list(pick.platform().into_iter()),
                )));
            }
            found.doubt = pick.doubt;
            found.picks.push(pick);
        }
        if found.runs_on.is_empty() {
            found.runs_on.append(&mut found.may_run_on);
        }
        let chosen = found.picks[0].clone();
        let all = match self.others {
            Others::None => Vec::new(),
            Others::Wanted => found.picks,
            Others::All => every_image(&walk, &index, &mut found.unread)?,
        };
        [&chosen].into_iter().chain(&all).for_each(|pick| add(&mut platforms, pick.platform()));
        caveats.extend(unread_caveat(&found.unread));
        if self.unknown_nodes.is_some() && (!self.is_for_empty_pool || found.runs_on.is_empty()) {
            let read = || [&chosen].into_iter().chain(&all).filter_map(Pick::platform);
            let reported = || found.unread.iter().map(|(platform, _)| platform);
            let unread = platforms.iter().filter(|offered| {
                self.may_be_unknown_node(offered)
                    && read().all(|platform| platform != *offered)
                    && reported().all(|platform| !platform.has_same_labels(offered))
            });
            caveats.extend(unknown_nodes_caveat(unread));
            self.add_unknown_nodes(&mut found.runs_on, &platforms);
        }
        if found.runs_on.iter().any(|node| node.depends_on_build(&platforms)) {
            caveats.push(CaveatReason::NodeConfigUnknown.because(UNKNOWN_BUILD));
        }
        caveats.extend(found.doubt.cloned());
        let (index, runs_on, is_partial) = (Some(index), found.runs_on, found.is_partial);
        self.with_raw(
            &walk,
            Selection {
                digest: None,
                index,
                chosen,
                all,
                platforms,
                runs_on,
                is_partial,
                is_for_empty_pool: self.is_for_empty_pool,
                caveats,
            },
        )
    }

    fn may_be_unknown_node(&self, offered: &Platform) -> bool {
        self.unknown_nodes.as_ref().is_some_and(|placement| placement.admits(offered))
    }

    /// Adds those of `offered` that were not wanted, but that a node may have all the same.
    fn add_unknown_nodes<'a>(
        &self,
        runs_on: &mut Vec<Platform>,
        offered: impl IntoIterator<Item = &'a Platform>,
    ) {
        for offered in offered.into_iter().filter(|offered| self.may_be_unknown_node(offered)) {
            if self.platforms.iter().all(|wanted| !wanted.has_same_labels(offered)) {
                add(runs_on, offered.as_labelled().as_ref());
            }
        }
    }

    fn wanted(
        &self,
        walk: &Walk,
        index: &Index,
        offered: &[Platform],
    ) -> Result<Matches, ReadError> {
        let mut found = Matches::default();
        for wanted in self.platforms.iter() {
            let builds = wanted.at_builds_of(offered);
            let nodes = if builds.is_empty() { std::slice::from_ref(wanted) } else { &builds };
            for node in nodes.iter().take(MAX_WINDOWS_BUILDS) {
                let pick = match walk.unless_unread(walk.for_node(index, node)) {
                    // Nothing says that it is broken, so a pod may still land there.
                    Err(ReadError::Missing(need))
                        if !found.picks.is_empty() && walk.source.is_out_of_reach(&need) =>
                    {
                        let error = Reason::RegistryUnavailable.because(OUT_OF_REACH).into();
                        found.unread.push((node.clone(), error));
                        add(&mut found.runs_on, Some(wanted));
                        found.is_partial = true;
                        continue;
                    }
                    pick => pick?,
                };
                let pick = match pick {
                    Ok(Some(pick)) => pick,
                    Ok(None) => continue,
                    Err(error) => {
                        found.unread.push((node.clone(), error));
                        continue;
                    }
                };
                if pick.platform().is_some_and(|own| node.falls_back_to(own)) {
                    add(&mut found.may_run_on, Some(wanted));
                } else {
                    add(&mut found.runs_on, Some(wanted));
                }
                found.doubt = found.doubt.or(pick.doubt);
                if !found.picks.iter().any(|held| Arc::ptr_eq(&held.image, &pick.image)) {
                    found.picks.push(pick);
                }
                if self.others != Others::Wanted {
                    return Ok(found);
                }
            }
        }
        Ok(found)
    }

    /// For an index with nothing for the wanted platforms: the first image that any node would take.
    fn unwanted(
        &self,
        walk: &Walk,
        index: &Index,
        offered: &mut Vec<Platform>,
    ) -> Result<Pick, ReadError> {
        offered.clear();
        walk.leaves(index, true, &mut |entry, listed| {
            match listed {
                Some(_) => add(offered, listed),
                None => add(offered, read(walk, entry)?.ok().as_ref().and_then(Pick::platform)),
            }
            Ok(())
        })?;
        let mut unread = None;
        for node in
            offered.iter().filter(|node| !self.is_required || self.may_be_unknown_node(node))
        {
            match walk.unless_unread(walk.for_node(index, node))? {
                Ok(Some(pick)) => return Ok(pick),
                Ok(None) => {}
                Err(error) => _ = unread.get_or_insert(error),
            }
        }
        Err(unread.unwrap_or_else(|| self.not_on_offer(offered).into()))
    }

    fn not_on_offer(&self, offered: &[Platform]) -> Failure {
        if offered.is_empty() {
            return Reason::NotAnImage.because("the index lists no runnable image");
        }
        let suits = |image| self.platforms.iter().any(|node| node.distance(image).is_some());
        let (wanted, names) = (platform_list(self.platforms.iter()), platform_list(offered.iter()));
        Reason::PlatformNotFound.because(match offered.iter().any(suits) {
            true => format!(
                "the index entry that a node of {wanted} takes leads to no image for it, though the index offers {names}"
            ),
            false => format!("the image has no platform for {wanted}; it offers {names}"),
        })
    }

    fn with_raw(&self, walk: &Walk, mut selection: Selection) -> Result<Selection, ReadError> {
        if self.includes_raw {
            for pick in selection.all.iter_mut().chain([&mut selection.chosen]) {
                pick.raw_config = Some(walk.raw_config(&pick.image)?);
            }
        }
        Ok(selection)
    }
}

fn read(walk: &Walk, entry: &IndexEntry) -> Result<Result<Pick, ReadError>, ReadError> {
    walk.unless_unread(walk.open(entry).and_then(|content| walk.image(content)))
}

fn every_image(
    walk: &Walk,
    index: &Index,
    unread: &mut Vec<(Platform, ReadError)>,
) -> Result<Vec<Pick>, ReadError> {
    let mut picks = Vec::new();
    walk.leaves(index, true, &mut |entry, listed| {
        match (read(walk, entry)?, listed) {
            (Ok(pick), _) => picks.push(Pick { listed_as: listed.cloned(), ..pick }),
            (Err(error), Some(listed)) if unread.iter().all(|(known, _)| known != listed) => {
                unread.push((listed.clone(), error));
            }
            (Err(_), _) => {}
        }
        Ok(())
    })?;
    Ok(picks)
}

fn unread_caveat(unread: &[(Platform, ReadError)]) -> Option<Caveat> {
    let why = match &unread.first()?.1 {
        ReadError::Missing(_) => "the registry lacks it",
        ReadError::Failed(failure) => &failure.message,
    };
    let platforms = platform_list(unread.iter().map(|(platform, _)| platform));
    Some(
        CaveatReason::PlatformUnread
            .because(format!("the image for {platforms} was not read: {why}")),
    )
}

fn unknown_nodes_caveat<'a>(unread: impl Iterator<Item = &'a Platform>) -> Option<Caveat> {
    let unread = platform_list(unread);
    if unread.is_empty() {
        return None;
    }
    Some(CaveatReason::PlatformUnread.because(format!(
        "the image for {unread} was not read, and the nodes' platforms are unknown (no Node that suits was listed, and --platforms does not name it)"
    )))
}

fn add(platforms: &mut Vec<Platform>, platform: Option<&Platform>) {
    platforms.extend(platform.filter(|platform| !platforms.contains(platform)).cloned());
}

pub fn platform_list<'a>(platforms: impl Iterator<Item = &'a Platform>) -> String {
    platforms.take(MAX_PLATFORMS_NAMED).map(Platform::to_string).collect::<Vec<_>>().join(", ")
}
