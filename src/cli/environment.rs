//! Variables that are set but empty, as templates and Compose files leave the ones they do not use.

use std::{env, ffi::OsStr};

use clap::{Arg, ArgMatches, Command, error::ErrorKind};

/// Without one of these the daemon serves more, so an empty one may be a list that went missing.
const LIMITS: [&str; 3] =
    ["IMGMETA_NAMESPACE", "IMGMETA_ALLOW_REGISTRY", "IMGMETA_SOURCE_NAMESPACE"];
/// Without either of these the daemon trusts its callers.
const AUTHENTICATION: [&str; 2] = ["IMGMETA_TOKEN_AUDIENCE", "IMGMETA_CLIENT_CA_FILE"];

/// Makes `command` and its subcommands read an empty variable as an absent one.
pub fn ignore_empty(command: Command) -> Command {
    command
        .mut_args(|flag| if flag.get_env().is_some_and(is_empty) { flag.env(None) } else { flag })
        .mut_subcommands(ignore_empty)
}

/// Fails where an empty variable would have lifted a limit of `serve`, whose flags are `given`.
pub fn check_limits(serve: &Command, given: &ArgMatches) -> Result<(), clap::Error> {
    let is_given = |variable: &str| {
        let reads_it = |flag: &&Arg| flag.get_env().is_some_and(|name| name == variable);
        serve.get_arguments().filter(reads_it).any(|flag| given.contains_id(flag.get_id().as_str()))
    };
    let mut limits = LIMITS.to_vec();
    if given.contains_id("tls_cert_file") && !AUTHENTICATION.into_iter().any(is_given) {
        limits.extend(AUTHENTICATION);
    }
    match limits.into_iter().find(|name| is_empty(name.as_ref()) && !is_given(name)) {
        Some(name) => Err(clap::Error::raw(
            ErrorKind::InvalidValue,
            format!("{name} is empty: give it a value, or unset it to lift that limit\n"),
        )),
        None => Ok(()),
    }
}

fn is_empty(variable: &OsStr) -> bool {
    env::var_os(variable).is_some_and(|value| value.is_empty())
}
