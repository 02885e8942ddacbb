//! The HTTP transports.
