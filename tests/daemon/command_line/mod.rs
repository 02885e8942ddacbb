//! The command line, as kubectl users use it.
