//! The most that the daemon takes from a registry. `docs/operations.md` lists these for users.

use super::Error;

/// The size, time and memory that one kind of body may take.
#[derive(Clone, Copy, Debug)]
pub struct BodyLimit {
    pub what: &'static str,
    pub bytes: u64,
    /// How many times `--registry-timeout` the request may take.
    pub timeouts: u32,
    /// How many times its length is reserved: once for itself, and the rest for what parsing builds.
    pub copies: usize,
}

const DOCUMENT: BodyLimit = BodyLimit { what: "the reply", bytes: 4 << 20, timeouts: 1, copies: 6 };
const LARGE: BodyLimit = BodyLimit { what: "the reply", bytes: 16 << 20, timeouts: 6, copies: 1 };

pub const MANIFEST: BodyLimit = BodyLimit { what: "the manifest", ..DOCUMENT };
pub const CONFIG: BodyLimit = BodyLimit { what: "the image config", ..DOCUMENT };
pub const TOKEN: BodyLimit = BodyLimit { what: "the token reply", bytes: 256 << 10, ..DOCUMENT };
pub const REFERRERS_PAGE: BodyLimit =
    BodyLimit { what: "a page of referrers", timeouts: 6, ..DOCUMENT };
pub const TAG_PAGE: BodyLimit = BodyLimit { what: "a page of tags", ..LARGE };
/// The tags of all pages so far, with space for one page more.
pub const TAG_LINES: BodyLimit =
    BodyLimit { what: "the tag list", bytes: TAG_BYTES as u64 + TAG_PAGE.bytes, ..LARGE };
pub const ARTIFACT: BodyLimit = BodyLimit { what: "the artifact", ..LARGE };
/// An SBOM or other document, once it has been unwrapped.
pub const ATTACHED_DOCUMENT_BYTES: u64 = 64 << 20;
/// Such a document in an envelope's base64. One that is larger than `ARTIFACT` is never cached.
pub const ATTACHED_LAYER: BodyLimit = BodyLimit { bytes: 86 << 20, timeouts: 12, ..ARTIFACT };

/// A pull-through cache may fetch a whole layer before it answers. The body has no limit.
pub const STREAMED: BodyLimit = BodyLimit { what: "a layer", bytes: 0, ..LARGE };

/// For a request whose status and headers are what matters. Its body is read as an error's is.
pub const IGNORED: BodyLimit = BodyLimit { bytes: 0, ..DOCUMENT };
/// A longer one is dropped, not refused: its status is the answer.
pub const ERROR_BODY: BodyLimit = BodyLimit { bytes: 16 << 10, copies: 1, ..DOCUMENT };

pub const REDIRECTS: usize = 10;
pub const TAGS: usize = 500_000;
pub const TAG_BYTES: usize = 24 << 20;
pub const PAGES: usize = 10_000;
pub const REFERRERS_BYTES: usize = 3 << 20;
pub const UNTYPED_REFERRERS: usize = 1024;

impl BodyLimit {
    pub fn exceeded(self) -> Error {
        exceeded(self.what, bytesize::ByteSize(self.bytes))
    }
}

pub fn exceeded(what: &'static str, limit: impl ToString) -> Error {
    Error::TooLarge { what, limit: limit.to_string() }
}
