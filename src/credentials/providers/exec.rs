//! Runs a program that prints a credential, and contains it if it misbehaves.

use std::{
    io,
    process::{ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};
use zeroize::Zeroizing;

use crate::credentials::ProviderError;

const MAX_OUTPUT: usize = 1 << 20;

/// How a plugin or helper ended, and what it printed.
pub struct Output {
    pub status: ExitStatus,
    stdout: Zeroizing<Vec<u8>>,
}

impl Output {
    pub fn stdout(&self) -> &[u8] {
        &self.stdout
    }

    pub fn succeeded(self) -> Result<Self, ProviderError> {
        if self.status.success() {
            return Ok(self);
        }
        Err(ProviderError::Exited(format!("the program failed ({})", self.status)))
    }

    /// Serde's own message could quote the output, so only the position is kept.
    pub fn json<T: serde::de::DeserializeOwned>(&self, expected: &str) -> Result<T, ProviderError> {
        serde_json::from_slice(&self.stdout).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            ProviderError::Failed(format!(
                "the output is not {expected} (line {line}, column {column})"
            ))
        })
    }
}

/// Dropping the future kills the program, and with it the process group that it leads, if any.
/// Standard error is discarded, since nothing says that it is free of credentials.
pub async fn run(command: &mut Command, input: &[u8]) -> Result<Output, ProviderError> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    converse(command, input).await.map_err(|error| {
        let program = command.as_std().get_program().display();
        ProviderError::Failed(format!("running {program}: {error}"))
    })
}

async fn converse(command: &mut Command, input: &[u8]) -> io::Result<Output> {
    let mut running = Running(command.spawn()?);
    if let Some(mut stdin) = running.0.stdin.take() {
        // A program may answer without reading, so a closed pipe is no failure.
        let _ = stdin.write_all(input).await;
    }
    let mut stdout = Zeroizing::new(Vec::new());
    if let Some(pipe) = running.0.stdout.take() {
        pipe.take(MAX_OUTPUT as u64 + 1).read_to_end(&mut stdout).await?;
    }
    if stdout.len() > MAX_OUTPUT {
        return Err(io::Error::other("it printed more than 1 MiB"));
    }
    Ok(Output { status: running.0.wait().await?, stdout })
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // A reaped child has no ID, so the signal cannot reach a later holder of the number.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
