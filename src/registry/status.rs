//! What a failing status means, and how much of the registry's explanation is safe to repeat.

use http::{HeaderValue, StatusCode};
use oci_client::errors::OciEnvelope;

use super::{
    Error, Refusal, authorization,
    call::{Reply, web_page},
    error::StatusReply,
    transport::host_of,
};
use crate::{credentials::Login, support::excerpt};

/// The error for a reply that is no success. `sent` is each header value that may hold a secret.
pub fn error_for<'a>(
    reply: &Reply,
    login: &Login,
    sent: impl Iterator<Item = &'a HeaderValue>,
) -> Error {
    let status = reply.status;
    // Web servers put a page on the 401 with which they guard a registry.
    if status.is_client_error() && status != StatusCode::UNAUTHORIZED && reply.is_web_page() {
        return web_page(&reply.url, status);
    }
    let detail = match status.as_u16() {
        // A HEAD has no body, and HEAD is used where someone else has asked before. Leaving the
        // detail out keeps a refused caller from telling the two apart.
        401 | 404 => None,
        _ => detail(&reply.body, login, sent),
    };
    let host = host_of(&reply.url);
    let answer = StatusReply { status, detail };
    match status.as_u16() {
        _ if Refusal::is_said_by(status) => Error::Refused(Refusal::new(&host, &answer)),
        407 | 408 | 421 | 425 | 500..=599 => Error::Server { host, answer },
        _ => Error::Unexpected { host, answer },
    }
}

/// The registry's own explanation, unless it echoes what was presented or holds a URL with a query.
fn detail<'a>(
    body: &[u8],
    login: &Login,
    sent: impl Iterator<Item = &'a HeaderValue>,
) -> Option<String> {
    let envelope: OciEnvelope = serde_json::from_slice(body).ok()?;
    let message = &envelope.errors.first()?.message;
    let [_, username, secret] = login.parts();
    let headers: Vec<_> = sent.cloned().chain(authorization::basic(login)).collect();
    let presented =
        headers.iter().filter_map(|value| value.as_bytes().rsplit(|&b| b == b' ').next());
    let mut secrets = presented.chain([username, secret]).map(String::from_utf8_lossy);
    let has_secret = secrets.any(|secret| echoes(message, &secret));
    let has_query = message.split_whitespace().any(|word| word.contains('?') && word.contains('='));
    if has_secret || has_query || message.is_empty() {
        return None;
    }
    Some(excerpt(message))
}

/// Looks word by word as well, since an echo may be quoted or URL-encoded.
fn echoes(message: &str, secret: &str) -> bool {
    let words = secret.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| word.len() >= 6);
    let whole = secret.trim().trim_end_matches('=');
    words.chain([whole]).any(|part| !part.is_empty() && message.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::for_tests::login;

    fn shown(message: &str) -> Option<String> {
        let body = serde_json::json!({"errors": [{"code": "DENIED", "message": message}]});
        let sent = HeaderValue::from_static("Bearer abcdef.ghijkl");
        detail(body.to_string().as_bytes(), &login(), [&sent].into_iter())
    }

    #[test]
    fn an_explanation_is_shown_unless_it_may_hold_a_secret() {
        assert_eq!(shown("the project is archived").as_deref(), Some("the project is archived"));
        assert_eq!(shown("hunter2 is wrong"), None);
        assert_eq!(shown("bad token %22ghijkl%22"), None);
        assert_eq!(shown("see https://reg.example/a?signature=b"), None);
    }
}
