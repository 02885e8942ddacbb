//! The flags of `--http-listen` and what it serves.

use clap::Args;

#[derive(Args, Debug)]
pub struct Http {}
