//! The commands, and their exit codes.

mod args;
mod bindings;
mod commands;
mod doctor;
mod document;
mod environment;
mod files;
mod follow;
mod images;
mod in_process;
mod invocation;
mod keep;
mod manifest;
mod output;
mod pod;
mod render;
mod report;
mod scan;
mod secrets;
mod session;
mod signatures;
mod target;
mod update;

use std::{io, process::ExitCode};

use args::Command;
use tonic::Code;
use tonic_types::StatusExt;

use crate::{app, image::Reason, proto, server::grpc};

/// More would only cost memory: a sidecar on a 96-core node has no use for 96 threads.
const MAX_WORKER_THREADS: usize = 8;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}")]
    Usage(String),
    #[error("{}", .0.message())]
    Call(#[from] tonic::Status),
    /// The output already says it, and only the exit code is left to give.
    #[error("{}", .0.message)]
    Shown(proto::Failure),
    #[error("the check listed something")]
    Listed,
    #[error(transparent)]
    App(#[from] app::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{0}")]
    Other(String),
}

pub fn main() -> ExitCode {
    let result = match invocation::is_completing_for_kubectl() {
        true => invocation::complete_for_kubectl(),
        false => run(invocation::parse()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all it wants, as with `| head`.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            error.print();
            ExitCode::from(error.exit_code())
        }
    }
}

fn run(command: Command) -> Result<(), Error> {
    let threads =
        std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKER_THREADS);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = match command {
        Command::Serve(config) => runtime.block_on(app::serve(*config)).map_err(Error::from),
        Command::Ask(query) => runtime.block_on(commands::run(*query)),
        Command::Doctor(flags) => runtime.block_on(doctor::run(flags)),
        Command::Completion { shell } => invocation::print_completion_script(shell),
    };
    // A DNS query that hangs must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    result
}

impl Error {
    fn print(&self) {
        match self {
            Self::Shown(_) | Self::Listed => {}
            Self::App(app::Error::Settings(problems)) => {
                problems.iter().for_each(|problem| output::long_note("error", problem))
            }
            Self::Call(status) => match status.get_details_error_info() {
                Some(info) => output::note("error", &format!("{}: {self}", info.reason)),
                None => output::note("error", &self.to_string()),
            },
            _ => output::note("error", &self.to_string()),
        }
    }

    fn reason(&self) -> Option<Reason> {
        match self {
            Self::Call(status) => Reason::named(&status.get_details_error_info()?.reason),
            Self::Shown(failure) => Reason::named(&failure.reason),
            _ => None,
        }
    }

    fn exit_code(&self) -> u8 {
        if self.reason().is_some_and(Reason::is_unverified) {
            return 6;
        }
        let code = match self {
            Self::Listed => return 6,
            Self::Usage(_) | Self::App(app::Error::Settings(_)) => Code::InvalidArgument,
            Self::Call(status) => {
                let info = status.get_details_error_info();
                info.and_then(|info| code_for_exit(&info.reason)).unwrap_or(status.code())
            }
            Self::Shown(failure) => code_for_exit(&failure.reason).unwrap_or(Code::Unknown),
            Self::App(_) | Self::Io(_) | Self::Other(_) => Code::Unknown,
        };
        match code {
            Code::InvalidArgument => 2,
            Code::NotFound => 3,
            Code::PermissionDenied | Code::Unauthenticated => 4,
            Code::Unavailable
            | Code::ResourceExhausted
            | Code::DeadlineExceeded
            | Code::Cancelled => 5,
            _ => 1,
        }
    }
}

/// To a script, a blocked image is a refusal like any other.
fn code_for_exit(reason: &str) -> Option<Code> {
    Some(match Reason::named(reason)? {
        Reason::ImageBlocked => Code::PermissionDenied,
        reason => grpc::code(reason),
    })
}
