//! The HTTP listener.

mod admission;
mod callers;
mod client;
mod dense;
mod gatekeeper;
mod json;
mod policies;
mod push;
mod replicas;
mod stopping;
mod strangers;
mod streams;
mod webhook;
