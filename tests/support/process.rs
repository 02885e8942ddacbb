//! Child processes that end with the test.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use super::{Folder, PATIENCE, eventually, wait::poll};

/// A command that inherits nothing but `PATH`: no proxy, cloud, cluster or Docker settings.
pub fn clean_command(program: impl AsRef<OsStr>, home: &Folder) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("HOME", home.root()).stdin(Stdio::null());
    command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

/// A loopback port that nothing listens on. It lies below the range that the kernel gives to
/// outgoing connections, so it stays free while its server restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    loop {
        let port = 12_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16;
        // It must not listen: a child that another test is spawning would hold the port until exec.
        let probe = tokio::net::TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).unwrap();
        if probe.bind(([127, 0, 0, 1], port).into()).is_ok() {
            return port;
        }
    }
}

/// A running program. Dropping it kills it, and shows its last output if the test failed.
pub struct Process {
    command: Command,
    child: Child,
    folder: Folder,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let folder = Folder::new();
        let log = File::options().create(true).append(true).open(folder.path("log")).unwrap();
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        Self { command, child, folder }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Standard output and error so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path("log")).unwrap()).into_owned()
    }

    /// Polls until `probe` gives a value. Fails at once if the program exits first.
    pub async fn wait_for<T>(&mut self, mut probe: impl AsyncFnMut(&Self) -> Option<T>) -> T {
        let program = self.command.get_program().display().to_string();
        let outcome = poll(async || {
            let exit = self.child.try_wait().unwrap();
            let value = probe(self).await;
            assert!(value.is_some() || exit.is_none(), "{program} exited: {exit:?}");
            value
        });
        // An API server needs several seconds of processor time to start.
        let outcome = tokio::time::timeout(3 * PATIENCE, outcome).await;
        outcome.unwrap_or_else(|_| panic!("timed out waiting for {program}"))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process to exit", async || self.child.try_wait().unwrap()).await
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Kills the program if it still runs, then runs the same command again.
    pub fn respawn(&mut self) {
        self.kill();
        self.child = self.command.spawn().unwrap();
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.folder
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            let tail = lines[lines.len().saturating_sub(25)..].join("\n");
            eprintln!("--- last output of {}\n{tail}", self.command.get_program().display());
        }
    }
}
