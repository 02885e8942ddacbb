//! Keeps CRI-O's registry settings in step with OpenShift's API.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch::Receiver, time::sleep};

use crate::{
    cluster::Cluster,
    image::Nodes,
    registry::{CriOSettings, Hosts},
};

const INTERVAL: Duration = Duration::from_secs(10);

/// Asks only while some node runs CRI-O, so no other cluster sees a request.
pub struct OpenShiftFollower {
    cluster: Arc<Cluster>,
    hosts: Hosts,
    nodes: Receiver<Arc<Nodes>>,
    settings: CriOSettings,
    has_failed: bool,
}

impl OpenShiftFollower {
    pub fn new(cluster: Arc<Cluster>, hosts: Hosts, nodes: Receiver<Arc<Nodes>>) -> Self {
        let settings = CriOSettings::Unread("they have not been read yet".to_owned());
        hosts.declare_for_cri_o(settings.clone());
        Self { cluster, hosts, nodes, settings, has_failed: false }
    }

    /// Reads the settings once, if they matter. After a failure, the last that were read stay.
    pub async fn refresh(&mut self) {
        if !has_cri_o(&self.nodes.borrow()) {
            return;
        }
        let read = self.cluster.openshift_config().await;
        if let Err(error) = &read
            && !self.has_failed
        {
            tracing::warn!(error, "OpenShift's mirrors cannot be read");
        }
        self.has_failed = read.is_err();
        let settings = match read {
            Ok(config) => config.as_ref().map(CriOSettings::from).unwrap_or_default(),
            Err(cause) if matches!(self.settings, CriOSettings::Unread(_)) => {
                CriOSettings::Unread(cause)
            }
            Err(_) => return,
        };
        if settings != self.settings {
            if matches!(settings, CriOSettings::Known(_)) {
                tracing::info!("read OpenShift's mirror sets and image config");
            }
            self.hosts.declare_for_cri_o(settings.clone());
            self.settings = settings;
        }
    }

    /// Refreshes for as long as it is polled.
    pub async fn run(mut self) {
        loop {
            if has_cri_o(&self.nodes.borrow()) {
                sleep(INTERVAL).await;
            } else if self.nodes.wait_for(|nodes| has_cri_o(nodes)).await.is_err() {
                return;
            }
            self.refresh().await;
        }
    }
}

fn has_cri_o(nodes: &Nodes) -> bool {
    nodes.runtimes().iter().any(|runtime| runtime.is_cri_o())
}
