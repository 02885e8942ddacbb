//! Splits the help of `imgmeta serve` into the flags that most users set, and the rest.

use clap::Arg;

/// The flags that `-h` lists.
const COMMON: [&str; 12] = [
    "listen",
    "http-listen",
    "log-level",
    "kubeconfig",
    "namespace",
    "ttl",
    "max-stale",
    "memory-limit",
    "cache-dir",
    "hosts-dir",
    "ca-file",
    "docker-config",
];

/// Moves a common flag under one heading, and leaves any other to `--help`.
pub fn common_first(flag: Arg) -> Arg {
    if flag.get_long().is_some_and(|name| COMMON.contains(&name)) {
        flag.help_heading("Common options")
    } else {
        flag.hide_short_help(true)
    }
}
