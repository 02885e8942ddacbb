//! Registries' notifications.

mod senders;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::StatusCode;
use senders::Sender;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

use super::{
    exchange::Exchange,
    reply::{JSON, Refusal, Reply, parse, reply},
    tokens::Tokens,
};
use crate::{
    api::{
        Api, Call, Caller,
        push::{Push, Pushes},
    },
    image::Reason,
    metrics,
};

const MAX_REQUEST_MIB: usize = 1;
const MAX_UNVERIFIED: usize = 8;

pub struct Route {
    tokens: Tokens,
    pushes: Pushes,
    /// A signature can be checked only once its body is read, so strangers get a little memory.
    unverified: Semaphore,
}

impl Route {
    pub fn new(api: &Api, tokens: Tokens) -> Self {
        Self { tokens, pushes: Pushes::new(api), unverified: Semaphore::new(MAX_UNVERIFIED) }
    }

    /// The reply is the same whatever is cached, and repeats nothing of the event.
    pub async fn answer(
        &self,
        api: &Api,
        kind: &str,
        exchange: &mut Exchange,
    ) -> Result<Reply, Refusal> {
        let sender =
            Sender::named(kind).map_err(|why| Refusal::new(StatusCode::NOT_FOUND, &why))?;
        let count = self.receive(api, sender, exchange).await;
        let result = match count {
            Ok(0) => "ignored",
            Ok(_) => "accepted",
            Err(_) => "refused",
        };
        metrics::http::push_event(sender.name, result);
        count.map(|_| reply(StatusCode::OK, JSON, "{}"))
    }

    async fn receive(
        &self,
        api: &Api,
        sender: Sender,
        exchange: &mut Exchange,
    ) -> Result<usize, Refusal> {
        let (call, body) = self.authenticate(api, exchange).await?;
        let event = Value::Object(parse::<Map<_, _>>("an event", &body)?);
        let names = sender.names(&event).ok_or_else(|| {
            Refusal::invalid(&format!("the body is not an event for /push/{}", sender.name))
        })?;
        // A registry may not know the name that pods use for it.
        let registry = exchange.parameter("registry");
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
        api: &Api,
        exchange: &mut Exchange,
    ) -> Result<(Call, Vec<u8>), Refusal> {
        if presented(exchange).any(|token| self.tokens.accept(&token)) {
            let call = api.begin(Caller::Local, None).await?;
            let body = exchange.read(Some(&call), MAX_REQUEST_MIB).await?;
            return Ok((call, body));
        }
        let unknown = || {
            Refusal::unknown_caller(
                "send a token of --push-token-file in Authorization, as ?token= or as GitHub's secret",
            )
        };
        let signature = exchange.header("x-hub-signature-256");
        let signature = signature.and_then(|it| hex::decode(it.strip_prefix("sha256=")?).ok());
        let signature = signature.ok_or_else(unknown)?;
        let _slot = self.unverified.try_acquire().map_err(|_| {
            let failure = Reason::Overloaded.because("too many signed events are arriving at once");
            Refusal::of(StatusCode::TOO_MANY_REQUESTS, failure)
        })?;
        let body = exchange.read(None, MAX_REQUEST_MIB).await?;
        if !self.tokens.signed(&body, &signature) {
            return Err(unknown());
        }
        Ok((api.begin(Caller::Local, None).await?, body))
    }
}

/// Each sender can set only some of these.
fn presented(exchange: &Exchange) -> impl Iterator<Item = String> {
    let in_header =
        exchange.header("authorization").and_then(|value| match value.split_once(' ') {
            None => Some(value.to_owned()),
            Some((scheme, login)) if scheme.eq_ignore_ascii_case("basic") => {
                let login = String::from_utf8(STANDARD.decode(login).ok()?).ok()?;
                Some(login.split_once(':')?.1.to_owned())
            }
            Some((_, token)) => Some(token.trim().to_owned()),
        });
    in_header.into_iter().chain(exchange.parameter("token"))
}
