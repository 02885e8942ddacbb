//! What the program's name makes of it: `imgmeta`, a kubectl plugin, or that plugin's completion.

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    path::Path,
};

use clap::{CommandFactory, FromArgMatches, parser::ValueSource};
use clap_complete::Shell;

use super::{Error, args::Command, environment, output};
use crate::app::config::Config;

const PLUGIN: &str = "kubectl-imgmeta";
const PLUGIN_COMPLETION: &str = "kubectl_complete-imgmeta";
/// Cobra's directive against offering files where there is no candidate.
const NO_FILES: &str = ":4";

fn is_called(name: &str) -> bool {
    let program = env::args_os().next().unwrap_or_default();
    Path::new(&program).file_stem().is_some_and(|stem| stem == name)
}

pub fn is_completing_for_kubectl() -> bool {
    is_called(PLUGIN_COMPLETION)
}

/// Exits on bad usage, and after printing help.
pub fn parse() -> Command {
    let is_plugin = is_called(PLUGIN);
    let mut parser = Command::command().mut_subcommand("serve", Config::with_environment);
    if is_plugin {
        parser = parser.bin_name("kubectl imgmeta");
    }
    let words = command_first(env::args_os().collect());
    let matches = environment::ignore_empty(parser.clone()).get_matches_from(words);
    if let Some((serve, flags)) =
        parser.find_subcommand("serve").zip(matches.subcommand_matches("serve"))
    {
        environment::check_limits(serve, flags).unwrap_or_else(|error| error.exit());
    }
    let mut command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let (Command::Ask(query), Some((_, flags))) = (&mut command, matches.subcommand()) {
        query.unset_empty_flags();
        let common = query.common();
        common.is_plugin = is_plugin;
        common.daemon.is_from_environment =
            flags.value_source("addr") == Some(ValueSource::EnvVariable);
    }
    command
}

/// kubectl takes these flags before a command too: `-n shop images` becomes `images -n shop`.
fn command_first(mut words: Vec<OsString>) -> Vec<OsString> {
    let mut next = 1;
    while let Some(word) = words.get(next).and_then(|word| word.to_str()) {
        next += match word.split_once('=').map_or(word, |(flag, _)| flag) {
            "-A" | "--all-namespaces" => 1,
            "-n" | "--namespace" | "--context" | "--kubeconfig" if word.contains('=') => 1,
            "-n" | "--namespace" | "--context" | "--kubeconfig" => 2,
            _ => break,
        };
    }
    if let Some(up_to_command) = words.get_mut(1..=next) {
        up_to_command.rotate_right(1);
    }
    words
}

pub fn print_completion_script(shell: Shell) -> Result<(), Error> {
    // Into memory, since the generator panics at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "imgmeta", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// kubectl passes the words so far, the last of which is to be completed.
pub fn complete_for_kubectl() -> Result<(), Error> {
    let mut words: Vec<OsString> = env::args_os().collect();
    if words.len() < 2 {
        words.resize(2, OsString::new());
    }
    let (last, folder) = (words.len() - 1, env::current_dir().ok());
    let candidates =
        clap_complete::engine::complete(&mut Command::command(), words, last, folder.as_deref());
    // Words that cannot be parsed have no completion, and that is no failure.
    for candidate in candidates.unwrap_or_default() {
        output::line(&candidate.get_value().to_string_lossy())?;
    }
    output::line(NO_FILES)
}
