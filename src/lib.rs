//! The `imgmeta` daemon and command line.
//!
//! Programs use imgmeta through its gRPC API, defined in `proto/`. This library exists for the
//! binary, and [`main`] is all that it offers.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admin;
mod app;
mod cache;
mod cli;
mod clock;
mod cluster;
mod commons;
mod config;
#[cfg(test)]
mod conventions;
mod credentials;
mod endpoint;
mod failure;
mod few;
mod flight;
mod grpc;
mod image;
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod internals;
mod json;
mod key;
mod lifecycle;
mod metrics;
mod pod;
#[cfg(test)]
mod properties;
mod proto;
mod registry;
mod reload;
mod resolver;
mod secret;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod testing;
mod text;
mod warm;

/// Runs the command line of this process.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
