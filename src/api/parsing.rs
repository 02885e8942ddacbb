//! Bounds what a request turns into when it is parsed. Its length says little of that: `{},` takes
//! three bytes, and hundreds as a container.

use super::{Call, Caller, convert::invalid, report};
use crate::{
    image::{Failure, Reason},
    proto,
    support::json::count_values,
};

/// A request up to this long is parsed without being measured first.
pub const SMALL_REQUEST_BYTES: usize = 8 << 10;
/// A pod near the API server's own limit on size has fewer.
const MAX_VALUES: usize = 100_000;
/// The reservation for a request's length covers this many.
const ORDINARY_VALUES: usize = 2_000;
/// As an item of one of the daemon's own types, in a list that has room to grow.
const VALUE_BYTES: usize = 512;
/// As a map of its own in a tree, and then in a copy of that tree.
const TREE_VALUE_BYTES: usize = 1536;

/// What so many values take beyond the request's own reservation.
fn extra_bytes(values: usize, each: usize) -> Result<usize, Failure> {
    if values > MAX_VALUES {
        let why = format!("the request exceeds the limit of {MAX_VALUES} values");
        return Err(Reason::TooLarge.because(why));
    }
    Ok(values.saturating_sub(ORDINARY_VALUES) * each)
}

fn extra_for_json(json: &[u8]) -> Result<usize, Failure> {
    if json.len() <= SMALL_REQUEST_BYTES {
        return Ok(0);
    }
    extra_bytes(count_values(json), VALUE_BYTES)
}

impl Call {
    /// Comes before `json` is parsed into the daemon's own types.
    pub async fn reserve_json(&self, json: &[u8]) -> Result<(), Failure> {
        self.reserve_extra(extra_for_json(json)).await
    }

    /// Comes before a document of so many values is parsed into a tree.
    pub async fn reserve_tree(&self, values: usize) -> Result<(), Failure> {
        self.reserve_extra(extra_bytes(values, TREE_VALUE_BYTES)).await
    }

    /// Comes before a request to `path` is decoded from protobuf.
    pub async fn reserve_protobuf(&self, path: &str, request: &[u8]) -> Result<(), Failure> {
        if request.len() <= SMALL_REQUEST_BYTES {
            return Ok(());
        }
        let method = path.rsplit('/').next().unwrap_or_default();
        let items = proto::wire::count_items(method, request);
        let items = items.ok_or_else(|| invalid("the request is not valid protobuf"));
        self.reserve_tree(items.inspect_err(report)?).await
    }

    async fn reserve_extra(&self, bytes: Result<usize, Failure>) -> Result<(), Failure> {
        let bytes = bytes.inspect_err(report)?;
        if bytes == 0 || self.caller.is_carried(bytes).await.inspect_err(report)? {
            return Ok(());
        }
        self.memory.reserve_more(bytes).inspect_err(report)
    }
}

impl Caller {
    /// As [`Call::reserve_json`], for a body that must be parsed to find its sender's proof.
    pub fn hold_json(&self, json: &[u8]) -> Result<(), Failure> {
        self.hold(extra_for_json(json).inspect_err(report)?);
        Ok(())
    }
}
