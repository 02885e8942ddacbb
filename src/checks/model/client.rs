//! The real registry client, on the simulated network.

use std::sync::Arc;

use super::{process::ProcessId, registries::Network, settings::*, world::SharedWorld};
use crate::{
    image::Endpoint,
    registry::{self, Client, Hosts},
    sync::budget::Budget,
};

pub fn client(world: &SharedWorld, process: ProcessId, budget: Arc<Budget>) -> Arc<Client> {
    let mirror = Endpoint { authority: Some(MIRROR.into()), ..Endpoint::default() };
    let has_mirror = world.lock().setup.has_mirror;
    let declared = has_mirror.then(|| (BEARER.into(), vec![mirror, Endpoint::default()]));
    let hosts = Hosts::new(Default::default(), Vec::new(), Vec::new());
    hosts.declare(declared.into_iter().collect());
    let settings =
        registry::Settings { timeout: REGISTRY_TIMEOUT, max_token_age: TTL, loopback_http: false };
    Client::new(settings, hosts, Network(world.clone(), process), budget)
}
