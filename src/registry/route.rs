//! The way that one runtime takes to a repository's content.

use std::sync::Arc;

use crate::image::{Caveat, Endpoint, Repository};

/// In the order to try, ending with the registry itself unless that is blocked.
pub type Endpoints = Arc<[Arc<Endpoint>]>;

/// All that the resolver needs to know of how a runtime pulls one name.
#[derive(Clone, Debug)]
pub struct PullRoute {
    pub endpoints: Endpoints,
    /// Whether the first endpoint that has the top manifest must supply everything else, as for
    /// CRI-O. containerd asks each endpoint again for each thing.
    pub stays_at_first_endpoint: bool,
    /// Whether the same name with a digest is asked of other endpoints.
    pub changes_when_pinned: bool,
    /// Set if a node may take another route, because of settings that the daemon cannot see.
    pub caveat: Option<Caveat>,
    /// The node's settings for it that the daemon does not follow.
    pub unfollowed: Vec<String>,
    /// One sentence for each source that is left out because it is blocked.
    pub unasked: Vec<String>,
}

impl PullRoute {
    pub(super) fn of_containerd(endpoints: Endpoints) -> Self {
        let unfollowed = endpoints.iter().flat_map(|it| &it.unfollowed).cloned().collect();
        Self {
            endpoints,
            stays_at_first_endpoint: false,
            changes_when_pinned: false,
            caveat: None,
            unfollowed,
            unasked: Vec::new(),
        }
    }

    pub(super) fn of_cri_o(endpoints: Endpoints) -> Self {
        Self { stays_at_first_endpoint: true, ..Self::of_containerd(endpoints) }
    }

    /// Whether a look-up along it needs nothing added or checked.
    pub fn is_plain(&self) -> bool {
        !self.changes_when_pinned && self.caveat.is_none()
    }

    /// Whether both are bound to give the same answer.
    pub fn is_like(&self, other: &Self, repository: &Repository) -> bool {
        let asked = |endpoint: &Arc<Endpoint>| {
            let name = endpoint.qualified.as_ref().unwrap_or(repository);
            let logins = endpoint.mirror(name.registry()).map(|_| endpoint.logins);
            (endpoint.own_name(name).into_owned(), logins)
        };
        let falls_back_alike = self.endpoints.len() == 1
            || self.stays_at_first_endpoint == other.stays_at_first_endpoint;
        falls_back_alike
            && self.changes_when_pinned == other.changes_when_pinned
            && self.caveat == other.caveat
            && self.endpoints.iter().map(asked).eq(other.endpoints.iter().map(asked))
    }
}
