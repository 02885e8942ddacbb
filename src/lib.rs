//! The `imgmeta` daemon and command line.

mod cache;
mod clock;
mod cluster;
mod commons;
mod credentials;
mod endpoint;
mod failure;
mod flight;
mod image;
mod json;
mod key;
mod lifecycle;
mod metrics;
mod pod;
mod proto;
mod registry;
mod reload;
mod resolver;
mod secret;
#[cfg(test)]
mod testing;
mod text;
mod warm;
