//! What the black-box tests share: the built binary, real servers and a scripted registry.
//!
//! A test binary includes this with `#[path = "../support/mod.rs"] mod support;`. Everything
//! listens on loopback and stops when dropped. Constructors of real servers return `None` where
//! the program is not installed; see [`tools`].

// Each test binary uses a different part.
#![allow(dead_code, unused_imports)]

pub mod api;
mod ca;
mod cli;
pub mod cluster;
mod daemon;
mod distribution;
mod folder;
pub mod http2;
mod image;
mod login;
mod process;
mod registry;
mod server;
pub mod tools;
mod valkey;
mod wait;

pub use api::{Client, Outcome, anonymous, inline, pod, reason, workload};
pub use ca::{Ca, Certificate};
pub use cli::{Cli, Output};
pub use cluster::Cluster;
pub use daemon::{Daemon, DaemonBuilder, Metrics};
pub use distribution::Distribution;
pub use folder::Folder;
pub use image::{Image, Manifest, sha256};
pub use login::{docker_config, password};
pub use process::{Process, Signal, free_port};
pub use registry::{Auth, Gate, Kind, Registry, Request};
pub use server::Server;
pub use valkey::Valkey;
pub use wait::{PATIENCE, eventually, in_time, until};
