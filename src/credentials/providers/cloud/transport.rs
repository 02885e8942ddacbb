//! HTTP for token services: capped bodies, and errors that give the cause but no credential.

use reqwest::{Client, Request, StatusCode};
use serde_json::Value;
use url::{Position, form_urlencoded};

use crate::{
    credentials::ProviderError,
    support::{
        excerpt, root_cause,
        tls::{self, Fault, Roots},
    },
};

const MAX_BODY: usize = 256 << 10;
/// What AWS says with a 400 when it throttles, and when STS cannot reach the cluster's issuer.
const OUTAGE_CODES: [&str; 2] = ["Throttling", "IDPCommunicationError"];
/// STS says this of a bad token, but now and then of a good one too, so AWS's SDKs ask again.
const RETRIED_CODE: &str = "InvalidIdentityToken";

/// The HTTP clients for clouds' APIs and metadata services.
#[derive(Clone, Debug)]
pub struct CloudClients {
    /// Has the operator's CAs and proxy.
    tls: Client,
    /// Metadata services and Pod Identity speak plain HTTP. Through a proxy they would answer for
    /// the proxy's machine, and show it the token.
    plain: Client,
}

impl CloudClients {
    pub fn new(tls: Client) -> Result<Self, String> {
        let plain = Roots::default()
            .client()
            .no_proxy()
            .pool_max_idle_per_host(0)
            .build()
            .map_err(|error| root_cause(&error))?;
        Ok(Self { tls, plain })
    }

    /// The body of a successful answer.
    pub async fn send(
        &self,
        request: http::Result<http::Request<Vec<u8>>>,
    ) -> Result<Vec<u8>, ProviderError> {
        self.exchange(request).await?.map_err(|(_, refusal)| refusal)
    }

    /// The same, with an unsuccessful answer and its status told from no answer.
    pub async fn exchange(
        &self,
        request: http::Result<http::Request<Vec<u8>>>,
    ) -> Result<Result<Vec<u8>, (StatusCode, ProviderError)>, ProviderError> {
        let request = request.map_err(|error| invalid(root_cause(&error)))?;
        let mut answer = self.exchange_once(request.clone()).await?;
        if answer.as_ref().is_err_and(|rejection| rejection.cause.starts_with(RETRIED_CODE)) {
            answer = self.exchange_once(request).await?;
        }
        Ok(answer
            .map_err(|Rejection { host, status, cause }| (status, refusal(&host, status, &cause))))
    }

    async fn exchange_once(
        &self,
        request: http::Request<Vec<u8>>,
    ) -> Result<Result<Vec<u8>, Rejection>, ProviderError> {
        let secrets = secrets(&request);
        let request = Request::try_from(request).map_err(|error| invalid(root_cause(&error)))?;
        let host = request.url()[Position::BeforeHost..Position::AfterPort].to_owned();
        let client = if request.url().scheme() == "http" { &self.plain } else { &self.tls };
        let unreachable = |error: reqwest::Error| connection_error(&host, &error);

        let mut response = client.execute(request).await.map_err(unreachable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            if body.len() + chunk.len() > MAX_BODY {
                return Err(refusal(&host, response.status(), "more than 256 KiB"));
            }
            body.extend_from_slice(&chunk);
        }
        if response.status().is_success() {
            return Ok(Ok(body));
        }
        let cause = stated_cause(&String::from_utf8_lossy(&body));
        let cause = secrets.iter().fold(cause, |cause, secret| cause.replace(secret, "[redacted]"));
        Ok(Err(Rejection { host, status: response.status(), cause: excerpt(&cause) }))
    }
}

/// An unsuccessful answer.
struct Rejection {
    host: String,
    status: StatusCode,
    cause: String,
}

fn invalid(cause: String) -> ProviderError {
    ProviderError::Failed(format!("invalid token request: {cause}"))
}

fn connection_error(host: &str, error: &reqwest::Error) -> ProviderError {
    match tls::diagnose(error) {
        None | Some((Fault::Handshake, _)) => {
            ProviderError::Unavailable(format!("cannot reach {host}: {}", root_cause(error)))
        }
        Some((Fault::Untrusted, cause)) => {
            ProviderError::Failed(format!("{host}: {cause}; add its CA with --ca-file"))
        }
        Some((fault, cause)) => {
            ProviderError::Failed(format!("{host}: {cause}; {}", fault.advice()))
        }
    }
}

fn refusal(host: &str, status: StatusCode, cause: &str) -> ProviderError {
    let cause = if cause.is_empty() { "no reason given" } else { cause };
    let message = format!("{host} answered {status}: {cause}");
    let is_outage = matches!(status.as_u16(), 408 | 429 | 500..=599)
        || OUTAGE_CODES.iter().any(|code| cause.starts_with(code));
    if is_outage {
        return ProviderError::Unavailable(message);
    }
    ProviderError::Failed(message)
}

/// The code and message of an error body, in the shapes of OAuth, AWS, Google and registries.
fn stated_cause(body: &str) -> String {
    let body = body.trim();
    let parts = if let Ok(json) = serde_json::from_str::<Value>(body) {
        let nested = [&json["errors"][0], &json["error"]].into_iter().find(|e| e.is_object());
        let error = nested.unwrap_or(&json);
        let first = |keys: &[&str]| keys.iter().find_map(|key| error[key].as_str()).map(Into::into);
        [
            first(&["__type", "error", "status", "code", "Code"]),
            first(&["error_description", "message", "Message"]),
        ]
    } else if body.starts_with('<') {
        ["Code", "Message"].map(|tag| {
            let (_, rest) = body.split_once(&format!("<{tag}>"))?;
            Some(rest.split_once("</")?.0.to_owned())
        })
    } else {
        [None, body.lines().next().map(Into::into)]
    };
    parts.into_iter().flatten().collect::<Vec<String>>().join(": ")
}

/// The credentials in a request, in case the server's error repeats them.
fn secrets(request: &http::Request<Vec<u8>>) -> Vec<String> {
    let mut fields: Vec<(String, String)> = match serde_json::from_slice(request.body()) {
        Ok(Value::Object(object)) => {
            let text = |(name, value): (String, Value)| Some((name, value.as_str()?.to_owned()));
            object.into_iter().filter_map(text).collect()
        }
        _ => form_urlencoded::parse(request.body()).into_owned().collect(),
    };
    fields.extend(request.headers().iter().filter_map(|(name, value)| {
        Some((name.to_string(), value.to_str().ok()?.trim_start_matches("Bearer ").to_owned()))
    }));
    let is_secret = |name: &str| {
        let name = name.to_ascii_lowercase();
        ["token", "assertion", "secret", "authorization"].iter().any(|end| name.ends_with(end))
    };
    fields
        .into_iter()
        .filter(|(name, value)| is_secret(name) && !value.is_empty())
        .flat_map(|(_, value)| [form_urlencoded::byte_serialize(value.as_bytes()).collect(), value])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clouds_error_body_gives_its_code_and_message() {
        for body in [
            r#"{"__type": "C", "message": "M"}"#,
            r#"{"error": "C", "error_description": "M", "access_token": "hunter2"}"#,
            r#"{"error": {"code": 403, "status": "C", "message": "M"}}"#,
            r#"{"errors": [{"code": "C", "message": "M"}]}"#,
            "<ErrorResponse><Error><Code>C</Code><Message>M</Message></Error></ErrorResponse>",
            "C: M\nmore",
        ] {
            assert_eq!(stated_cause(body), "C: M", "{body}");
        }
        assert_eq!(stated_cause("<html>a proxy's page</html>"), "");
    }

    #[test]
    fn only_failures_that_may_pass_are_outages() {
        for (status, cause, expected) in [
            (400, "ThrottlingException: Rate exceeded", true),
            (400, "IDPCommunicationError: no answer", true),
            (408, "", true),
            (429, "", true),
            (503, "", true),
            (400, "InvalidIdentityToken", false),
            (302, "", false),
        ] {
            let error = refusal("h", StatusCode::from_u16(status).unwrap(), cause);
            assert_eq!(matches!(error, ProviderError::Unavailable(_)), expected, "{error}");
        }
    }
}
