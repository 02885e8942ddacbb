//! The registry endpoint: the pull side of the OCI distribution API, under `/v2/`.
//!
//! No header of a registry's is passed on, and no redirect is given.

mod error;
mod login;

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::State,
    response::Response,
    routing::{any, get},
};
pub use error::error_reply;
use error::{RegistryError, unknown};
use http::{
    HeaderMap, HeaderValue, Method, StatusCode, Uri,
    header::{
        ACCEPT_RANGES, ALLOW, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG, IntoHeaderName,
        LINK, WARNING, X_CONTENT_TYPE_OPTIONS,
    },
};
pub use login::password_as_token;
use oci_client::manifest::{OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    extract::{Parameters, header},
    reply::{HttpError, JSON, json_reply, reply},
};
use crate::{
    api::{Api, Call, Caller, TokenFile, bearer_token},
    image::{
        BlobPart, ByteRange, CacheStatus, Descriptor, Digest, DocumentKind, MANIFEST_MEDIA_TYPES,
        Reason, Selector, is_tag,
    },
    server::connection::LongLived,
    support::go_json::{self, Text, go_structs},
};

const BLOB: &str = "application/octet-stream";

/// Turns the registry endpoint on.
pub struct ServeImages {
    /// The passwords that it takes besides its listener's callers.
    pub passwords: Option<TokenFile>,
}

/// The state of the paths under `/v2/`.
struct ImageServer {
    api: Arc<Api>,
    passwords: Option<TokenFile>,
}

go_structs! {
    pub struct TypedDocument<'a> {
        "mediaType" => media_type: Text<'a>,
    }
}

/// Without `settings`, the paths only say how to turn them on.
pub fn routes(api: Arc<Api>, settings: Option<ServeImages>) -> Router {
    let handler = match settings {
        Some(ServeImages { passwords }) => {
            get(read).fallback(refuse_write).with_state(Arc::new(ImageServer { api, passwords }))
        }
        None => any(async || {
            error_reply(HttpError::not_found("the registry endpoint is off: set --serve-images"))
        }),
    };
    Router::new().route("/v2", handler.clone()).route("/v2/{*path}", handler)
}

async fn refuse_write() -> Response {
    let why = "this registry is read-only";
    let mut reply = error_reply(HttpError::new(StatusCode::METHOD_NOT_ALLOWED, why));
    set(&mut reply, ALLOW, "GET, HEAD");
    reply
}

async fn read(
    State(server): State<Arc<ImageServer>>,
    method: Method,
    uri: Uri,
    parameters: Parameters,
    headers: HeaderMap,
    caller: Caller,
) -> Result<Response, RegistryError> {
    login::refuse_web_page(&caller, &uri, &headers)?;
    let passwords = server.passwords.as_ref().zip(bearer_token(&headers));
    let caller = match passwords.and_then(|(known, given)| known.holder(given)) {
        Some(holder) => caller.replaced_by(holder),
        None => caller,
    };
    login::challenge(&caller)?;
    let call = server.api.begin(caller, None).await?;

    // A name may have components such as `blobs`, so the path is read from its end.
    let mut parts = uri.path().strip_prefix("/v2/").unwrap_or_default().rsplitn(3, '/');
    let mut reply = match [parts.next(), parts.next(), parts.next()] {
        [Some(""), None, None] => reply(StatusCode::OK, JSON, "{}"),
        [Some(reference), Some("manifests"), Some(name)] => {
            server.manifest(&call, name, reference).await?
        }
        [Some(digest), Some("blobs"), Some(name)] if method == Method::HEAD => {
            server.blob_head(&call, name, &parse_digest(digest)?).await?
        }
        [Some(digest), Some("blobs"), Some(name)] => {
            let range = header(&headers, "range").and_then(ByteRange::parse);
            server.blob(call, name, &parse_digest(digest)?, range).await?
        }
        [Some(digest), Some("referrers"), Some(name)] => {
            server.referrers(&call, name, &parse_digest(digest)?, &parameters).await?
        }
        [Some("list"), Some("tags"), Some(name)] => server.tags(&call, name, &parameters).await?,
        _ => {
            let why = "the paths are /v2/PROXY_PATH/ and then manifests/REFERENCE, blobs/DIGEST, \
                       referrers/DIGEST or tags/list";
            return Err(HttpError::not_found(why).into());
        }
    };
    set(&mut reply, error::API_VERSION.0, error::API_VERSION.1);
    set(&mut reply, X_CONTENT_TYPE_OPTIONS, "nosniff");
    Ok(reply)
}

impl ImageServer {
    async fn manifest(
        &self,
        call: &Call,
        name: &str,
        reference: &str,
    ) -> Result<Response, RegistryError> {
        let selector = match reference {
            tag if is_tag(tag) => Selector::Tag(tag.into()),
            digest => Selector::Digest(parse_digest(digest)?),
        };
        let manifest = self.api.pull_manifest(call, name, selector).await;
        let answered = manifest.map_err(unknown("MANIFEST_UNKNOWN"))?;
        let manifest = answered.value;
        let media_type = media_type(&manifest.bytes, manifest.kind);
        let mut memory = call.reserve_reply(manifest.bytes.len()).await?;
        let mut reply = reply(StatusCode::OK, media_type, memory.attach(manifest.bytes));
        name_content(&mut reply, &manifest.digest);
        mark_if_stale(&mut reply, answered.provenance.status);
        Ok(reply)
    }

    async fn blob_head(
        &self,
        call: &Call,
        name: &str,
        digest: &Digest,
    ) -> Result<Response, RegistryError> {
        let size = self.api.blob_size(call, name, digest).await.map_err(unknown("BLOB_UNKNOWN"))?;
        // Of no stated length, or axum would state that the blob is empty.
        let nothing = Body::from_stream(futures::stream::empty::<std::io::Result<Vec<u8>>>());
        Ok(blob_reply(digest, &BlobPart::Whole { size }, nothing))
    }

    async fn blob(
        &self,
        call: Call,
        name: &str,
        digest: &Digest,
        range: Option<ByteRange>,
    ) -> Result<Response, RegistryError> {
        let blob = self.api.pull_blob(call, name, digest, range).await;
        let blob = blob.map_err(unknown("BLOB_UNKNOWN"))?;
        let mut reply = blob_reply(digest, &blob.part, Body::from_stream(blob.bytes));
        reply.extensions_mut().insert(LongLived);
        Ok(reply)
    }

    async fn referrers(
        &self,
        call: &Call,
        name: &str,
        subject: &Digest,
        parameters: &Parameters,
    ) -> Result<Response, RegistryError> {
        // A media type has no space, and some clients leave its `+` unescaped.
        let wanted = parameters.get("artifactType").unwrap_or_default().replace(' ', "+");
        let (found, status) = match self.api.pull_referrers(call, name, subject, &wanted).await {
            Ok(answered) => (answered.value, answered.provenance.status),
            // To a client, a 404 would mean that there is no such API.
            Err(failure) if failure.reason == Reason::ImageNotFound => {
                (Vec::new(), CacheStatus::Miss)
            }
            Err(failure) => return Err(failure.into()),
        };
        let index = json!({
            "schemaVersion": 2,
            "mediaType": OCI_IMAGE_INDEX_MEDIA_TYPE,
            "manifests": Vec::from_iter(found.iter().map(index_entry)),
        });
        let length = found.iter().map(Descriptor::weight).sum();
        let mut reply = json_reply(call, length, index).await?;
        mark_if_stale(&mut reply, status);
        set(&mut reply, CONTENT_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE);
        if !wanted.is_empty() {
            set(&mut reply, "oci-filters-applied", "artifactType");
        }
        Ok(reply)
    }

    async fn tags(
        &self,
        call: &Call,
        name: &str,
        parameters: &Parameters,
    ) -> Result<Response, RegistryError> {
        /// A client that names no size gets pages of this many.
        const MAX_PAGE: usize = 10_000;
        #[derive(Serialize)]
        struct Page<'a> {
            name: &'a str,
            tags: &'a [&'a str],
        }

        let size = match parameters.get("n") {
            Some(text) => text.parse().map_err(|_| HttpError::invalid("n must be a number"))?,
            None => MAX_PAGE,
        };
        let size = size.min(MAX_PAGE);
        let last = parameters.get("last").unwrap_or_default();
        let all = self.api.pull_tags(call, name).await.map_err(unknown("NAME_UNKNOWN"))?;
        let after = all.value.iter().filter(|tag| *tag > last.as_str());
        let mut tags = Vec::from_iter(after.take(size + 1));
        let has_more = tags.len() > size;
        tags.truncate(size);
        let length = tags.iter().map(|tag| tag.len() + 3).sum();
        let mut reply = json_reply(call, length, Page { name, tags: &tags }).await?;
        mark_if_stale(&mut reply, all.provenance.status);
        if has_more && let Some(last) = tags.last() {
            let next = format!("</v2/{name}/tags/list?n={size}&last={last}>; rel=\"next\"");
            set(&mut reply, LINK, next);
        }
        Ok(reply)
    }
}

fn blob_reply(digest: &Digest, part: &BlobPart, body: Body) -> Response {
    let mut reply = reply(StatusCode::OK, BLOB, body);
    name_content(&mut reply, digest);
    set(&mut reply, ACCEPT_RANGES, "bytes");
    match part {
        BlobPart::Whole { size: None } => {}
        BlobPart::Whole { size: Some(size) } => set(&mut reply, CONTENT_LENGTH, size),
        BlobPart::Within { range, size } => {
            *reply.status_mut() = StatusCode::PARTIAL_CONTENT;
            set(&mut reply, CONTENT_LENGTH, range.end - range.start);
            let last = range.end - 1;
            set(&mut reply, CONTENT_RANGE, format!("bytes {}-{last}/{size}", range.start));
        }
        BlobPart::Beyond { size } => {
            *reply.status_mut() = StatusCode::RANGE_NOT_SATISFIABLE;
            set(&mut reply, CONTENT_RANGE, format!("bytes */{size}"));
        }
    }
    reply
}

/// The one that the document states, if that is a manifest's of its kind. It need not state any.
fn media_type(document: &[u8], kind: DocumentKind) -> &'static str {
    let document: TypedDocument = go_json::from_slice(document).unwrap_or_default();
    let stated = MANIFEST_MEDIA_TYPES.into_iter().find(|known| *known == &*document.media_type);
    match (stated, kind) {
        (Some(stated), _) if DocumentKind::of(stated) == Some(kind) => stated,
        (_, DocumentKind::Index) => OCI_IMAGE_INDEX_MEDIA_TYPE,
        (_, DocumentKind::Manifest) => OCI_IMAGE_MEDIA_TYPE,
    }
}

fn index_entry(referrer: &Descriptor) -> Value {
    let Descriptor { media_type, digest, size, artifact_type, annotations, .. } = referrer;
    let mut entry = json!({"mediaType": media_type, "digest": digest, "size": size});
    if !artifact_type.is_empty() {
        entry["artifactType"] = json!(artifact_type);
    }
    if !annotations.0.is_empty() {
        entry["annotations"] = json!(annotations);
    }
    entry
}

fn parse_digest(text: &str) -> Result<Digest, RegistryError> {
    let text = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
    text.parse::<Digest>()
        .map_err(|why| RegistryError::new("DIGEST_INVALID", HttpError::invalid(&why.to_string())))
}

fn name_content(reply: &mut Response, digest: &Digest) {
    set(reply, "docker-content-digest", digest);
    set(reply, ETAG, format!("\"{digest}\""));
}

/// In the form that the distribution spec gives for a warning.
fn mark_if_stale(reply: &mut Response, status: CacheStatus) {
    if status == CacheStatus::Stale {
        set(reply, WARNING, r#"299 - "stale: the registry is unavailable""#);
    }
}

fn set(reply: &mut Response, name: impl IntoHeaderName, value: impl ToString) {
    if let Ok(value) = HeaderValue::try_from(value.to_string()) {
        reply.headers_mut().insert(name, value);
    }
}
