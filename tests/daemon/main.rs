//! Drives the built binary as its users do, against real servers where they are installed.

#[path = "../support/mod.rs"]
mod support;

mod admission;
mod api_server;
mod automation;
mod bindings;
mod caching;
mod callers;
mod calls;
mod cli;
mod distribution;
mod explaining;
mod framing;
mod identities;
mod isolation;
mod pulling;
mod request_counts;
mod scene;
mod serving;
mod shared_cache;
mod valkey_setups;
mod warming;
