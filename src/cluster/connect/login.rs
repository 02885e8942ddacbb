//! Why a user's login does not work. kube's own messages quote what a plugin printed, which may be
//! a token.

use std::{error::Error, iter, panic};

use kube::{client::AuthError, config::ExecConfig};

use crate::support::excerpt;

const BAD_TOKEN: &str =
    "the user's token is not valid in an HTTP header; look for a line break in it";

/// Runs `connect`, in which kube panics at a token that is no header value. A plugin's token
/// cannot be checked beforehand, since kube runs the plugin there too.
pub fn catch_bad_token<T>(connect: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    // This comes before any other work starts, so no other panic goes unreported.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(panic::AssertUnwindSafe(connect));
    panic::set_hook(hook);
    result.unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map_or("", String::as_str);
        if message.contains("InvalidHeaderValue") {
            return Err(BAD_TOKEN.to_owned());
        }
        Err(format!("the client cannot be set up: {}", excerpt(message)))
    })
}

/// What is wrong with the login, if that is the cause of `error`. It is fit for a log.
pub fn login_failure(error: &(dyn Error + 'static)) -> Option<String> {
    let mut causes = iter::successors(Some(error), |error| (*error).source());
    causes.find_map(|cause| cause.downcast_ref()).map(describe)
}

/// The same with the plugin's own help: its `installHint` and, if `is_at_terminal`, what it wrote
/// to standard error where kube kept that from the user.
pub fn explain(error: &AuthError, plugin: Option<&ExecConfig>, is_at_terminal: bool) -> String {
    let text = match (error, plugin) {
        (AuthError::AuthExecStart(cause), Some(plugin)) => {
            let command = excerpt(plugin.command.as_deref().unwrap_or_default());
            let hint = plugin.install_hint.as_deref().unwrap_or_default();
            format!(
                "the user's credential plugin (exec) cannot be started: {command}: {cause}\n{hint}"
            )
        }
        (AuthError::AuthExecRun { out, .. }, _) if is_at_terminal => {
            format!("{}\n{}", describe(error), String::from_utf8_lossy(&out.stderr))
        }
        _ => describe(error),
    };
    text.trim_end().to_owned()
}

fn describe(error: &AuthError) -> String {
    match error {
        AuthError::AuthExecStart(cause) => {
            format!("the user's credential plugin (exec) cannot be started: {cause}")
        }
        AuthError::AuthExecRun { cmd, out } => {
            format!("the credential plugin {} failed with {}", excerpt(cmd), out.status)
        }
        AuthError::AuthExecParse(_) => {
            "the user's credential plugin (exec) printed no ExecCredential".to_owned()
        }
        AuthError::InvalidBearerToken(_) => BAD_TOKEN.to_owned(),
        cause => format!("the user's login cannot be used: {}", excerpt(&cause.to_string())),
    }
}
