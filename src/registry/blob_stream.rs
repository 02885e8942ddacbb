//! A blob of any size, passed on as it arrives and checked against its digest.

use std::{collections::VecDeque, mem, sync::Arc, time::Duration};

use aws_lc_rs::digest::{Context, SHA256, SHA384, SHA512};
use bytes::Bytes;
use http::{Method, StatusCode, header};
use reqwest::Response;
use tokio::{
    task::yield_now,
    time::{Instant, timeout_at},
};
use url::Url;

use super::{
    Error,
    call::{RegistryRequest, Reply},
    checkpoints::Checkpoints,
    guard, limits,
    pull::named_digest,
    request::Requester,
    transport::{classify, host_of},
};
use crate::image::{BlobPart, ByteRange, Digest};

/// How much is hashed between two turns of the other tasks, and passed on at a time.
pub const PIECE_BYTES: usize = 64 << 10;

/// The bytes of one blob, or of one range of it.
///
/// A digest covers the whole blob, so all of it is read whatever the range. The last piece is held
/// back until the digest is known to match: a reader never gets the whole of something wrong, and
/// gets nothing of a wrong blob that is shorter than two pieces.
///
/// A tenant's own registry can redirect to any page that the daemon reaches. So bytes go out before
/// they are checked only if they come from a public address, or from a server that says which
/// digest they have. Anything else is read twice: once to check it, and once to pass it on.
pub struct BlobStream {
    requester: Arc<Requester>,
    response: Response,
    url: Url,
    digest: Digest,
    part: BlobPart,
    reading: Reading,
    /// `None` once the digest has matched.
    hash: Option<Context>,
    /// How many bytes have been hashed.
    position: u64,
    /// What has arrived, and has yet to be hashed.
    arrived: Bytes,
    filling: Vec<u8>,
    pieces: VecDeque<Bytes>,
    /// How long the registry may take over one piece.
    timeout: Duration,
}

enum Reading {
    Only,
    /// Nothing of it is passed on, unless its end comes first.
    First(Checkpoints),
    /// It must not depart from the first.
    Second(Checkpoints),
}

impl BlobStream {
    /// Asks for the blob, and reads no more than the reply's head.
    pub(super) async fn open(
        requester: &Arc<Requester>,
        digest: &Digest,
        range: Option<ByteRange>,
    ) -> Result<Self, Error> {
        let reply = requester.send(request_for(requester, digest)?).await?;
        let is_labelled = named_digest(&reply).as_ref() == Some(digest);
        let Reply { unread, url, .. } = reply;
        let response = unread.ok_or_else(|| Error::DigestMismatch(digest.clone()))?;
        let reading = if is_labelled || guard::is_from_public_address(&url, &response) {
            Reading::Only
        } else {
            Reading::First(Checkpoints::new(requester.exchange().account()))
        };
        let algorithm = match digest {
            Digest::Sha256(_) => &SHA256,
            Digest::Sha384(_) => &SHA384,
            Digest::Sha512(_) => &SHA512,
        };
        Ok(Self {
            requester: requester.clone(),
            part: BlobPart::new(range, response.content_length()),
            reading,
            response: *response,
            url,
            digest: digest.clone(),
            hash: Some(Context::new(algorithm)),
            position: 0,
            arrived: Bytes::new(),
            filling: Vec::new(),
            pieces: VecDeque::new(),
            timeout: requester.exchange().timeout() * limits::STREAMED.timeouts,
        })
    }

    pub fn part(&self) -> &BlobPart {
        &self.part
    }

    /// `None` comes only once the digest has matched.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        self.read_ahead().await?;
        let is_unchecked = self.hash.is_some() && !self.pieces.is_empty();
        if is_unchecked && matches!(self.reading, Reading::First(_)) {
            Box::pin(self.check_and_start_again()).await?;
        }
        Ok(self.pieces.pop_front())
    }

    async fn check_and_start_again(&mut self) -> Result<(), Error> {
        while self.hash.is_some() {
            self.pieces.clear();
            self.read_ahead().await?;
        }
        let again = Self::open(&self.requester, &self.digest, None).await?;
        let first = mem::replace(self, again);
        self.part = first.part;
        if let Reading::First(checkpoints) = first.reading {
            self.reading = Reading::Second(checkpoints);
        }
        self.read_ahead().await
    }

    /// Reads until there is a piece to pass on, and so to the end of a short blob.
    pub async fn read_ahead(&mut self) -> Result<(), Error> {
        if matches!(self.part, BlobPart::Beyond { .. }) {
            return Ok(());
        }
        while self.hash.is_some() && self.pieces.len() < 2 {
            let deadline = Instant::now() + self.timeout;
            let read = timeout_at(deadline, self.read_piece()).await;
            read.map_err(|_| Error::Timeout { host: host_of(&self.url), limit: self.timeout })??;
            // Or a fast registry would keep hits waiting for this thread.
            yield_now().await;
        }
        Ok(())
    }

    async fn read_piece(&mut self) -> Result<(), Error> {
        let mut left = PIECE_BYTES;
        while left > 0 {
            if self.arrived.is_empty() {
                match self.response.chunk().await.map_err(|error| classify(error, &self.url))? {
                    Some(chunk) => self.arrived = chunk,
                    None => return self.finish(),
                }
            }
            let room = left.min(PIECE_BYTES - self.filling.len());
            let bytes = self.arrived.split_to(room.min(self.arrived.len()));
            left -= bytes.len();
            self.take(&bytes);
        }
        self.pass_checkpoint()
    }

    fn pass_checkpoint(&mut self) -> Result<(), Error> {
        match (&mut self.reading, &self.hash) {
            (Reading::First(checkpoints), Some(hash)) => Ok(checkpoints.push(hash)?),
            (Reading::Second(checkpoints), Some(hash)) => {
                let is_same = checkpoints.next_is(hash);
                is_same.then_some(()).ok_or_else(|| Error::DigestMismatch(self.digest.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Hashes `bytes`, and keeps those that are in the range. They are copied, since a slice would
    /// keep the whole of the HTTP client's buffer alive.
    fn take(&mut self, bytes: &[u8]) {
        if let Some(hash) = &mut self.hash {
            hash.update(bytes);
        }
        let start = self.position;
        self.position += bytes.len() as u64;
        let wanted = self.part.offsets();
        let [from, to] =
            [wanted.start, wanted.end].map(|at| (at.clamp(start, self.position) - start) as usize);
        self.filling.extend_from_slice(&bytes[from..to]);
        if self.filling.len() == PIECE_BYTES {
            let full = mem::replace(&mut self.filling, Vec::with_capacity(PIECE_BYTES));
            self.pieces.push_back(full.into());
        }
    }

    fn finish(&mut self) -> Result<(), Error> {
        if self.hash.clone().is_none_or(|hash| hash.finish().as_ref() != self.digest.hash()) {
            return Err(Error::DigestMismatch(self.digest.clone()));
        }
        self.hash = None;
        if !self.filling.is_empty() {
            self.pieces.push_back(mem::take(&mut self.filling).into());
        }
        Ok(())
    }
}

/// The size that the registry states for a blob. A proxy may refuse HEAD for one that it has yet to
/// fetch, so only a GET says no. Its body is dropped.
pub(super) async fn stated_size(
    requester: &Requester,
    digest: &Digest,
) -> Result<Option<u64>, Error> {
    let get = request_for(requester, digest)?;
    let reply = match requester.send(RegistryRequest { method: Method::HEAD, ..get.clone() }).await
    {
        Err(Error::Refused(refusal)) if refusal.status != StatusCode::UNAUTHORIZED => {
            requester.send(get).await?
        }
        Err(Error::Unexpected { .. }) => requester.send(get).await?,
        result => result?,
    };
    Ok(reply.header(header::CONTENT_LENGTH).and_then(|length| length.parse().ok()))
}

fn request_for(requester: &Requester, digest: &Digest) -> Result<RegistryRequest, Error> {
    let url = requester.exchange().repository_url(&format!("blobs/{digest}"))?;
    Ok(RegistryRequest { is_streamed: true, ..RegistryRequest::get(url, limits::STREAMED) })
}
