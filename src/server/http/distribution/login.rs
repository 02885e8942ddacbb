//! How a registry client says who it is.

use std::net::IpAddr;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri, header::AUTHORIZATION};

use crate::{
    api::Caller,
    image::{Reason, split_port},
    server::http::{extract::header, reply::HttpError},
    support::Secret,
};

/// Under `/v2/`, a login's password is the caller's token, whatever its user name.
pub fn password_as_token<B>(request: &mut Request<B>) {
    let path = request.uri().path();
    if (path == "/v2" || path.starts_with("/v2/"))
        && let Some(token) = token_in_login(request.headers())
    {
        request.headers_mut().insert(AUTHORIZATION, token);
    }
}

fn token_in_login(headers: &HeaderMap) -> Option<HeaderValue> {
    let (scheme, encoded) = header(headers, "authorization")?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let login = Secret::new(STANDARD.decode(encoded.trim()).ok()?);
    let password = login.expose().splitn(2, |byte| *byte == b':').nth(1)?;
    let mut token = HeaderValue::try_from([b"Bearer ", password.trim_ascii()].concat()).ok()?;
    token.set_sensitive(true);
    Some(token)
}

/// Every client first asks without its login, so this is not reported as a refusal.
pub fn challenge(caller: &Caller) -> Result<(), HttpError> {
    if !caller.lacks_proof() {
        return Ok(());
    }
    let failure = Reason::CallerUnknown.because(
        "log in with a ServiceAccount token for the daemon's audience as the password, or present \
         a client certificate",
    );
    Err(HttpError { status: StatusCode::UNAUTHORIZED, failure })
}

/// A web page whose own name is made to resolve to loopback sends its GET with no `Origin`. So a
/// listener that trusts its callers answers only to names that no outsider can own.
pub fn refuse_web_page(caller: &Caller, uri: &Uri, headers: &HeaderMap) -> Result<(), HttpError> {
    let host = uri.host().or_else(|| Some(split_port(header(headers, "host")?).0));
    let is_public =
        |host: &str| host.contains('.') && !host.ends_with(".localhost") && !is_address(host);
    if caller.is_local() && host.is_some_and(is_public) {
        let why = "a listener without authentication serves images only as localhost or an address";
        return Err(HttpError::new(StatusCode::FORBIDDEN, why));
    }
    Ok(())
}

fn is_address(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
