//! One copy of a namespace's bindings for all the streams that hold it.

use std::sync::Arc;

use super::Warmer;
use crate::{
    cluster::Binding,
    sync::budget::{Exhausted, Reservation, Tenant},
};

pub struct SharedList {
    pub bindings: Vec<Binding>,
    _memory: Reservation,
}

impl Warmer {
    /// No older than `revision`. The first to ask pays for it.
    pub fn shared_list(
        &self,
        namespace: &Arc<str>,
        revision: u64,
        tenant: Tenant,
    ) -> Result<Arc<SharedList>, Exhausted> {
        let mut fits = Ok(());
        let list = self.lists.get((namespace.clone(), revision), || {
            let bindings = self.cluster.bindings(namespace);
            let mut memory = self.cache.budget().account(tenant);
            fits = memory.try_grow(bindings.iter().map(Binding::weight).sum());
            SharedList { bindings, _memory: memory }
        });
        fits.map(|()| list)
    }
}
