//! Makes each call, and turns its reply into claims for the oracle.

mod attachments;
mod http;
mod pod;
mod pulls;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
pub use pod::Image;
use prost::Message;
use pulls::Pulled;
use tokio::time::{Instant, timeout_at};

use super::{
    catalog::Repository,
    daemon::Daemon,
    ledger::{Invalidation, Subject},
    oracle::{Answer, Caller, Claim, Oracle, Terms},
    settings::{TTL, docker_config},
    world::SharedWorld,
};
use crate::{
    api::{self, Proof},
    image::Failure,
    proto::{identity::Source, *},
    support::Secret,
};

const WATCH_INTERVAL: Duration = Duration::from_secs(20);
/// A watcher cannot see when a poll began, only that it was at most this long ago.
const LONGEST_POLL: Duration = Duration::from_secs(15);

/// A string is a tag or a digest, and `None` the whole repository.
#[derive(Clone, Debug)]
pub enum Call {
    GetImageConfig(String),
    ResolveDigest(String),
    /// With the images of its other containers.
    ResolvePod(String, Vec<Image>),
    Explain(String),
    ListBindings,
    ListTags,
    SelectTag {
        by_creation: bool,
    },
    WatchImage(Option<String>),
    ListReferrers(String),
    ListManifests(String),
    GetArtifact(String),
    GetAttachment(String),
    Invalidate(Option<String>),
    Admission(String),
    Gatekeeper(String),
    Push(Option<String>),
    Pull(Pulled),
}

pub struct Client {
    pub daemon: Arc<Daemon>,
    pub world: SharedWorld,
    pub terms: Terms,
}

impl Client {
    pub async fn make(mut self, call: Call) {
        let call = self.by_some_way_in(call);
        // Not every call can state a freshness, and some have their own.
        let Terms { max_age, max_stale, deadline, .. } = &mut self.terms;
        match call {
            Call::Explain(_) => (*max_age, *max_stale) = (Some(Duration::ZERO), None),
            Call::ResolvePod(..) | Call::Admission(_) => {
                (*max_age, *max_stale) = (max_age.filter(Duration::is_zero), None)
            }
            // No blob is cached, so the registry must have said yes during this very call.
            Call::Pull(Pulled::BlobOf(_)) => (*max_age, *max_stale) = (Some(Duration::ZERO), None),
            Call::ListBindings | Call::Invalidate(_) | Call::Gatekeeper(_) | Call::Pull(_) => {
                (*max_age, *max_stale) = (None, None)
            }
            Call::WatchImage(_) => (*max_age, *max_stale, *deadline) = (None, None, None),
            _ => {}
        }
        if !matches!(call, Call::GetImageConfig(_) | Call::ResolvePod(..)) {
            self.terms.architecture = None;
        }
        let (name, started) = (format!("{call:?}"), Instant::now());
        let name = name.split(['(', ' ']).next().unwrap();
        if let Some(outcome) = self.ask(&call).await.transpose() {
            self.judge(name, started, outcome);
        }
    }

    fn judge(&self, call: &str, started: Instant, outcome: Result<Answer, Failure>) {
        self.judge_as(&self.terms, call, started, outcome);
    }

    fn judge_as(
        &self,
        terms: &Terms,
        call: &str,
        started: Instant,
        outcome: Result<Answer, Failure>,
    ) {
        let process = self.daemon.process;
        let mut oracle = Oracle { world: &mut self.world.lock(), process, call, terms, started };
        match outcome {
            Ok(answer) => oracle.judge_answer(&answer),
            Err(failure) => oracle.judge_failure(failure.reason.as_str()),
        }
    }

    /// `None` if the reply claims nothing, or has been judged already.
    async fn ask(&mut self, asked: &Call) -> Result<Option<Answer>, Failure> {
        let (daemon, started) = (self.daemon.clone(), Instant::now());
        let api = &daemon.api;
        let call = &api.begin(self.caller(), self.terms.deadline).await?;
        let (identity, freshness, repository) =
            (self.identity(), self.freshness(), self.reference(None));
        let (claims, provenance) = match (asked, self.terms.caller.clone()) {
            (Call::GetImageConfig(name), _) => {
                let image = self.reference(Some(name));
                let platform =
                    self.terms.architecture.map(|name| format!("linux/{name}")).unwrap_or_default();
                let request = GetImageConfigRequest {
                    image,
                    identity,
                    platform,
                    freshness,
                    ..Default::default()
                };
                let reply = api.get_image_config(call, request).await?;
                let marker = ImageConfig::decode(reply.config).unwrap().cmd.concat();
                (with_content(name, reply.digest, marker), reply.provenance)
            }
            (Call::ResolveDigest(name), _) => {
                let request =
                    ResolveDigestRequest { image: self.reference(Some(name)), identity, freshness };
                let reply = api.resolve_digest(call, request).await?;
                (vec![resolves(name, reply.digest)], reply.provenance)
            }
            (Call::ResolvePod(name, sidecars), Caller::Pod { namespace, secrets }) => {
                let mut images = vec![(self.terms.repository, name.clone())];
                images.extend_from_slice(sidecars);
                let pod = self.pod(namespace, &images, &secrets);
                return self.resolve_pod(call, started, pod, &images).await.map(|()| None);
            }
            (Call::Explain(name), _) => {
                let request =
                    ExplainRequest { image: self.reference(Some(name)), identity, dry_run: false };
                if !api
                    .explain(call, request)
                    .await?
                    .attempts
                    .iter()
                    .any(|attempt| attempt.accepted)
                {
                    return Ok(None);
                }
                (vec![Claim::Readable(vec![Subject::manifest(name)])], None)
            }
            (Call::ListBindings, Caller::Pod { namespace, .. }) => {
                let request =
                    ListBindingsRequest { namespace: namespace.into(), ..Default::default() };
                let Some(binding) = api.list_bindings(call, request).await?.bindings.pop() else {
                    return Ok(None);
                };
                let (world, terms) = (&mut *self.world.lock(), &self.terms);
                Oracle { world, process: daemon.process, call: "ListBindings", terms, started }
                    .judge_binding(namespace, &binding.container);
                let (repository, tag, secrets) =
                    world.cluster.templates[&binding.container].clone();
                self.terms.repository = repository;
                self.terms.caller = Caller::Pod { namespace, secrets };
                if binding.digest.is_empty() {
                    return Ok(None);
                }
                (vec![resolves(tag, binding.digest)], binding.provenance)
            }
            (Call::Admission(name), Caller::Pod { namespace, secrets }) => {
                return self.admission(call, namespace, name, &secrets).await;
            }
            (Call::Gatekeeper(name), Caller::Pod { namespace, secrets }) => {
                return self.gatekeeper(call, namespace, name, &secrets).await.map(Some);
            }
            (Call::Pull(pulled), Caller::Pod { namespace, secrets }) => {
                return self.pull(call, namespace, &secrets, pulled).await.map(Some);
            }
            (Call::Push(tag), _) => {
                self.push(call, tag.as_deref());
                return Ok(None);
            }
            (
                Call::ResolvePod(..)
                | Call::ListBindings
                | Call::Admission(_)
                | Call::Gatekeeper(_)
                | Call::Pull(_),
                _,
            ) => return Ok(None),
            (Call::ListTags, _) => {
                let request =
                    ListTagsRequest { repository, identity, freshness, report_progress: false };
                let reply = api.list_tags(call, request).await?.try_next().await?.unwrap();
                (vec![Claim::Is(Subject::TagList, reply.tags)], reply.provenance)
            }
            (Call::SelectTag { by_creation }, _) => {
                let request = SelectTagRequest {
                    repository,
                    identity,
                    policy: Some(policy(*by_creation)),
                    freshness,
                    ..Default::default()
                };
                let reply = api.select_tag(call, request).await?;
                let listed = Claim::Includes(Subject::TagList, reply.tag.clone());
                (vec![resolves(&reply.tag, reply.digest), listed], reply.provenance)
            }
            (Call::WatchImage(tag), _) => {
                return self.watch_image(call, tag.as_deref()).await.map(|()| None);
            }
            (Call::ListReferrers(name), _) => {
                let image = self.reference(Some(name));
                let request =
                    ListReferrersRequest { image, identity, freshness, ..Default::default() };
                let reply = api.list_referrers(call, request).await?;
                let found = reply.referrers.iter().map(|one| digest_of(&one.reference)).collect();
                let listed = Claim::Is(Subject::Referrers(reply.digest.clone()), found);
                (vec![listed, resolves(name, reply.digest)], reply.provenance)
            }
            (Call::ListManifests(name), _) => {
                return self.list_manifests(call, name).await.map(Some);
            }
            (Call::GetAttachment(name), _) => {
                return self.get_attachment(call, name).await.map(Some);
            }
            (Call::GetArtifact(digest), _) => {
                let reference = self.reference(Some(digest));
                let request = GetArtifactRequest { reference, identity, freshness, max_bytes: 0 };
                let reply = api.get_artifact(call, request).await?;
                let marker = String::from_utf8(reply.blobs[0].data.to_vec()).unwrap();
                (with_content(digest, reply.digest, marker), reply.provenance)
            }
            (Call::Invalidate(tag), _) => {
                api.invalidate(
                    call,
                    InvalidateRequest { image: self.reference(tag.as_deref()), identity },
                )
                .await?;
                self.note_invalidation(tag.as_deref(), false);
                let either =
                    tag.as_deref().map(Subject::manifest).into_iter().chain([Subject::TagList]);
                (vec![Claim::Readable(either.collect())], None)
            }
        };
        Ok(Some(Answer { claims, provenance }))
    }

    /// Stays for longer than a grant, a Secret or a review may be reused.
    async fn watch_image(&self, call: &api::Call, tag: Option<&str>) -> Result<(), Failure> {
        let (image, identity, opened) = (self.reference(tag), self.identity(), Instant::now());
        let (policy, interval) =
            (tag.is_none().then(|| policy(false)), WATCH_INTERVAL.try_into().ok());
        let request = WatchImageRequest { image, identity, policy, interval };
        let mut changes = self.daemon.api.watch_image(call, request).await?;
        while let Ok(Some(change)) = timeout_at(opened + TTL * 3 / 2, changes.next()).await {
            let outcome = change.map(|change| {
                let mut claims = vec![resolves(&change.tag, change.digest)];
                claims
                    .extend(tag.is_none().then_some(Claim::Includes(Subject::TagList, change.tag)));
                Answer { claims, provenance: change.provenance }
            });
            self.judge("WatchImage", opened.max(Instant::now() - LONGEST_POLL), outcome);
        }
        Ok(())
    }

    fn note_invalidation(&self, tag: Option<&str>, is_push_event: bool) {
        self.world.lock().ledger.invalidations.push(Invalidation {
            process: self.daemon.process,
            is_push_event,
            repository: self.terms.repository,
            tag: tag.map(str::to_owned),
            at: Instant::now(),
        });
    }

    fn caller(&self) -> api::Caller {
        let Daemon { authentication, trust, .. } = &*self.daemon;
        let remote =
            |token| api::Caller::remote(authentication.clone(), Proof::Token(Secret::new(token)));
        self.terms.token.map_or(api::Caller::local(trust), remote)
    }

    fn reference(&self, name: Option<&str>) -> String {
        reference(self.terms.repository, name)
    }

    fn identity(&self) -> Option<Identity> {
        let source = match &self.terms.caller {
            Caller::Nobody => return None,
            Caller::Inline(logins) => Source::DockerConfig(docker_config(logins).into()),
            Caller::Pod { namespace, secrets } => Source::Pod(PodIdentity {
                namespace: namespace.to_string(),
                service_account: String::new(),
                pull_secrets: secrets.clone(),
            }),
        };
        Some(Identity { source: Some(source) })
    }

    fn freshness(&self) -> Option<Freshness> {
        let encode = |age: Option<Duration>| age.map(|age| age.try_into().unwrap());
        let Terms { max_age, max_stale, .. } = self.terms;
        Some(Freshness { max_age: encode(max_age), max_stale: encode(max_stale) })
    }
}

fn reference((host, path): Repository, name: Option<&str>) -> String {
    match name.map(Subject::manifest) {
        Some(Subject::Tag(tag)) => format!("{host}/{path}:{tag}"),
        Some(Subject::Digest(digest)) => format!("{host}/{path}@{digest}"),
        _ => format!("{host}/{path}"),
    }
}

fn policy(by_creation: bool) -> TagPolicy {
    let rule = match by_creation {
        true => tag_policy::Rule::Created(tag_policy::Order::Ascending.into()),
        false => tag_policy::Rule::Semver("*".into()),
    };
    TagPolicy { rule: Some(rule), ..Default::default() }
}

fn resolves(name: &str, digest: String) -> Claim {
    Claim::Is(Subject::manifest(name), vec![digest])
}

fn with_content(name: &str, digest: String, marker: String) -> Vec<Claim> {
    vec![resolves(name, digest.clone()), Claim::Content { digest, marker }]
}

fn digest_of(reference: &str) -> String {
    reference.split_once('@').unwrap().1.into()
}
