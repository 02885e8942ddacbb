//! The most that the daemon takes from a registry. `docs/operations.md` lists these for users.

use super::Error;

#[derive(Clone, Copy, Debug)]
pub struct BodyLimit {
    pub what: &'static str,
    pub bytes: u64,
    /// How many times `--registry-timeout` the request may take.
    pub patience: u32,
}

pub const MANIFEST: BodyLimit = BodyLimit { what: "the manifest", bytes: 4 << 20, patience: 1 };
pub const CONFIG: BodyLimit = BodyLimit { what: "the image config", bytes: 4 << 20, patience: 1 };
pub const TOKEN: BodyLimit = BodyLimit { what: "the token reply", bytes: 256 << 10, patience: 1 };
pub const TAG_PAGE: BodyLimit = BodyLimit { what: "a page of tags", bytes: 16 << 20, patience: 6 };
pub const REFERRERS_PAGE: BodyLimit =
    BodyLimit { what: "a page of referrers", bytes: 4 << 20, patience: 6 };
pub const ARTIFACT: BodyLimit = BodyLimit { what: "the artifact", bytes: 16 << 20, patience: 6 };

/// For a request whose status and headers are all that matter.
pub const IGNORED: BodyLimit = BodyLimit { what: "the reply", bytes: 0, patience: 1 };

/// An error body is cut here, not refused: its status is the answer.
pub const ERROR_BODY_BYTES: u64 = 16 << 10;
pub const REDIRECTS: usize = 10;
pub const TAGS: usize = 500_000;
pub const TAG_BYTES: usize = 24 << 20;
pub const PAGES: usize = 10_000;
pub const REFERRERS_BYTES: usize = 3 << 20;

impl BodyLimit {
    pub fn exceeded(self) -> Error {
        exceeded(self.what, bytesize::ByteSize(self.bytes))
    }
}

pub fn exceeded(what: &'static str, limit: impl ToString) -> Error {
    Error::TooLarge { what, limit: limit.to_string() }
}
