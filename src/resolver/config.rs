//! From what a reference names to the image that a node would run.

use std::sync::Arc;

use smallvec::SmallVec;

use super::query::{Gap, Need, Query, Reader};
use crate::{
    model::{
        Content, Digest, Failure, Image, Index, IndexEntry, MAX_INDEX_ENTRIES, Platform, Reason,
    },
    registry::limits,
    support::excerpt,
};

const MAX_INDEX_DEPTH: usize = 4;
const MAX_PLATFORMS_NAMED: usize = 32;

#[derive(Clone, Debug)]
pub struct WhichConfig {
    /// By preference.
    pub platforms: Arc<[Platform]>,
    /// Whether to fail, rather than take any runnable image, when none of them is on offer.
    pub is_required: bool,
    pub others: Others,
}

/// Which images to read besides the chosen one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Others {
    None,
    /// One for each of the wanted platforms.
    Wanted,
    All,
}

#[derive(Clone, Debug)]
pub struct Configs {
    /// `None` only for a static entry that states none.
    pub digest: Option<Digest>,
    pub chosen: Pick,
    /// With the chosen one among them, unless no others were asked for.
    pub all: Vec<Pick>,
    pub platforms: Vec<Platform>,
}

#[derive(Clone, Debug)]
pub struct Pick {
    /// What the index lists it under.
    pub listed_as: Option<Platform>,
    pub image: Arc<Image>,
}

impl Pick {
    pub fn encode(&self, include_raw: bool) -> bytes::Bytes {
        self.image.encode(self.listed_as.as_ref(), include_raw)
    }

    pub fn platform(&self) -> Option<&Platform> {
        self.listed_as.as_ref().or(self.image.platform.as_ref())
    }
}

impl Query for WhichConfig {
    type Answer = Configs;

    const READS_CONTENT: bool = true;

    fn answer(&self, reader: &Reader) -> Result<Configs, Gap> {
        let digest = reader.digest()?;
        let index = match reader.get(Need::Manifest(digest.clone()))? {
            Content::Index(index) => index,
            // As in containerd, a lone manifest is taken whatever its platform.
            content => return Ok(self.lone(Some(digest.clone()), image_in(reader, content)?)),
        };
        let mut nested = Vec::new();
        let offers = if index.entries.iter().any(|entry| entry.is_index) {
            flatten(reader, &index, 1, &mut nested, &mut 0)?;
            &nested
        } else {
            &index.entries[..]
        };
        let read = |entry: &IndexEntry| {
            image_in(reader, reader.get(Need::Manifest(entry.digest.clone()))?)
        };
        self.choose(Some(digest.clone()), offers, read, |entry| reader.lacks(&entry.digest))
    }
}

impl WhichConfig {
    /// The first of `platforms` on offer, or else any image.
    pub fn any_of(platforms: Arc<[Platform]>) -> Self {
        Self { platforms, is_required: false, others: Others::None }
    }

    pub fn for_platform(platform: Platform, others: Others) -> Self {
        Self { is_required: true, others, ..Self::any_of([platform].into()) }
    }

    pub(super) fn lone(&self, digest: Option<Digest>, image: Arc<Image>) -> Configs {
        let platforms = image.platform.iter().cloned().collect();
        let chosen = Pick { listed_as: None, image };
        let all = if self.others == Others::None { Vec::new() } else { vec![chosen.clone()] };
        Configs { digest, chosen, all, platforms }
    }

    /// `is_absent` marks entries that are listed but not stored. They count only if nothing else would do.
    pub(super) fn choose(
        &self,
        digest: Option<Digest>,
        offers: &[IndexEntry],
        read: impl Fn(&IndexEntry) -> Result<Arc<Image>, Gap>,
        is_absent: impl Fn(&IndexEntry) -> bool,
    ) -> Result<Configs, Gap> {
        let pick = |entry: &IndexEntry| match read(entry) {
            Ok(image) => Ok(Some(Pick { listed_as: entry.platform.clone(), image })),
            Err(Gap::Needs(_)) if offers.len() > 1 && is_absent(entry) => Ok(None),
            // An entry without a platform may turn out to be anything.
            Err(Gap::Failed(_)) if entry.platform.is_none() => Ok(None),
            Err(gap) => Err(gap),
        };
        let mut wanted: SmallVec<[Pick; 2]> = SmallVec::new();
        for node in self.platforms.iter() {
            let found = best_for(node, offers, &pick)?;
            wanted.extend(
                found.filter(|found| {
                    !wanted.iter().any(|held| Arc::ptr_eq(&held.image, &found.image))
                }),
            );
            if !wanted.is_empty() && self.others != Others::Wanted {
                break;
            }
        }
        if wanted.is_empty() && !self.is_required {
            wanted.extend(offers.iter().find_map(|entry| pick(entry).transpose()).transpose()?);
        }
        let Some(chosen) = wanted.first().cloned() else {
            let serves = |entry: &&IndexEntry| {
                !self.is_required
                    || self.platforms.iter().any(|node| distance(node, entry).is_some())
            };
            return Err(match offers.iter().filter(serves).find_map(|entry| read(entry).err()) {
                Some(gap) => gap,
                None => self.not_on_offer(offers, &pick)?.into(),
            });
        };
        let all = match self.others {
            Others::None => Vec::new(),
            Others::Wanted => wanted.into_vec(),
            Others::All => offers
                .iter()
                .filter_map(|entry| pick(entry).transpose())
                .collect::<Result<_, _>>()?,
        };
        let listed = offers.iter().filter_map(|entry| entry.platform.as_ref());
        let platforms =
            distinct(listed.chain([&chosen].into_iter().chain(&all).filter_map(Pick::platform)));
        Ok(Configs { digest, chosen, all, platforms })
    }

    fn not_on_offer(
        &self,
        offers: &[IndexEntry],
        pick: &impl Fn(&IndexEntry) -> Result<Option<Pick>, Gap>,
    ) -> Result<Failure, Gap> {
        let unlisted = offers
            .iter()
            .filter(|entry| entry.platform.is_none())
            .filter_map(|entry| pick(entry).transpose());
        let unlisted: Vec<_> = unlisted.collect::<Result<_, _>>()?;
        let listed = offers.iter().filter_map(|entry| entry.platform.as_ref());
        let offered = distinct(listed.chain(unlisted.iter().filter_map(Pick::platform)));
        let names = |platforms: &[Platform]| {
            platforms
                .iter()
                .take(MAX_PLATFORMS_NAMED)
                .map(Platform::as_str)
                .collect::<Vec<_>>()
                .join(", ")
        };
        Ok(match offered.is_empty() {
            true => Reason::NotAnImage.because("the index lists no runnable image"),
            false => Reason::PlatformNotFound.because(format!(
                "the image has no platform for {}; it offers {}",
                names(&self.platforms),
                names(&offered)
            )),
        })
    }
}

fn distance(node: &Platform, entry: &IndexEntry) -> Option<u32> {
    node.distance(entry.platform.as_ref()?)
}

/// The closest match, the first of equals. Entries without a platform come last, judged by their config.
fn best_for(
    node: &Platform,
    offers: &[IndexEntry],
    pick: &impl Fn(&IndexEntry) -> Result<Option<Pick>, Gap>,
) -> Result<Option<Pick>, Gap> {
    let matches = offers.iter().filter_map(|entry| Some((distance(node, entry)?, entry)));
    let exact = matches.clone().find(|(distance, _)| *distance == 0);
    if let Some((_, entry)) = exact.or_else(|| matches.min_by_key(|(distance, _)| *distance)) {
        return pick(entry);
    }
    for entry in offers.iter().filter(|entry| entry.platform.is_none()) {
        let runs = |found: &Pick| {
            found.platform().is_some_and(|platform| node.distance(platform).is_some())
        };
        if let Some(found) = pick(entry)?.filter(runs) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// `visited` counts nested indexes too, or a few small ones could name each other a trillion times.
fn flatten(
    reader: &Reader,
    index: &Index,
    depth: usize,
    offers: &mut Vec<IndexEntry>,
    visited: &mut usize,
) -> Result<(), Gap> {
    let exceeded = |what, limit| Gap::Failed(Failure::from(&limits::exceeded(what, limit)));
    *visited += index.entries.len();
    if *visited > MAX_INDEX_ENTRIES {
        return Err(exceeded("the number of index entries", MAX_INDEX_ENTRIES));
    }
    for entry in &index.entries {
        if !entry.is_index {
            offers.push(entry.clone());
        } else if depth == MAX_INDEX_DEPTH {
            return Err(exceeded("the depth of nested indexes", MAX_INDEX_DEPTH));
        } else if let Content::Index(nested) = reader.get(Need::Manifest(entry.digest.clone()))? {
            let first = offers.len();
            flatten(reader, &nested, depth + 1, offers, visited)?;
            for offer in offers[first..].iter_mut().filter(|offer| offer.platform.is_none()) {
                offer.platform.clone_from(&entry.platform);
            }
        } else {
            offers.push(entry.clone());
        }
    }
    Ok(())
}

fn image_in(reader: &Reader, content: Content) -> Result<Arc<Image>, Gap> {
    match content {
        Content::Image(image) => Ok(image),
        Content::Manifest(manifest) if manifest.has_image_config() => {
            image_in(reader, reader.get(Need::Config(manifest))?)
        }
        Content::Manifest(manifest) => {
            let message = format!(
                "this is an artifact of type {}, not a container image",
                excerpt(&manifest.artifact_type)
            );
            Err(Reason::NotAnImage.because(message).into())
        }
        Content::Index(_) | Content::Blob(_) => {
            Err(Reason::NotAnImage.because("an index lists another index as an image").into())
        }
    }
}

fn distinct<'a>(platforms: impl Iterator<Item = &'a Platform>) -> Vec<Platform> {
    let mut distinct = Vec::new();
    for platform in platforms {
        if !distinct.contains(platform) {
            distinct.push(platform.clone());
        }
    }
    distinct
}
