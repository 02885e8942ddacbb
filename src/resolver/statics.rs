//! The operator's word on images that are preloaded on nodes and on no reachable registry.

use std::{collections::HashMap, sync::Arc};

use serde::Deserialize;

use super::{Answered, Provenance};
use crate::{
    credentials::Origin,
    image::{
        CacheStatus, ConfigQuery, Content, ContentSource, Digest, Failure, Image, ImageRef,
        ImageView, Index, Need, Platform, ReadError, Reason, Repository, Selection, Selector,
    },
    support::{excerpt, without_bom},
};

pub const STATIC_SOURCE: &str = "static";

/// The operator's static entries, by reference.
#[derive(Default)]
pub struct StaticImages(HashMap<(Repository, Selector), StaticImage>);

/// One static entry, with an image for each of its platforms.
#[derive(Default)]
pub(super) struct StaticImage {
    pub digest: Option<Digest>,
    /// Each under a digest that stands in for its manifest's.
    images: Vec<(Digest, Arc<Image>)>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StaticFile {
    images: Vec<StaticEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StaticEntry {
    image: String,
    digest: Option<Digest>,
    platform: Option<String>,
    config: serde_json::Map<String, serde_json::Value>,
}

impl StaticImages {
    /// YAML or JSON.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let file: StaticFile =
            serde_saphyr::from_slice(without_bom(bytes)).map_err(|error| error.to_string())?;
        let mut images = Self::default();
        for entry in file.images {
            images
                .add(&entry)
                .map_err(|error| format!("the entry for {}: {error}", excerpt(&entry.image)))?;
        }
        Ok(images)
    }

    fn add(&mut self, entry: &StaticEntry) -> Result<(), Box<dyn std::error::Error>> {
        let name: ImageRef = entry.image.parse()?;
        let platform: Platform = entry.platform.as_deref().unwrap_or("linux/amd64").parse()?;
        let digest = match (name.selector(), &entry.digest) {
            (Selector::Digest(named), Some(stated)) if named != stated => {
                return Err("it names two digests".into());
            }
            (Selector::Digest(named), _) => Some(named.clone()),
            (Selector::Tag(_), stated) => stated.clone(),
        };
        let raw = serde_json::json!({ "os": platform.os(), "architecture": platform.architecture(), "config": entry.config }).to_string();
        let image = Arc::new(Image::stated(platform.clone(), raw.as_bytes())?);

        let by_tag = name.tag().map(|tag| Selector::Tag(tag.into()));
        for selector in by_tag.into_iter().chain(digest.clone().map(Selector::Digest)) {
            let is_tag = matches!(selector, Selector::Tag(_));
            let known = self.0.entry((name.repository().clone(), selector)).or_default();
            let id = Digest::sha256(platform.to_string().as_bytes());
            if known.images.iter().any(|(held, _)| *held == id) {
                // Two tags may well share a digest.
                if is_tag {
                    return Err(format!("{platform} is listed twice").into());
                }
                continue;
            }
            if known.digest.as_ref().zip(digest.as_ref()).is_some_and(|(held, new)| held != new) {
                return Err(
                    "its platforms state different digests; give the index's digest for each"
                        .into(),
                );
            }
            known.digest = known.digest.take().or(digest.clone());
            known.images.push((id, image.clone()));
        }
        Ok(())
    }

    pub(super) fn get(&self, image: &ImageRef) -> Option<&StaticImage> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&(image.repository().clone(), image.selector().clone()))
    }
}

impl StaticImage {
    pub fn view(&self, query: &ConfigQuery) -> Result<Arc<ImageView>, Failure> {
        let listed = self.images.iter();
        let index =
            Index::of(listed.filter_map(|(id, image)| Some((id.clone(), image.platform.clone()?))));
        match query.choose(Arc::new(index), self) {
            Ok(selection) => {
                Ok(Arc::new(ImageView::new(Selection { digest: self.digest.clone(), ..selection })))
            }
            Err(ReadError::Failed(failure)) => Err(failure),
            Err(ReadError::Missing(_)) => {
                Err(Reason::NotAnImage.because("the static entry has no config"))
            }
        }
    }
}

impl ContentSource for StaticImage {
    fn get(&self, need: Need) -> Result<Content, ReadError> {
        let found = self.images.iter().find(|(id, _)| id == need.object());
        found.map(|(_, image)| Content::Image(image.clone())).ok_or(ReadError::Missing(need))
    }

    fn lacks(&self, _: &Need) -> bool {
        false
    }
}

pub(super) fn marked<T>(value: T) -> Answered<T> {
    let origin = Arc::new(Origin::of_kind(STATIC_SOURCE));
    Answered {
        value,
        provenance: Provenance {
            status: CacheStatus::Static,
            proved: None,
            origin,
            mirror: None,
            warnings: Vec::new(),
            caveat: None,
            qualified: None,
            keeps_tag: false,
        },
    }
}
