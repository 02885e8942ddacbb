//! Entry points for the fuzz targets and benchmarks. Not a stable interface.

#![allow(clippy::unwrap_used, reason = "a panic is how these fail")]

mod in_process;
mod parsers;

pub use in_process::InProcess;
pub use parsers::*;
