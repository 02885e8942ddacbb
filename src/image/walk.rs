//! From an index to the one image that a node takes, as containerd's `images.Manifest` goes.
//!
//! At each level a node takes the one entry that suits it best, by platform alone. It never turns back.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    Content, ContentSource, Digest, DocumentKind, Image, Index, IndexEntry, InvalidImage,
    MAX_INDEX_ENTRIES, Need, Platform, ReadError, Reason,
};
use crate::support::excerpt;

const MAX_INDEX_DEPTH: usize = 4;

const REPEATED_KEYS: &str =
    "its JSON repeats a key, or spells one with a look-alike letter; this is how Go reads it";
const DISGUISED: &str =
    "its index entry claims to be an attestation or artifact; containerd runs it all the same";
const RIVALS: &str =
    "the index has another entry that a node may pull; this is containerd's choice";
const UNLISTED: &str = "its index entry names no platform; some runtimes then fail to pull it";
const FALLBACK: &str =
    "it is for an older architecture than the node's; some runtimes do not pull it";
const MISLABELLED: &str =
    "the registry serves it with no manifest's media type; containerd does not pull it";
const ARTIFACT: &str = "it is an artifact; containerd mounts none of its files";

/// The image that a node takes.
#[derive(Clone, Debug)]
pub struct Pick {
    /// What the index lists it under.
    pub listed_as: Option<Platform>,
    pub image: Arc<Image>,
    pub is_artifact: bool,
    /// Why another runtime may read something else.
    pub(super) ambiguity: Option<&'static str>,
    /// Only where it was asked for.
    pub(super) raw_config: Option<Bytes>,
}

impl Pick {
    pub fn encode(&self) -> Bytes {
        self.image.encode(self.listed_as.as_ref(), self.raw_config.as_ref())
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
}

impl Walk<'_> {
    /// What a reference names, and any doubt about it. Only here does its `Content-Type` count.
    pub fn top(&self, digest: &Digest) -> Result<(Content, Option<&'static str>), ReadError> {
        let content = self.source.get(Need::Manifest(digest.clone()))?;
        let Some(header) = content.header().copied() else { return Ok((content, None)) };
        match (header.defect, header.served_as) {
            (Some(defect), _) if header.kind == DocumentKind::Index => Err(defect.into()),
            (_, Some(kind)) if kind != header.kind => Err(InvalidImage::OppositeMediaType.into()),
            (_, served_as) => Ok((content, served_as.is_none().then_some(MISLABELLED))),
        }
    }

    /// `None` if the way that `node` takes ends at no image for it.
    pub fn for_node(&self, index: &Index, node: &Platform) -> Result<Option<Pick>, ReadError> {
        self.descend(index, node, 1)
    }

    fn descend(
        &self,
        index: &Index,
        node: &Platform,
        depth: usize,
    ) -> Result<Option<Pick>, ReadError> {
        const UNLISTED_RANK: u32 = u32::MAX;
        let ranked = index.entries.iter().filter_map(|entry| {
            let rank = entry.platform.as_ref().map_or(Some(UNLISTED_RANK), |p| node.distance(p));
            Some((rank?, entry))
        });
        let Some((best, entry)) = ranked.clone().min_by_key(|(rank, _)| *rank) else {
            return Ok(None);
        };
        let pick = match self.open(entry)? {
            Content::Index(_) if depth == MAX_INDEX_DEPTH => return Err(too_deep()),
            Content::Index(nested) => self.descend(&nested, node, depth + 1)?,
            content if entry.platform.is_some() => Some(self.image(content)?),
            Content::Manifest(manifest) if !manifest.has_image_config() => None,
            content => Some(self.image(content)?)
                .filter(|pick| pick.platform().is_some_and(|own| node.distance(own).is_some())),
        };
        let Some(mut pick) = pick else { return Ok(None) };
        pick.listed_as = pick.listed_as.or_else(|| entry.platform.clone());
        // containerd 2.1 pulls each of these, and fails if any is broken.
        let pulled = ranked.filter(|(rank, _)| [best, UNLISTED_RANK].contains(rank));
        let doubts = [
            (index.header.is_ambiguous, REPEATED_KEYS),
            (entry.is_disguised && !pick.is_artifact, DISGUISED),
            (pulled.count() > 1, RIVALS),
            (entry.platform.is_none() && index.length > 1, UNLISTED),
            (entry.platform.as_ref().is_some_and(|listed| node.falls_back_to(listed)), FALLBACK),
        ];
        let doubt = doubts.into_iter().find_map(|(applies, doubt)| applies.then_some(doubt));
        Ok(Some(Pick { ambiguity: doubt.or(pick.ambiguity), ..pick }))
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
        let digest = entry.digest.as_ref().map_err(|defect| *defect)?;
        let content = match (self.source.get(Need::Manifest(digest.clone())), &entry.data) {
            (Err(ReadError::Missing(_)), Some(data)) => {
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
        let ambiguity =
            is_artifact.then_some(ARTIFACT).or(image.header.is_ambiguous.then_some(REPEATED_KEYS));
        Ok(Pick { listed_as: None, image, is_artifact, ambiguity, raw_config: None })
    }

    /// The cache keeps no image's raw config, so it is read as any blob is.
    pub fn raw_config(&self, image: &Image) -> Result<Bytes, ReadError> {
        let raw = image.raw_manifest();
        let Ok(Content::Manifest(manifest)) = Content::parse(Digest::sha256(&raw), raw) else {
            // A static entry.
            return Ok(image.raw_config());
        };
        match &manifest.inline_config {
            Some(inline) => Ok(inline.clone()),
            None => Ok(self.source.get(Need::Blob(Box::new(manifest.config.clone())))?.raw()),
        }
    }
}

fn too_deep() -> ReadError {
    exceeded("the depth of nested indexes", MAX_INDEX_DEPTH)
}

fn exceeded(what: &'static str, limit: usize) -> ReadError {
    Reason::TooLarge.because(format!("{what} exceeds the limit of {limit}")).into()
}
