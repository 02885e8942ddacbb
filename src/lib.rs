//! The `imgmeta` daemon and command line.

mod credentials;
mod endpoint;
mod image;
mod secret;
#[cfg(test)]
mod testing;
mod text;
