//! Whatever the node reaches: plugins, clouds, mirrors, private CAs, proxies and static entries.
//!
//! Clouds are loopback stand-ins, reached under their real names through a proxy that knows no
//! other route.

#[path = "../support/mod.rs"]
mod support;

mod accounts;
mod api_server;
#[cfg(feature = "aws")]
mod aws;
#[cfg(feature = "azure")]
mod azure;
#[cfg(all(feature = "aws", feature = "azure", feature = "google"))]
mod chain;
mod cri_o;
mod default_hosts;
mod docker_config;
#[cfg(feature = "google")]
mod google;
mod helpers;
mod k3s;
mod mirrors;
mod own_config;
mod plugins;
mod proxies;
mod restarts;
mod reverse_proxies;
mod skopeo;
mod stand_ins;
mod static_entries;
mod tls;
