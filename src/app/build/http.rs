//! From flags to the HTTP listeners.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::Problems;
use crate::{
    api::{Api, Authentication},
    app::{Error, config::Config},
    cluster::Cluster,
    server::Tls,
    support::Lifecycle,
};

pub struct Http {}

impl Http {
    pub(super) fn read(
        _config: &Config,
        _cluster: Option<&Arc<Cluster>>,
        _problems: &mut Problems,
    ) -> Self {
        Self {}
    }

    /// Binds each listener, and serves it in `servers` until the drain.
    pub async fn start(
        self,
        _api: &Arc<Api>,
        _authentication: Option<&Arc<Authentication>>,
        _tls: Option<&Tls>,
        _lifecycle: &Lifecycle,
        _servers: &mut JoinSet<()>,
    ) -> Result<(), Error> {
        Ok(())
    }
}
