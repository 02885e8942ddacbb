//! The model test, properties and conventions, and what unit tests share.

#[cfg(test)]
pub mod api_server;
#[cfg(test)]
mod conventions;
#[cfg(test)]
mod helpers;
pub mod internals;

#[cfg(test)]
mod model;
#[cfg(test)]
mod properties;

#[cfg(test)]
pub use helpers::{candidates, cases, keyrings, store};
