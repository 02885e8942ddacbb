//! The HTTP listener.

mod admission;
mod callers;
mod client;
mod json;
mod policies;
mod push;
mod webhook;
