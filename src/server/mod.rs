//! Listeners and transports. Each only translates to and from `api`.

pub mod admin;
mod back_pressure;
mod body_timeout;
mod connection;
pub mod grpc;
pub mod http;
mod listener;
mod tls;

pub use connection::Connection;
pub use listener::{Address, Listener, bind_tcp, raise_file_limit, socket_address};
pub use tls::Tls;
