//! The registry protocol: HTTP, token exchange, mirrors, the address guard and digest checks.
//!
//! Every request is made for an `Access`, and nothing here remembers a credential by host.
//!
//! A [`Client`] holds what all requests share, and builds a [`Session`] for each access. A session
//! is made of these parts. Each calls only the ones listed after it.
//!
//! | Part | Job |
//! |---|---|
//! | `ReferrerSearch`, `TagLister` | Read a whole list, page by page |
//! | `Puller` | Reads manifests and blobs, and checks their digests |
//! | `BlobStream` | Passes on a blob of any size, and checks its digest |
//! | `Requester` | Waits out rate limits, and tries each login of a credential |
//! | `Authenticator` | Presents one login, as the registry's challenge asks |
//! | `Challenges`, `BearerTokens`, `HostHealth` | Remember challenges, bearer tokens and outages |
//! | `Exchange` | Sends one request: redirects, retries, the timeout and the body's limit |

mod auth;
mod authorization;
mod blob_stream;
mod body;
mod call;
pub mod challenge;
mod challenges;
mod checkpoints;
mod client;
mod error;
mod exchange;
#[cfg(test)]
mod for_tests;
mod guard;
mod health;
mod hosts;
pub mod hosts_dir;
pub mod limits;
pub mod link;
mod node_files;
mod pull;
mod referrers;
mod registries_conf;
mod reload;
mod request;
mod route;
mod session;
mod status;
mod tags;
mod throttle;
mod token_service;
mod tokens;
mod transport;
mod verdict;

pub use blob_stream::{BlobStream, PIECE_BYTES};
pub use client::{Client, Settings};
pub use error::{Error, Refusal};
pub use hosts::{CriOSettings, HostRule, Hosts, MirrorCredentials};
pub use referrers::Referrers;
pub use registries_conf::NamedBy;
pub use route::PullRoute;
pub use session::{Approach, Session};
pub use tags::Progress;
pub use throttle::RetryPolicy;
pub use transport::{HttpTransport, Transport};
pub use verdict::{Granted, Verdict};

pub use crate::support::tls::Roots;
