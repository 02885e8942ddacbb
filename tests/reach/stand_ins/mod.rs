//! Stand-ins for what cannot run here: the internet, the clouds' token services and plugins.

// A build without a cloud's feature leaves its stand-in unused.
#![cfg_attr(not(all(feature = "aws", feature = "azure", feature = "google")), allow(unused))]

pub mod clouds;
pub mod federation;
mod internet;
mod plugin;
mod service;

pub use internet::Internet;
pub use plugin::{Plugins, answer};
pub use service::{Call, Service};

use crate::support::{Daemon, api::*};

pub async fn explain(daemon: &Daemon, image: &str, identity: &Identity) -> Vec<Attempt> {
    let (image, identity) = (image.into(), Some(identity.clone()));
    let request = ExplainRequest { image, identity, dry_run: false };
    daemon.client().explain(request).await.unwrap().into_inner().attempts
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}
