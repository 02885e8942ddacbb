//! The `imgmeta` daemon and command line.
//!
//! Programs use imgmeta through its API, defined in `proto/`. This library exists for the binary,
//! and [`main`] is all that it offers.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admission;
mod api;
mod app;
mod cache;
#[cfg(any(test, feature = "internals"))]
mod checks;
mod cli;
mod cluster;
mod credentials;
mod image;
mod inventory;
mod metrics;
mod proto;
mod registry;
mod resolver;
mod server;
mod signatures;
mod support;
mod sync;
mod warming;

#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub use checks::internals;

/// Runs the command line of this process.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
