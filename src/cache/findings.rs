//! What was found in a list of attachments, so that no signature is read or checked twice.
//!
//! A finding is a pure function of the list and the demand, so like a view it needs no invalidation
//! and decides nothing about access. Its key holds the list, which only a grant gives.

use futures::future::join_all;

use super::{Cache, Value};
use crate::{
    signatures::{Finding, Signature},
    support::Key,
    sync::budget::Tenant,
};

impl Cache {
    pub fn finding(&self, key: &Key, reader: Tenant) -> Option<Finding> {
        let value = self.values.get(key, Some(reader))?;
        if let Value::Finding(finding) = value { Some(finding) } else { None }
    }

    pub fn keep_finding(&self, key: Key, finding: Finding, reader: Tenant) {
        let _guard = self.write_lock.lock();
        self.values.insert(key, Value::Finding(finding), reader);
    }

    /// Brings in a signature that an earlier run or another replica has verified.
    pub async fn recover_finding(&self, key: Key, reader: Tenant) -> Option<Finding> {
        for tier in &self.tiers {
            if let Some(signature) = tier.signature(key).await {
                let finding = Finding::Signed(signature.into());
                self.keep_finding(key, finding.clone(), reader);
                return Some(finding);
            }
        }
        None
    }

    /// Stores a signature in the tiers, or extends its stay.
    pub async fn share_finding(&self, key: Key, signature: &Signature, is_new: bool) {
        join_all(self.tiers.iter().map(|tier| tier.put_signature(key, signature, is_new))).await;
    }
}
