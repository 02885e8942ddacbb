//! Listeners and transports. Each only translates to and from `api`.

pub mod admin;
mod body_timeout;
pub mod grpc;
pub mod http;
mod listener;
mod tls;

pub use listener::{Address, Connection, Listener, socket_address};
pub use tls::Tls;
