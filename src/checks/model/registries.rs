//! Registries, their token services and blob storage, behind the daemon's `Transport`.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use fastrand::Rng;
use futures::future::BoxFuture;
use http::{
    Method,
    header::{AUTHORIZATION, CONTENT_TYPE, LOCATION, RETRY_AFTER, WWW_AUTHENTICATE},
};
use reqwest::Request;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    accounts::{Fault, Outage, Registries, Token},
    catalog::{REPOSITORIES, Repository, digest_in},
    ledger::{FinalRefusal, Subject, Success},
    process::ProcessId,
    settings::{BASIC, BEARER, HOSTS, Host, Login, MIRROR, REGISTRY_TIMEOUT, TTL, latency},
    world::{SharedWorld, World},
};
use crate::{
    image::Endpoint,
    registry::{Error, Transport},
};

pub const RETRY_AFTER_SECONDS: u64 = 3;
const STORAGE: &str = "storage.test";
/// A request that is retried keeps the token that it began with.
const RETRY_SLACK: Duration = Duration::from_secs(2);

type Reply = http::Response<Bytes>;

impl Registries {
    /// The token that `request` presents, and whether it is still valid.
    fn token_in(&self, request: &Request) -> Option<(Token, bool)> {
        let number: usize = authorization(request, "Bearer ")?.parse().unwrap();
        Some((self.tokens[number], number >= self.first_valid_token))
    }
}

/// One daemon's way to the registries.
pub struct Network(pub SharedWorld, pub ProcessId);

impl Transport for Network {
    fn send<'a>(
        &'a self,
        _: &'a Endpoint,
        request: Request,
    ) -> BoxFuture<'a, Result<reqwest::Response, Error>> {
        let (latency, reply) = deliver(&mut self.0.lock(), self.1, &request);
        Box::pin(async move {
            sleep(latency).await;
            reply.map(Into::into).ok_or_else(|| Error::Unreachable {
                host: request.url().authority().into(),
                cause: "connection refused".into(),
            })
        })
    }
}

/// Decides on arrival and replies later, so that the world can change in between.
fn deliver(world: &mut World, process: ProcessId, request: &Request) -> (Duration, Option<Reply>) {
    if world.processes[process].killed.is_some() {
        return (REGISTRY_TIMEOUT, None);
    }
    let token = world.registries.token_in(request).map(|(token, _)| token.login);
    let sender = token.ok_or_else(|| login_in(request));
    let mut luck = world.luck_of((request.method(), request.url(), sender));
    let (now, latency, name) = (Instant::now(), latency(&mut luck), request.url().authority());
    let host = match name {
        STORAGE => BEARER,
        _ => HOSTS.into_iter().find(|host| name.trim_start_matches("auth.") == *host).unwrap(),
    };
    let busy_until = world.processes[process].busy_until.entry(host).or_insert(now);
    *busy_until = (now + latency).max(*busy_until);
    if name == STORAGE {
        return (latency, Some(storage(world, process, request)));
    }
    let outage = world.registries.outages.get(host).filter(|outage| now < outage.until);
    let Some(&Outage { fault, .. }) = outage.filter(|outage| luck.u32(..outage.one_in) == 0) else {
        let mut visit = Visit { world, process, request, host, luck, delivered: now + latency };
        return (
            latency,
            Some(if name == host { visit.registry() } else { visit.token_service() }),
        );
    };
    world.ledger.last_outage_at.insert(host, now + REGISTRY_TIMEOUT);
    world.processes[process].busy_until.insert(host, now + REGISTRY_TIMEOUT);
    match fault {
        Fault::Unreachable => (latency, None),
        Fault::Hangs => (REGISTRY_TIMEOUT * 1000, None),
        Fault::ServerError => (latency, Some(reply(503, ""))),
        Fault::RateLimited => {
            (latency, Some(with_header(reply(429, ""), RETRY_AFTER, RETRY_AFTER_SECONDS)))
        }
    }
}

fn storage(world: &mut World, process: ProcessId, request: &Request) -> Reply {
    if request.headers().contains_key(AUTHORIZATION) {
        world.ledger.violations.push("a credential followed a redirect to storage".into());
    }
    let (path, digest) = request.url().path()[1..].split_once('/').unwrap();
    // Two look-ups that overlap may both download it, and after a while it may have expired.
    let earlier =
        world.processes[process].downloads.insert(request.url().to_string(), Instant::now());
    let was_at_hand = earlier.is_some_and(|at| (REGISTRY_TIMEOUT..TTL).contains(&at.elapsed()));
    if was_at_hand && world.setup.has_small_cache {
        world.ledger.count("download of what was evicted");
    }
    reply(200, world.catalog.object(repository_at(BEARER, path), digest).unwrap().1)
}

fn repository_at(host: Host, path: &str) -> Repository {
    let origin = if host == MIRROR { BEARER } else { host };
    REPOSITORIES.into_iter().find(|repository| *repository == (origin, path)).unwrap()
}

/// One request to a host that is up.
struct Visit<'a> {
    world: &'a mut World,
    process: ProcessId,
    request: &'a Request,
    host: Host,
    luck: Rng,
    delivered: Instant,
}

impl Visit<'_> {
    fn token_service(&mut self) -> Reply {
        let scope = param(self.request, "scope").unwrap();
        let repository = repository_at(self.host, scope.split(':').nth(1).unwrap());
        let login = self.password();
        if login.is_some_and(|login| !self.world.registries.is_valid(login)) {
            return self.deny(repository, login, 401);
        }
        // One shorter than the grant lifetime, and one far longer.
        let lifetime = if self.luck.bool() { TTL / 2 } else { TTL * 100 };
        let tokens = &mut self.world.registries.tokens;
        let field = if self.request.method() == Method::POST { "access_token" } else { "token" };
        let body = json!({ field: tokens.len().to_string(), "expires_in": lifetime.as_secs() });
        tokens.push(Token { host: self.host, login, repository, issued: Instant::now(), lifetime });
        reply(200, body.to_string())
    }

    fn registry(&mut self) -> Reply {
        let segments: Vec<_> = self.request.url().path().split('/').collect();
        let ["", "v2", path, kind, name] = segments[..] else { return reply(200, "") };
        let repository = repository_at(self.host, path);
        let subject = match kind {
            "manifests" => Some(Subject::manifest(name)),
            "tags" => Some(Subject::TagList),
            "referrers" => Some(Subject::Referrers(name.into())),
            "blobs" => Some(Subject::Blob(name.into())),
            _ => None,
        };
        let (login, token_age) = match self.admit(repository) {
            Ok(admitted) => admitted,
            Err((login, status)) => return self.refuse(repository, subject, login, status),
        };
        let Some((reply, values)) = self.content(repository, kind, name) else {
            return self.refuse(repository, subject, login, 404);
        };
        if let Some(subject) = subject {
            let success = Success {
                process: self.process,
                at: Instant::now(),
                host: self.host,
                login,
                token_age,
                values,
            };
            self.world.ledger.successes.entry((repository, subject)).or_default().push(success);
        }
        reply
    }

    /// Who is let in and with how old a token, or who is turned away and with what status.
    fn admit(
        &mut self,
        repository: Repository,
    ) -> Result<(Option<Login>, Duration), (Option<Login>, u16)> {
        let (login, token_age) = if self.host == BASIC {
            let login = self.password();
            if login.is_some_and(|login| !self.world.registries.is_valid(login)) {
                return Err((login, 401));
            }
            (login, Duration::ZERO)
        } else {
            let (token, is_valid) =
                self.world.registries.token_in(self.request).ok_or((None, 401))?;
            self.audit(token, repository);
            if !is_valid {
                return Err((token.login, 401));
            }
            (token.login, token.issued.elapsed())
        };
        let may_read =
            |user| self.world.registries.readers.contains(&(self.host, repository, user));
        match login {
            _ if may_read(None) || may_read(login.map(|login| login.user)) => {
                Ok((login, token_age))
            }
            None => Err((None, 401)),
            Some(_) => Err((login, if self.host == BASIC { 404 } else { 403 })),
        }
    }

    /// The reply, and what it says in the ledger's terms.
    fn content(
        &self,
        repository: Repository,
        kind: &str,
        name: &str,
    ) -> Option<(Reply, Vec<String>)> {
        let catalog = &self.world.catalog;
        Some(match kind {
            "tags" => {
                let tags: Vec<_> = catalog.tags(repository).into_iter().map(String::from).collect();
                (reply(200, json!({ "tags": tags }).to_string()), tags)
            }
            "referrers" => {
                let found: Vec<_> = catalog.signature(name).into_iter().collect();
                let body = json!({ "manifests": found }).to_string();
                (reply(200, body), found.into_iter().map(digest_in).collect())
            }
            "blobs" if self.host == BEARER => {
                catalog.object(repository, name)?;
                let location = format!("https://{STORAGE}/{}/{name}", repository.1);
                (with_header(reply(307, ""), LOCATION, location), vec![name.into()])
            }
            _ => {
                let (digest, body) = catalog.object(repository, name)?;
                let document: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
                let kind = document["mediaType"].as_str().unwrap_or("application/octet-stream");
                let reply = with_header(reply(200, body), CONTENT_TYPE, kind);
                (with_header(reply, "docker-content-digest", &digest), vec![digest])
            }
        })
    }

    fn refuse(
        &mut self,
        repository: Repository,
        subject: Option<Subject>,
        login: Option<Login>,
        status: u16,
    ) -> Reply {
        // A refused token is exchanged once more, a HEAD's 404 is put to a GET, and a digest is also
        // asked for as part of others.
        if let (Some(login), Some(subject @ (Subject::Tag(_) | Subject::TagList))) =
            (login, subject)
            && (status == 404 || self.host == BASIC)
            && (status != 404 || self.request.method() == Method::GET)
        {
            let refusal = FinalRefusal {
                process: self.process,
                login,
                decided: Instant::now(),
                delivered: self.delivered,
            };
            self.world
                .ledger
                .final_refusals
                .entry((repository, subject))
                .or_default()
                .push(refusal);
        }
        self.deny(repository, login, status)
    }

    fn deny(&mut self, repository: Repository, login: Option<Login>, status: u16) -> Reply {
        if let Some(login) = login {
            self.world.ledger.last_denial.insert((repository, login), self.delivered);
        }
        let challenge = match self.host {
            BASIC => r#"Basic realm="registry""#.into(),
            host => format!(r#"Bearer realm="https://auth.{host}/token""#),
        };
        with_header(reply(status, ""), WWW_AUTHENTICATE, challenge)
    }

    fn password(&mut self) -> Option<Login> {
        let login = login_in(self.request)?;
        if login.host != self.host {
            self.world.ledger.violations.push(format!("{login:?} was sent to {}", self.host));
        }
        Some(login)
    }

    /// A token belongs to one host and repository, and may not outlast a grant.
    fn audit(&mut self, token: Token, repository: Repository) {
        let (age, violations) = (token.issued.elapsed(), &mut self.world.ledger.violations);
        if (token.host, token.repository) != (self.host, repository) {
            violations
                .push(format!("a token for {:?} was sent for {repository:?}", token.repository));
        }
        if age > token.lifetime.min(TTL) + RETRY_SLACK {
            violations
                .push(format!("a token good for {:?} was used after {age:?}", token.lifetime));
        }
    }
}

fn login_in(request: &Request) -> Option<Login> {
    let posted =
        || Some(format!("{}:{}", param(request, "username")?, param(request, "password")?));
    let pair = authorization(request, "Basic ")
        .map(|encoded| String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap());
    Some(Login::from_pair(&pair.or_else(posted)?).unwrap())
}

/// From the query or a posted form.
fn param(request: &Request, name: &str) -> Option<String> {
    let form = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default();
    let mut pairs = request.url().query_pairs().chain(url::form_urlencoded::parse(form));
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

fn authorization<'a>(request: &'a Request, scheme: &str) -> Option<&'a str> {
    request.headers().get(AUTHORIZATION)?.to_str().unwrap().strip_prefix(scheme)
}

fn reply(status: u16, body: impl Into<Bytes>) -> Reply {
    http::Response::builder().status(status).body(body.into()).unwrap()
}

fn with_header(
    mut reply: Reply,
    name: impl http::header::IntoHeaderName,
    value: impl ToString,
) -> Reply {
    reply.headers_mut().insert(name, value.to_string().parse().unwrap());
    reply
}
