//! Drives the built binary as its users do, against real servers where they are installed.

#[path = "../support/mod.rs"]
mod support;

mod accounts;
mod admission;
mod api_server;
mod automation;
mod bindings;
mod caching;
mod callers;
mod calls;
mod cli;
mod command_line;
mod disk_cache;
mod distribution;
mod explaining;
mod fleet;
mod framing;
mod identities;
mod inventory;
mod isolation;
mod load;
mod manual;
mod node;
mod over_http;
mod pulling;
mod request_counts;
mod scene;
mod served_images;
mod serving;
mod shared_cache;
mod spans;
mod updating;
mod valkey_setups;
mod variables;
mod warming;
