//! Registries' notifications.

mod senders;

use std::sync::Arc;

use axum::{Router, body::Body, extract::State, response::Response, routing::post};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, StatusCode};
use senders::Sender;
use serde_json::{Map, Value};

use super::{
    body,
    extract::{Parameters, Wildcard, header},
    reply::{HttpError, JSON, parse, reply},
};
use crate::{
    api::{
        Api, Call, Caller, TokenFile,
        push::{Push, Pushes},
    },
    metrics,
    support::json::count_values,
};

const MAX_REQUEST_MIB: usize = 1;

/// The state of the push paths.
struct Receiver {
    api: Arc<Api>,
    tokens: TokenFile,
    pushes: Pushes,
}

/// Without `tokens`, the paths only say how to turn them on.
pub fn routes(api: Arc<Api>, tokens: Option<TokenFile>) -> Router {
    let handler = match tokens {
        Some(tokens) => {
            let pushes = Pushes::new(&api);
            post(notify).with_state(Arc::new(Receiver { api, tokens, pushes }))
        }
        None => post(async || HttpError::not_found("push events are off: set --push-token-file")),
    };
    Router::new().route("/push", handler.clone()).route("/push/{*kind}", handler)
}

/// The reply is the same whatever is cached, and repeats nothing of the event.
async fn notify(
    State(receiver): State<Arc<Receiver>>,
    Wildcard(kind): Wildcard,
    parameters: Parameters,
    headers: HeaderMap,
    caller: Caller,
    body: Body,
) -> Result<Response, HttpError> {
    let sender = Sender::named(&kind).map_err(|why| HttpError::not_found(&why))?;
    let count = receiver.receive(sender, &parameters, &headers, caller, body).await;
    let result = match count {
        Ok(0) => "ignored",
        Ok(_) => "accepted",
        Err(_) => "refused",
    };
    metrics::http::push_event(sender.name, result);
    count.map(|_| reply(StatusCode::OK, JSON, "{}"))
}

impl Receiver {
    /// Gives the number of pushes that the event told of.
    async fn receive(
        &self,
        sender: Sender,
        parameters: &Parameters,
        headers: &HeaderMap,
        caller: Caller,
        body: Body,
    ) -> Result<usize, HttpError> {
        let (call, body) = self.authenticate(parameters, headers, caller, body).await?;
        call.reserve_tree(count_values(&body)).await?;
        let event = Value::Object(parse::<Map<_, _>>("an event", &body)?);
        let names = sender.names(&event).ok_or_else(|| {
            HttpError::invalid(&format!("the body is not an event for /push/{}", sender.name))
        })?;
        // A registry may not know the name that pods use for it.
        let registry = parameters.get("registry");
        let renamed = |name: String| match (&registry, name.split_once('/')) {
            (Some(registry), Some((_, path))) => format!("{registry}/{path}"),
            _ => name,
        };
        let pushes = names.into_iter().filter_map(|name| Push::of(&renamed(name)));
        let mut count = 0;
        for push in pushes {
            self.pushes.announce(&call, push);
            count += 1;
        }
        Ok(count)
    }

    async fn authenticate(
        &self,
        parameters: &Parameters,
        headers: &HeaderMap,
        caller: Caller,
        mut body: Body,
    ) -> Result<(Call, Vec<u8>), HttpError> {
        let holder = presented(parameters, headers).find_map(|token| self.tokens.holder(&token));
        if let Some(holder) = holder {
            let call = self.api.begin(caller.replaced_by(holder), None).await?;
            let body = body::read(&mut body, &call, MAX_REQUEST_MIB).await?;
            return Ok((call, body));
        }
        let unknown = || {
            HttpError::unknown_caller(
                "send a token of --push-token-file in Authorization, as ?token= or as GitHub's secret",
            )
        };
        let signature = header(headers, "x-hub-signature-256");
        let signature = signature.and_then(|it| hex::decode(it.strip_prefix("sha256=")?).ok());
        let signature = signature.ok_or_else(unknown)?;
        let body = body::read_unproven(&mut body, &caller, MAX_REQUEST_MIB).await?;
        let signer = self.tokens.signer(&body, &signature).ok_or_else(unknown)?;
        Ok((self.api.begin(caller.replaced_by(signer), None).await?, body))
    }
}

/// Each sender can set only some of these.
fn presented(parameters: &Parameters, headers: &HeaderMap) -> impl Iterator<Item = String> {
    let in_header =
        header(headers, "authorization").and_then(|value| match value.split_once(' ') {
            None => Some(value.to_owned()),
            Some((scheme, login)) if scheme.eq_ignore_ascii_case("basic") => {
                let login = String::from_utf8(STANDARD.decode(login).ok()?).ok()?;
                Some(login.split_once(':')?.1.to_owned())
            }
            Some((_, token)) => Some(token.trim().to_owned()),
        });
    in_header.into_iter().chain(parameters.get("token"))
}
