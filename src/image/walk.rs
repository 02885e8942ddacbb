//! From an index to the one image that a node takes, by the rules of its runtime.
//!
//! At each level a node takes the one entry that suits it best, by platform alone. It never turns back.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use smallvec::SmallVec;

use super::{
    Caveat, CaveatReason, Content, ContentSource, Digest, DocumentKind, Image, Index, IndexEntry,
    InvalidImage, MAX_INDEX_ENTRIES, Manifest, Need, NodeType, Platform, ReadError, Reason,
    Runtime, runtime::ImageRules,
};
use crate::support::excerpt;

const MAX_INDEX_DEPTH: usize = 4;

/// Each costs a request, and no standard tool writes more than two.
const MAX_RIVALS_READ: usize = 4;

/// A caveat that needs no details.
pub type Doubt = &'static Caveat;

pub const fn ambiguous(why: &'static str) -> Caveat {
    Caveat { reason: CaveatReason::AmbiguousImage, message: Cow::Borrowed(why) }
}

static REPEATED_KEYS: Caveat = ambiguous(
    "its JSON repeats a key, or spells one with a look-alike letter; this is how Go reads it",
);
static DISGUISED: Caveat = ambiguous(
    "its index entry claims to be an attestation or artifact; a node runs it all the same",
);
static RIVALS: Caveat =
    ambiguous("the index has another entry that a node may pull; this is containerd's choice");
static UNLISTED: Caveat =
    ambiguous("its index entry names no platform; some runtimes then fail to pull it");
static FALLBACK: Caveat =
    ambiguous("it is for an older architecture than the node's; some runtimes do not pull it");
static MISLABELLED: Caveat =
    ambiguous("the registry serves it with no manifest's media type; containerd does not pull it");
static ARTIFACT: Caveat = ambiguous("it is an artifact; containerd mounts none of its files");
static RUNTIMES_DIFFER: Caveat = Caveat {
    reason: CaveatReason::RuntimesDiffer,
    message: Cow::Borrowed("the nodes with another runtime take another image from it, or none"),
};

/// The image that a node takes.
#[derive(Clone, Debug)]
pub struct Pick {
    /// What the index lists it under.
    pub listed_as: Option<Platform>,
    pub image: Arc<Image>,
    pub is_artifact: bool,
    /// Why another node, runtime or tool may read something else.
    pub(super) doubt: Option<Doubt>,
    /// Whether every runtime that takes it would drop an entrypoint of one empty word.
    pub(super) drops_empty_entrypoint: bool,
    /// Whether some runtime that takes it refuses a pod that sets a group and no user.
    pub(super) refuses_group_alone: bool,
    /// Only where it was asked for.
    pub(super) raw_config: Option<Bytes>,
}

impl Pick {
    pub fn encode(&self) -> Bytes {
        self.image.encode(self.listed_as.as_ref(), self.raw_config.as_ref())
    }

    /// `None` for a static entry or an artifact.
    pub fn manifest(&self) -> Option<Arc<Manifest>> {
        manifest_of(&self.image)
    }

    pub fn platform(&self) -> Option<&Platform> {
        self.listed_as.as_ref().or(self.image.platform.as_ref())
    }
}

type Visit<'a> = dyn FnMut(&IndexEntry, Option<&Platform>) -> Result<(), ReadError> + 'a;

/// Follows indexes down to images, through the content at hand.
pub struct Walk<'a> {
    pub source: &'a dyn ContentSource,
    pub takes_artifacts: bool,
    pub node_types: &'a [NodeType],
}

impl Walk<'_> {
    /// What a reference names, and any doubt about it. Only here does its `Content-Type` count.
    pub fn top(&self, digest: &Digest) -> Result<(Content, Option<Doubt>), ReadError> {
        let content = self.source.get(Need::Manifest(digest.clone()))?;
        let Some(header) = content.header().copied() else { return Ok((content, None)) };
        match (header.defect, header.served_as) {
            (Some(defect), _) if header.kind == DocumentKind::Index => Err(defect.into()),
            (_, Some(kind)) if kind != header.kind => Err(InvalidImage::OppositeMediaType.into()),
            (_, served_as) => Ok((content, served_as.is_none().then_some(&MISLABELLED))),
        }
    }

    /// `None` if the way that `node` takes ends at no image for it.
    pub fn for_node(&self, index: &Index, node: &Platform) -> Result<Option<Pick>, ReadError> {
        self.on_each_runtime(Some(node), |rules| self.descend(index, node, rules, 1))
    }

    /// A manifest that no index lists, which a node takes whatever its platform.
    pub fn lone(&self, content: &Content) -> Result<Pick, ReadError> {
        let pick =
            self.on_each_runtime(None, |rules| self.take(content.clone(), rules).map(Some))?;
        pick.ok_or_else(|| InvalidImage::OppositeMediaType.into())
    }

    /// The first image that any runtime of such nodes takes, with a doubt unless they all do.
    fn on_each_runtime(
        &self,
        node: Option<&Platform>,
        choose: impl Fn(&ImageRules) -> Result<Option<Pick>, ReadError>,
    ) -> Result<Option<Pick>, ReadError> {
        let mut runtimes = self.runtimes_of(node).into_iter();
        let mut chosen = choose(runtimes.next().unwrap_or_default().rules());
        for runtime in runtimes {
            let other = self.unless_unread(choose(runtime.rules()))?;
            chosen = match (self.unless_unread(chosen)?, other) {
                (Ok(Some(mut pick)), Ok(Some(other))) if is_same_image(&pick, &other) => {
                    pick.doubt = pick.doubt.or(other.doubt);
                    pick.drops_empty_entrypoint &= other.drops_empty_entrypoint;
                    pick.refuses_group_alone |= other.refuses_group_alone;
                    Ok(Some(pick))
                }
                (Ok(Some(pick)), _) | (_, Ok(Some(pick))) => {
                    Ok(Some(Pick { doubt: Some(&RUNTIMES_DIFFER), ..pick }))
                }
                (neither, _) => neither,
            };
        }
        chosen
    }

    /// Those of the nodes that are most like `node`.
    fn runtimes_of(&self, node: Option<&Platform>) -> SmallVec<[Runtime; 2]> {
        let likeness = |known: &NodeType| {
            node.map(|node| (known.platform == *node, known.platform.has_same_labels(node)))
        };
        let best = self.node_types.iter().map(likeness).max();
        let mut runtimes = SmallVec::new();
        for known in self.node_types.iter().filter(|known| Some(likeness(known)) == best) {
            if !runtimes.contains(&known.runtime) {
                runtimes.push(known.runtime);
            }
        }
        runtimes
    }

    fn descend(
        &self,
        index: &Index,
        node: &Platform,
        rules: &ImageRules,
        depth: usize,
    ) -> Result<Option<Pick>, ReadError> {
        let ranked =
            index.entries.iter().filter_map(|entry| Some(((rules.rank)(entry, node)?, entry)));
        let Some((best, entry)) = ranked.clone().min_by_key(|(rank, _)| *rank) else {
            return Ok(None);
        };
        let pick = match self.open_as(entry, rules)? {
            Content::Index(_) if !rules.opens_nested_indexes => {
                return Err(InvalidImage::NestedIndex.into());
            }
            Content::Index(_) if depth == MAX_INDEX_DEPTH => return Err(too_deep()),
            Content::Index(nested) => self.descend(&nested, node, rules, depth + 1)?,
            content if entry.platform.is_some() => Some(self.take(content, rules)?),
            Content::Manifest(manifest) if !manifest.has_image_config() => None,
            content => Some(self.take(content, rules)?)
                .filter(|pick| pick.platform().is_some_and(|own| node.distance(own).is_some())),
        };
        let Some(mut pick) = pick else { return Ok(None) };
        pick.listed_as = pick.listed_as.or_else(|| entry.platform.clone());
        // containerd 2.1 pulls each of these, and fails if any is broken.
        let rivals = ranked.filter(|(rank, other)| {
            let is_equal = *rank == best && other.os_version == entry.os_version;
            !std::ptr::eq(*other, entry) && (is_equal || other.platform.is_none())
        });
        let has_rival = rules.pulls_rivals && self.any_matters(rivals.map(|(_, it)| it), &pick)?;
        let doubts = [
            (index.header.is_ambiguous, &REPEATED_KEYS),
            (entry.is_disguised && !pick.is_artifact, &DISGUISED),
            (has_rival, &RIVALS),
            (rules.pulls_rivals && entry.platform.is_none() && index.length > 1, &UNLISTED),
            (entry.platform.as_ref().is_some_and(|listed| node.falls_back_to(listed)), &FALLBACK),
        ];
        let doubt = doubts.into_iter().find_map(|(applies, doubt)| applies.then_some(doubt));
        Ok(Some(Pick { doubt: doubt.or(pick.doubt), ..pick }))
    }

    /// Whether any of `rivals` is broken, or another image than `pick`. The same image in another
    /// compression is neither, and nor is a table for lazy loading.
    fn any_matters<'e>(
        &self,
        mut rivals: impl Iterator<Item = &'e IndexEntry>,
        pick: &Pick,
    ) -> Result<bool, ReadError> {
        for rival in rivals.by_ref().take(MAX_RIVALS_READ) {
            let is_harmless = self.open(rival).and_then(|content| match content {
                Content::Manifest(manifest) if !manifest.has_image_config() => {
                    Ok(!pick.is_artifact && !manifest.has_file_system())
                }
                Content::Index(_) => Ok(false),
                content => self.image(content).map(|other| is_same_image(&other, pick)),
            });
            match is_harmless {
                Ok(true) => {}
                Err(ReadError::Missing(need))
                    if !self.source.lacks(&need) && !self.source.is_out_of_reach(&need) =>
                {
                    return Err(ReadError::Missing(need));
                }
                _ => return Ok(true),
            }
        }
        Ok(rivals.next().is_some())
    }

    /// The image, as a runtime with these rules pulls it.
    fn take(&self, content: Content, rules: &ImageRules) -> Result<Pick, ReadError> {
        let mut pick = self.image(content)?;
        if pick.is_artifact && !rules.mounts_artifacts {
            pick.doubt = Some(&ARTIFACT);
        }
        if !rules.takes_inline_data
            && !pick.is_artifact
            && let Some(manifest) = manifest_of(&pick.image)
            && manifest.inline_config.is_some()
        {
            self.source.get(Need::Blob(Box::new(manifest.config.clone())))?;
        }
        Ok(Pick {
            drops_empty_entrypoint: rules.drops_empty_entrypoint,
            refuses_group_alone: rules.refuses_group_alone,
            ..pick
        })
    }

    /// Calls `visit` with each entry that is not opened as an index, and the platform that it is
    /// listed under. Without `opens_all`, an index that is listed under a platform stays closed.
    pub fn leaves(
        &self,
        index: &Index,
        opens_all: bool,
        visit: &mut Visit,
    ) -> Result<(), ReadError> {
        self.leaves_under(index, None, (opens_all, 1), &mut 0, visit)
    }

    /// `visited` counts nested indexes too, or a few small ones could name each other a trillion times.
    fn leaves_under(
        &self,
        index: &Index,
        outer: Option<&Platform>,
        (opens_all, depth): (bool, usize),
        visited: &mut usize,
        visit: &mut Visit,
    ) -> Result<(), ReadError> {
        *visited += index.entries.len();
        if *visited > MAX_INDEX_ENTRIES {
            return Err(exceeded("the number of index entries", MAX_INDEX_ENTRIES));
        }
        for entry in &index.entries {
            let listed = entry.platform.as_ref().or(outer);
            if entry.kind == DocumentKind::Manifest || (listed.is_some() && !opens_all) {
                visit(entry, listed)?;
            } else if depth == MAX_INDEX_DEPTH {
                return Err(too_deep());
            } else if let Ok(Content::Index(nested)) = self.unless_unread(self.open(entry))? {
                self.leaves_under(&nested, listed, (opens_all, depth + 1), visited, visit)?;
            }
        }
        Ok(())
    }

    /// Keeps for the caller what stops only the nodes that go that way: content that is broken,
    /// or that the registry lacks.
    pub fn unless_unread<T>(
        &self,
        result: Result<T, ReadError>,
    ) -> Result<Result<T, ReadError>, ReadError> {
        match result {
            Err(ReadError::Failed(failure)) if failure.reason == Reason::TooLarge => {
                Err(failure.into())
            }
            Err(ReadError::Missing(need)) if !self.source.lacks(&need) => {
                Err(ReadError::Missing(need))
            }
            result => Ok(result),
        }
    }

    pub fn open(&self, entry: &IndexEntry) -> Result<Content, ReadError> {
        self.open_as(entry, Runtime::default().rules())
    }

    fn open_as(&self, entry: &IndexEntry, rules: &ImageRules) -> Result<Content, ReadError> {
        let digest = entry.digest.as_ref().map_err(|defect| *defect)?;
        let content = match (self.source.get(Need::Manifest(digest.clone())), &entry.data) {
            (Err(ReadError::Missing(_)), Some(data)) if rules.takes_inline_data => {
                Content::parse(digest.clone(), Bytes::from_owner(data.clone()))
                    .map_err(|error| error.reason().because(error))?
            }
            (content, _) => content?,
        };
        match content.header().filter(|header| header.kind == entry.kind) {
            None => Err(InvalidImage::OppositeMediaType.into()),
            Some(header) if header.size != entry.size => Err(InvalidImage::Size.into()),
            Some(header) => header.defect.map_or(Ok(()), |defect| Err(defect.into())),
        }
        .map(|()| content)
    }

    pub fn image(&self, content: Content) -> Result<Pick, ReadError> {
        let (image, is_artifact) = match content {
            Content::Image(image) => (image, false),
            Content::Manifest(manifest) if manifest.has_image_config() => {
                return match manifest.header.defect {
                    Some(defect) => Err(defect.into()),
                    None => self.image(self.source.get(Need::Config(manifest))?),
                };
            }
            Content::Manifest(manifest) if self.takes_artifacts => {
                (Arc::new(Image::of_artifact(&manifest)), true)
            }
            Content::Manifest(manifest) if manifest.has_untyped_config() => {
                return Err(InvalidImage::ConfigMediaType.into());
            }
            Content::Manifest(manifest) => {
                let kind = excerpt(&manifest.artifact_type);
                let message = format!("this is an artifact of type {kind}, not a container image");
                return Err(Reason::NotAnImage.because(message).into());
            }
            Content::Index(_) | Content::Blob(_) => {
                return Err(InvalidImage::OppositeMediaType.into());
            }
        };
        if let Some(defect) = image.header.defect {
            return Err(defect.into());
        }
        let doubt = image.header.is_ambiguous.then_some(&REPEATED_KEYS);
        Ok(Pick {
            listed_as: None,
            image,
            is_artifact,
            doubt,
            drops_empty_entrypoint: true,
            refuses_group_alone: false,
            raw_config: None,
        })
    }

    /// The cache keeps no image's raw config, so it is read as any blob is.
    pub fn raw_config(&self, image: &Image) -> Result<Bytes, ReadError> {
        let Some(manifest) = manifest_of(image) else { return Ok(image.raw_config()) };
        match &manifest.inline_config {
            Some(inline) => Ok(inline.clone()),
            None => Ok(self.source.get(Need::Blob(Box::new(manifest.config.clone())))?.raw()),
        }
    }
}

/// `None` for a static entry.
fn manifest_of(image: &Image) -> Option<Arc<Manifest>> {
    let raw = image.raw_manifest();
    match Content::parse(Digest::sha256(&raw), raw) {
        Ok(Content::Manifest(manifest)) => Some(manifest),
        _ => None,
    }
}

/// Whether a container would be the same from either. Layers may be compressed differently.
fn is_same_image(one: &Pick, other: &Pick) -> bool {
    Arc::ptr_eq(&one.image, &other.image)
        || one.image.summary().config_digest == other.image.summary().config_digest
}

fn too_deep() -> ReadError {
    exceeded("the depth of nested indexes", MAX_INDEX_DEPTH)
}

fn exceeded(what: &'static str, limit: usize) -> ReadError {
    Reason::TooLarge.because(format!("{what} exceeds the limit of {limit}")).into()
}
