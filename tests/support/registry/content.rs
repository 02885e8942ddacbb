//! Manifests, blobs, tags and referrers of the scripted registry.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde_json::json;

use super::{
    super::{Manifest, sha256},
    Kind, Request, error,
};

pub struct Content {
    pub page_size: usize,
    pub referrers_api: bool,
    repositories: HashMap<String, Repository>,
}

#[derive(Default)]
struct Repository {
    tags: BTreeMap<String, String>,
    manifests: BTreeMap<String, Manifest>,
    blobs: HashMap<String, Vec<u8>>,
}

impl Default for Content {
    fn default() -> Self {
        Self { page_size: 1000, referrers_api: true, repositories: HashMap::new() }
    }
}

impl Content {
    pub fn store(&mut self, repository: &str, manifest: &Manifest) {
        let repository = self.repositories.entry(repository.into()).or_default();
        for manifest in manifest.flatten() {
            repository.manifests.insert(manifest.digest(), manifest.clone());
            repository.blobs.extend(manifest.blobs.iter().map(|blob| (sha256(blob), blob.clone())));
        }
    }

    pub fn tag(&mut self, repository: &str, tag: &str, digest: &str) {
        self.repositories.get_mut(repository).unwrap().tags.insert(tag.into(), digest.into());
    }

    pub fn untag(&mut self, repository: &str, tag: &str) {
        self.repositories.get_mut(repository).unwrap().tags.remove(tag).unwrap();
    }

    pub fn respond(&self, request: &Request) -> Response {
        let not_found = |code| error(StatusCode::NOT_FOUND, code);
        match (request.kind, self.repositories.get(&request.repository)) {
            (Kind::Ping, _) => Json(json!({})).into_response(),
            (_, None) => not_found("NAME_UNKNOWN"),
            (Kind::Manifest, Some(repository)) => {
                repository.manifest(request).unwrap_or_else(|| not_found("MANIFEST_UNKNOWN"))
            }
            (Kind::Blob, Some(repository)) => match repository.blobs.get(&request.reference) {
                Some(blob) => {
                    ([("docker-content-digest", &request.reference)], blob.clone()).into_response()
                }
                None => not_found("BLOB_UNKNOWN"),
            },
            (Kind::Tags, Some(repository)) => repository.tag_page(request, self.page_size),
            (Kind::Referrers, Some(repository)) if self.referrers_api => {
                repository.referrers(&request.reference)
            }
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    }
}

impl Repository {
    fn manifest(&self, request: &Request) -> Option<Response> {
        let digest = self.tags.get(&request.reference).unwrap_or(&request.reference);
        let manifest = self.manifests.get(digest)?;
        let headers = [("content-type", &manifest.media_type), ("docker-content-digest", digest)];
        Some((headers, manifest.bytes()).into_response())
    }

    fn tag_page(&self, request: &Request, page_size: usize) -> Response {
        let asked = request.params.get("n").and_then(|n| n.parse().ok());
        let size = page_size.min(asked.unwrap_or(usize::MAX));
        let start = request.params.get("last").map_or(Bound::Unbounded, Bound::Excluded);
        let mut rest = self.tags.range::<String, _>((start, Bound::Unbounded)).map(|(tag, _)| tag);
        let page: Vec<_> = rest.by_ref().take(size).collect();
        let link = rest.next().and(page.last()).map(|last| {
            [("link", format!(r#"<{}?n={size}&last={last}>; rel="next""#, request.path))]
        });
        (link, Json(json!({"name": request.repository, "tags": page}))).into_response()
    }

    fn referrers(&self, subject: &str) -> Response {
        let attached = self.manifests.values().filter(|m| m.body["subject"]["digest"] == subject);
        let index = Manifest::index(attached.cloned().collect::<Vec<_>>());
        ([("content-type", &index.media_type)], index.bytes()).into_response()
    }
}
