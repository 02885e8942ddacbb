//! Runs a command to its end.

use std::{ffi::OsStr, fs::File, process::Command};

use serde_json::Value;

use super::{Folder, Process, in_time, process::clean_command, tools};

/// A command line with an empty home folder and a clean environment.
pub struct Cli {
    command: Command,
    home: Folder,
}

#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended the program.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Cli {
    /// `imgmeta` with these arguments.
    pub fn new(args: &[&str]) -> Self {
        Self::program(tools::imgmeta()).args(args)
    }

    pub fn program(program: impl AsRef<OsStr>) -> Self {
        let home = Folder::new();
        Self { command: clean_command(program, &home), home }
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn current_dir(mut self, folder: &Folder) -> Self {
        self.command.current_dir(folder.root());
        self
    }

    pub fn stdin(mut self, content: impl AsRef<[u8]>) -> Self {
        self.command.stdin(File::open(self.home.write("stdin", content)).unwrap());
        self
    }

    /// Makes `config` the user's `~/.docker/config.json`.
    pub fn logged_in(self, config: &str) -> Self {
        self.home.write(".docker/config.json", config);
        self
    }

    pub async fn run(self) -> Output {
        let mut command = tokio::process::Command::from(self.command);
        let output =
            in_time("a command to end", command.kill_on_drop(true).output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Output {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Asserts success and returns standard output.
    pub async fn stdout(self) -> String {
        let output = self.run().await;
        assert_eq!(output.code, Some(0), "{}", output.stderr);
        output.stdout
    }

    /// Adds `-o json`, asserts success and parses standard output.
    pub async fn json(self) -> Value {
        let stdout = self.args(&["-o", "json"]).stdout().await;
        serde_json::from_str(&stdout).unwrap_or_else(|error| panic!("{error}: {stdout}"))
    }

    /// Asserts this exit code and returns standard error.
    pub async fn exits_with(self, code: i32) -> String {
        let output = self.run().await;
        assert_eq!(output.code, Some(code), "{output:?}");
        output.stderr
    }

    /// Starts a command that streams. Its home folder is gone by then, so use flags for files.
    pub fn spawn(self) -> Process {
        Process::spawn(self.command)
    }
}
