//! The HTTP transports: JSON calls, Gatekeeper, admission and push events.

mod admission;
mod connect;
pub(super) mod connection;
mod exchange;
mod gatekeeper;
mod push;
mod reply;
mod tokens;

use std::sync::Arc;

use exchange::Exchange;
use http::{Method, StatusCode, header::ORIGIN};
use reply::{Refusal, Reply};
pub use tokens::Tokens;
use tokio_util::sync::CancellationToken;

use super::{Connection, grpc::SERVICE_NAME};
use crate::{
    admission::Rules,
    api::{Api, Authentication, Caller},
    metrics,
};

pub struct Settings {
    pub admission: Option<Rules>,
    pub admission_tokens: Option<Tokens>,
    pub push_tokens: Option<Tokens>,
}

pub struct Routes {
    api: Arc<Api>,
    admission: Option<admission::Route>,
    push: Option<push::Route>,
}

/// `authentication` is `None` on a listener that only the daemon's own pod can reach.
pub async fn serve(
    routes: Arc<Routes>,
    authentication: Option<Arc<Authentication>>,
    connection: Connection,
    draining: CancellationToken,
) {
    let Ok(_memory) = routes.api.reserve_connection() else { return };
    let Connection { io, proof } = connection;
    let answer = move |request: http::Request<_>| {
        let caller = Caller::of(request.headers(), &proof, authentication.as_ref());
        routes.clone().answer(Exchange::new(request, caller))
    };
    connection::serve(io, answer, draining).await;
}

impl Routes {
    pub fn new(api: Arc<Api>, settings: Settings) -> Arc<Self> {
        let Settings { admission, admission_tokens: tokens, push_tokens } = settings;
        let admission = admission.map(|rules| admission::Route { rules, tokens });
        let push = push_tokens.map(|tokens| push::Route::new(&api, tokens));
        Arc::new(Self { api, admission, push })
    }

    async fn answer(self: Arc<Self>, mut exchange: Exchange) -> Reply {
        // A path may hold a token, so none is logged, quoted or made a label.
        let uri = exchange.head.uri.clone();
        let path = uri.path().trim_matches('/');
        let (first, rest) = path.split_once('/').unwrap_or((path, ""));
        let route = match first {
            SERVICE_NAME => "json",
            "gatekeeper" => "gatekeeper",
            "admission" => "admission",
            "push" => "push",
            _ => "other",
        };
        let reply = match self.route(route, rest, &mut exchange).await {
            Ok(reply) => reply,
            Err(refusal) if route == "gatekeeper" => gatekeeper::refused(&refusal),
            Err(refusal) => refusal.reply(),
        };
        exchange.finish().await;
        metrics::http::request(route, reply.status());
        reply
    }

    async fn route(
        &self,
        name: &str,
        rest: &str,
        exchange: &mut Exchange,
    ) -> Result<Reply, Refusal> {
        let absent = |why: &str| Refusal::new(StatusCode::NOT_FOUND, why);
        // Or any web page could call a listener that trusts loopback.
        if matches!(exchange.caller, Caller::Local) && exchange.head.headers.contains_key(ORIGIN) {
            let why = "a listener without authentication serves no web page";
            return Err(Refusal::new(StatusCode::FORBIDDEN, why));
        }
        match name {
            "other" => Err(absent(&format!(
                "the paths are /{SERVICE_NAME}/METHOD, /gatekeeper, /admission and /push/KIND"
            ))),
            _ if exchange.head.method != Method::POST => {
                Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "use POST"))
            }
            "json" => connect::answer(&self.api, rest, exchange).await,
            "gatekeeper" => Box::pin(gatekeeper::answer(&self.api, rest, exchange)).await,
            "admission" => {
                let route = self.admission.as_ref();
                let route = route.ok_or_else(|| absent("admission is off: set --admit"))?;
                Box::pin(route.answer(&self.api, rest, exchange)).await
            }
            _ => {
                let route = self.push.as_ref();
                let route =
                    route.ok_or_else(|| absent("push events are off: set --push-token-file"))?;
                Box::pin(route.answer(&self.api, rest, exchange)).await
            }
        }
    }
}
