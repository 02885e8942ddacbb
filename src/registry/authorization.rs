//! Values of the `Authorization` header. Each is marked sensitive, so that it is never logged.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderValue;
use zeroize::Zeroizing;

use crate::credentials::Login;

pub fn bearer(token: &[u8]) -> Option<HeaderValue> {
    sensitive(&Zeroizing::new([b"Bearer ", token].concat()))
}

/// As in containerd, a login with an empty half is no login.
pub fn basic(login: &Login) -> Option<HeaderValue> {
    let Login::Basic { username, password } = login else { return None };
    if username.expose().is_empty() || password.expose().is_empty() {
        return None;
    }
    encode_basic(username.expose(), password.expose())
}

pub fn encode_basic(username: &[u8], password: &[u8]) -> Option<HeaderValue> {
    let pair = Zeroizing::new([username, b":", password].concat());
    let mut value = Zeroizing::new("Basic ".to_owned());
    BASE64_STANDARD.encode_string(&*pair, &mut value);
    sensitive(value.as_bytes())
}

fn sensitive(value: &[u8]) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(value).ok()?;
    value.set_sensitive(true);
    Some(value)
}
