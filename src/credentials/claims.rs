//! What a JWT says of itself.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::Value;

/// The signature is not checked, so these count only for a token that its issuer gave or vouched for.
pub struct Claims(Value);

impl Claims {
    pub fn of(jwt: &[u8]) -> Option<Self> {
        let claims = URL_SAFE_NO_PAD.decode(jwt.split(|b| *b == b'.').nth(1)?).ok()?;
        serde_json::from_slice(&claims).ok().map(Self)
    }

    pub fn audiences(&self) -> Vec<String> {
        let audience = &self.0["aud"];
        let all = audience.as_array().map_or(std::slice::from_ref(audience), Vec::as_slice);
        all.iter().filter_map(Value::as_str).map(str::to_owned).collect()
    }

    pub fn issuer(&self) -> Option<&str> {
        self.0["iss"].as_str()
    }

    pub fn service_account_uid(&self) -> Option<&str> {
        self.0["kubernetes.io"]["serviceaccount"]["uid"].as_str()
    }

    /// The time from issue to expiry, which no difference between clocks distorts.
    pub fn lifetime(&self) -> Option<Duration> {
        Some(self.time("exp")?.saturating_sub(self.time("iat")?))
    }

    /// Since the Unix epoch.
    pub fn expiry(&self) -> Option<Duration> {
        self.time("exp")
    }

    pub fn time_left(&self) -> Option<Duration> {
        Some(self.time("exp")?.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?))
    }

    fn time(&self, claim: &str) -> Option<Duration> {
        Duration::try_from_secs_f64(self.0[claim].as_f64()?).ok()
    }
}
