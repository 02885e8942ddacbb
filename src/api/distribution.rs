//! The operations of the registry endpoint: the pull side of the OCI distribution API.
//!
//! Each names a [`ProxyPath`], and needs `get` on `layers` in that path's namespace.

use std::time::Duration;

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use tokio::sync::mpsc;

use super::{Api, Call, Replies, call::observed, proxy_path::ProxyPath};
use crate::{
    cluster::Permission,
    image::{
        BlobPart, ByteRange, Descriptor, Digest, Discovery, Failure, ImageRef, Reason, Repository,
        Selector, Tags,
    },
    metrics,
    registry::PIECE_BYTES,
    resolver::{self, Answered, Blob, RawManifest, Request},
    sync::budget::Tenant,
};

/// A reader that takes nothing for this long gives its turn up.
const READER_TIMEOUT: Duration = Duration::from_secs(60);

/// A blob, or a range of it, that is on its way from a registry.
pub struct PulledBlob {
    pub part: BlobPart,
    /// Ends in an error, short of its last bytes, unless the blob matches its digest.
    pub bytes: Replies<Bytes>,
}

impl Api {
    pub async fn pull_manifest(
        &self,
        call: &Call,
        path: &str,
        selector: Selector,
    ) -> Result<Answered<RawManifest>, Failure> {
        let pull = async {
            let (request, repository) = self.admit_pull(call, path).await?;
            resolver::raw_manifest(&self.resolver, &request, &repository, selector).await
        };
        observed("PullManifest", pull).await
    }

    pub async fn pull_tags(&self, call: &Call, path: &str) -> Result<Answered<Tags>, Failure> {
        let pull = async {
            let (request, repository) = self.admit_pull(call, path).await?;
            resolver::list_tags(&self.resolver, &request, &repository).await
        };
        observed("PullTags", pull).await
    }

    /// The manifests whose `subject` is this digest. A client reads cosign's tags by itself.
    pub async fn pull_referrers(
        &self,
        call: &Call,
        path: &str,
        subject: &Digest,
        artifact_type: &str,
    ) -> Result<Answered<Vec<Descriptor>>, Failure> {
        let pull = async {
            let (request, repository) = self.admit_pull(call, path).await?;
            let image = ImageRef::tagged(repository, "latest").at_digest(subject);
            let found =
                resolver::referrers(&self.resolver, &request, &image, artifact_type).await?;
            Ok(found.map(|(_, all)| {
                let listed = all
                    .iter()
                    .filter(|one| matches!(one.discovery, Discovery::Api | Discovery::FallbackTag));
                listed.map(|one| one.manifest.clone()).collect()
            }))
        };
        observed("PullReferrers", pull).await
    }

    /// `None` if the registry has the blob, and does not say how large it is.
    pub async fn blob_size(
        &self,
        call: &Call,
        path: &str,
        digest: &Digest,
    ) -> Result<Option<u64>, Failure> {
        let ask = async {
            let (request, repository) = self.admit_pull(call, path).await?;
            resolver::blob_size(&self.resolver, &request, &repository, digest).await
        };
        observed("BlobSize", ask).await
    }

    /// Takes the call, so that a blob that waits its turn counts among streams and not among calls.
    pub async fn pull_blob(
        &self,
        call: Call,
        path: &str,
        digest: &Digest,
        range: Option<ByteRange>,
    ) -> Result<PulledBlob, Failure> {
        let open = async {
            let (request, _) = self.admit_pull(&call, path).await?;
            let stream = self.open_stream(&call)?;
            // Apart from the namespace's own share, which is for its admission.
            call.memory.charge_to(Tenant::of("blob readers"))?;
            let mut memory = call.reserve_reply(PIECE_BYTES / 2).await?.into_stream();
            let waiting = call.detached();
            drop(call);

            let permit = tokio::select! {
                permit = resolver::blob_permit(&self.resolver, &request) => permit?,
                () = self.lifecycle.draining() => return Err(Failure::stopping()),
            };
            // The wait may have outlasted the caller's token or role.
            let (request, repository) = self.admit_pull(&waiting, path).await?;
            let blob =
                resolver::open_blob(&self.resolver, &request, &repository, digest, range, permit);
            let blob = blob.await?;

            let (sender, receiver) = mpsc::channel(1);
            let pieces = stream::try_unfold(receiver, next_piece);
            let pulled = PulledBlob {
                part: blob.part().clone(),
                bytes: stream.serve(pieces.map_ok(move |piece| memory.attach(piece))),
            };
            tokio::spawn(pass_on(blob, format!("{repository}@{digest}"), sender));
            Ok(pulled)
        };
        observed("PullBlob", open).await
    }

    async fn admit_pull(&self, call: &Call, path: &str) -> Result<(Request, Repository), Failure> {
        let ProxyPath { scope, repository } = path.parse()?;
        let scope =
            self.checks.authorize_scope(&call.caller, Permission::GET_LAYERS, scope).await?;
        Ok((self.request(call, scope, None)?, repository))
    }
}

/// What [`Blob::next`] gave.
type Piece = Result<Option<Bytes>, Failure>;

/// Runs in a task of its own, since a reply whose reader has stalled is not polled, and so could
/// never give up the blob's permit.
async fn pass_on(mut blob: Blob, name: String, reader: mpsc::Sender<Piece>) {
    loop {
        let piece = tokio::select! {
            piece = blob.next() => piece,
            () = reader.closed() => return,
        };
        // Its reader sees only a broken connection.
        if let Err(failure) = &piece {
            tracing::info!(blob = name, reason = failure.reason.as_str(), error = %failure, "cannot serve a blob");
        }
        let length = piece.as_ref().ok().and_then(Option::as_ref).map(Bytes::len);
        let sent = reader.send_timeout(piece, READER_TIMEOUT).await;
        let (Ok(()), Some(length)) = (sent, length) else { return };
        metrics::http::blob_bytes(length);
    }
}

async fn next_piece(
    mut pieces: mpsc::Receiver<Piece>,
) -> Result<Option<(Bytes, mpsc::Receiver<Piece>)>, Failure> {
    let piece = pieces.recv().await.ok_or_else(|| {
        Reason::InvalidRequest.because(format!("the reader took nothing for {READER_TIMEOUT:?}"))
    })?;
    Ok(piece?.map(|bytes| (bytes, pieces)))
}
