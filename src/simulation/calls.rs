//! Makes each call, and turns its reply into claims for the oracle.
//!
//! `ResolvePod` and the binding calls need a Kubernetes client, so those two enter at the resolver
//! methods that they are built on. The rest go through the gRPC service.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use prost::Message;
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use tonic::Status;
use tonic_types::StatusExt;

use super::{
    ledger::{Invalidation, Subject},
    oracle::{Answer, Caller, Claim, Oracle, Terms},
    world::{SharedWorld, TTL, docker_config},
};
use crate::{
    credentials::{PodScope, Scope},
    grpc::Service,
    pod::PodSpec,
    proto::{
        self, identity::Source, image_metadata_service_server::ImageMetadataService, tag_policy,
    },
    resolver::{Asker, Request},
};

const WATCH_INTERVAL: Duration = Duration::from_secs(20);
/// A watcher cannot see when a poll began, only that it was at most this long ago.
const LONGEST_POLL: Duration = Duration::from_secs(15);

/// A string is a tag or a digest, and `None` the whole repository.
#[derive(Clone, Debug)]
pub enum Call {
    GetImageConfig(String),
    ResolveDigest(String),
    ResolvePod(String),
    Explain(String),
    Binding(String),
    ListTags,
    SelectTag { by_creation: bool },
    WatchImage(Option<String>),
    ListReferrers(String),
    GetArtifact(String),
    Invalidate(Option<String>),
}

pub struct Client {
    pub service: Arc<Service>,
    pub world: SharedWorld,
    pub terms: Terms,
}

type Outcome = Result<Answer, Status>;

impl Client {
    pub async fn make(mut self, call: Call) {
        self.drop_terms_unknown_to(&call);
        let started = Instant::now();
        let (name, outcome) = match &call {
            Call::GetImageConfig(image) => ("GetImageConfig", self.get_image_config(image).await),
            Call::ResolveDigest(image) => ("ResolveDigest", self.resolve_digest(image).await),
            Call::ResolvePod(image) => ("ResolvePod", self.resolve_pod(image).await),
            Call::Explain(image) => ("Explain", self.explain(image).await),
            Call::Binding(image) => ("Binding", self.binding(image).await),
            Call::ListTags => ("ListTags", self.list_tags().await),
            Call::SelectTag { by_creation } => ("SelectTag", self.select_tag(*by_creation).await),
            Call::ListReferrers(image) => ("ListReferrers", self.list_referrers(image).await),
            Call::GetArtifact(digest) => ("GetArtifact", self.get_artifact(digest).await),
            Call::Invalidate(tag) => ("Invalidate", self.invalidate(tag.as_deref()).await),
            Call::WatchImage(tag) => return self.watch_image(tag.as_deref()).await,
        };
        self.judge(name, started, outcome);
    }

    /// Not every call can state a freshness, and some have their own.
    fn drop_terms_unknown_to(&mut self, call: &Call) {
        let Terms { max_age, max_stale, .. } = &mut self.terms;
        (*max_age, *max_stale) = match call {
            Call::Explain(_) => (Some(Duration::ZERO), None),
            Call::ResolvePod(_) => (max_age.filter(Duration::is_zero), None),
            Call::Binding(_) | Call::WatchImage(_) | Call::Invalidate(_) => (None, None),
            _ => return,
        };
    }

    fn judge(&self, call: &str, started: Instant, outcome: Outcome) {
        let mut oracle =
            Oracle { world: &mut self.world.lock(), call, terms: &self.terms, started };
        match outcome {
            Ok(answer) => oracle.judge_answer(&answer),
            Err(status) => {
                let info = status.get_details_error_info();
                oracle.judge_failure(info.as_ref().map_or(status.message(), |info| &info.reason));
            }
        }
    }

    async fn get_image_config(&self, name: &str) -> Outcome {
        let request = self.message(proto::GetImageConfigRequest {
            image: self.reference(Some(name)),
            identity: self.identity(),
            freshness: self.freshness(),
            ..Default::default()
        });
        let reply = self.service.clone().get_image_config(request).await?.into_inner();
        let marker = proto::ImageConfig::decode(reply.config).unwrap().cmd.concat();
        Ok(Answer {
            claims: with_content(name, reply.digest, marker),
            provenance: reply.provenance,
        })
    }

    async fn resolve_digest(&self, name: &str) -> Outcome {
        let request = self.message(proto::ResolveDigestRequest {
            image: self.reference(Some(name)),
            identity: self.identity(),
            freshness: self.freshness(),
        });
        let reply = self.service.clone().resolve_digest(request).await?.into_inner();
        Ok(Answer { claims: vec![resolves(name, reply.digest)], provenance: reply.provenance })
    }

    async fn resolve_pod(&self, name: &str) -> Outcome {
        let policy = if self.terms.max_age.is_some() { "Always" } else { "IfNotPresent" };
        let container = json!({ "image": self.reference(Some(name)), "imagePullPolicy": policy });
        let pod = json!({ "containers": [container] }).to_string();
        let pod: PodSpec = serde_json::from_str(&pod).unwrap();
        let (resolver, request) = (&self.service.resolver, self.request(Asker::Local));
        let container = pod.containers().next().unwrap();
        let reply = resolver.container(&request, container, &resolver.question_for(&pod)).await?;
        let digest = digest_of(&reply.value.pinned_reference);
        let claims = with_content(name, digest, reply.value.command.concat());
        Ok(Answer { claims, provenance: Some(reply.provenance.into()) })
    }

    async fn explain(&self, name: &str) -> Outcome {
        let (image, identity) = (self.reference(Some(name)), self.identity());
        let request = self.message(proto::ExplainRequest { image, identity, dry_run: false });
        let reply = self.service.clone().explain(request).await?.into_inner();
        if !reply.attempts.iter().any(|attempt| attempt.accepted) {
            return Err(Status::unknown("to accept any attempt"));
        }
        Ok(Answer {
            claims: vec![Claim::Readable(vec![Subject::manifest(name)])],
            provenance: None,
        })
    }

    /// Warms the image, and then reads its status as `ListBindings` does.
    async fn binding(&self, name: &str) -> Outcome {
        let (resolver, image) =
            (&self.service.resolver, self.reference(Some(name)).parse().unwrap());
        let warmed =
            resolver.config(&self.request(Asker::Warmer), &image, &resolver.for_every_node()).await;
        let is_stale =
            warmed.is_ok_and(|warmed| warmed.provenance.status == proto::CacheStatus::Stale);
        let status = resolver.peek(&self.request(Asker::Warmer), &image, is_stale).await?;
        let status = status.ok_or_else(|| Status::unknown("to show a binding's digest"))?;
        let claims = vec![resolves(name, status.value.to_string())];
        Ok(Answer { claims, provenance: Some(status.provenance.into()) })
    }

    async fn list_tags(&self) -> Outcome {
        let request = self.message(proto::ListTagsRequest {
            repository: self.reference(None),
            identity: self.identity(),
            freshness: self.freshness(),
            report_progress: false,
        });
        let mut batches = self.service.clone().list_tags(request).await?.into_inner();
        let reply = batches.try_next().await?.unwrap();
        Ok(Answer {
            claims: vec![Claim::Is(Subject::TagList, reply.tags)],
            provenance: reply.provenance,
        })
    }

    async fn select_tag(&self, by_creation: bool) -> Outcome {
        let request = self.message(proto::SelectTagRequest {
            repository: self.reference(None),
            identity: self.identity(),
            policy: Some(policy(by_creation)),
            freshness: self.freshness(),
        });
        let reply = self.service.clone().select_tag(request).await?.into_inner();
        let listed = Claim::Includes(Subject::TagList, reply.tag.clone());
        Ok(Answer {
            claims: vec![resolves(&reply.tag, reply.digest), listed],
            provenance: reply.provenance,
        })
    }

    /// Stays for longer than a grant or a Secret may be reused.
    async fn watch_image(&self, tag: Option<&str>) {
        let request = tonic::Request::new(proto::WatchImageRequest {
            image: self.reference(tag),
            identity: self.identity(),
            policy: tag.is_none().then(|| policy(false)),
            interval: Some(WATCH_INTERVAL.try_into().unwrap()),
        });
        let opened = Instant::now();
        let mut changes = self.service.clone().watch_image(request).await.unwrap().into_inner();
        while let Ok(Some(change)) = timeout_at(opened + TTL * 3 / 2, changes.next()).await {
            let outcome = change.map(|change| {
                let mut claims = vec![resolves(&change.tag, change.digest)];
                claims
                    .extend(tag.is_none().then_some(Claim::Includes(Subject::TagList, change.tag)));
                Answer { claims, provenance: change.provenance }
            });
            self.judge("WatchImage", opened.max(Instant::now() - LONGEST_POLL), outcome);
        }
    }

    async fn list_referrers(&self, name: &str) -> Outcome {
        let request = self.message(proto::ListReferrersRequest {
            image: self.reference(Some(name)),
            identity: self.identity(),
            freshness: self.freshness(),
            artifact_type: String::new(),
        });
        let reply = self.service.clone().list_referrers(request).await?.into_inner();
        let found = reply.referrers.iter().map(|referrer| digest_of(&referrer.reference)).collect();
        let listed = Claim::Is(Subject::Referrers(reply.digest.clone()), found);
        Ok(Answer {
            claims: vec![listed, resolves(name, reply.digest)],
            provenance: reply.provenance,
        })
    }

    async fn get_artifact(&self, digest: &str) -> Outcome {
        let request = self.message(proto::GetArtifactRequest {
            reference: self.reference(Some(digest)),
            identity: self.identity(),
            freshness: self.freshness(),
            max_bytes: 0,
        });
        let reply = self.service.clone().get_artifact(request).await?.into_inner();
        let marker = String::from_utf8(reply.blobs[0].data.to_vec()).unwrap();
        Ok(Answer {
            claims: with_content(digest, reply.digest, marker),
            provenance: reply.provenance,
        })
    }

    async fn invalidate(&self, tag: Option<&str>) -> Outcome {
        let request =
            proto::InvalidateRequest { image: self.reference(tag), identity: self.identity() };
        self.service.clone().invalidate(self.message(request)).await?;
        let (repository, at) = (self.terms.repository, Instant::now());
        let invalidation = Invalidation { repository, tag: tag.map(String::from), at };
        self.world.lock().ledger.invalidations.push(invalidation);
        let either = tag.map(Subject::manifest).into_iter().chain([Subject::TagList]);
        Ok(Answer { claims: vec![Claim::Readable(either.collect())], provenance: None })
    }

    fn reference(&self, name: Option<&str>) -> String {
        let (host, path) = self.terms.repository;
        match name.map(Subject::manifest) {
            Some(Subject::Tag(tag)) => format!("{host}/{path}:{tag}"),
            Some(Subject::Digest(digest)) => format!("{host}/{path}@{digest}"),
            _ => format!("{host}/{path}"),
        }
    }

    fn identity(&self) -> Option<proto::Identity> {
        let source = match &self.terms.caller {
            Caller::Nobody => return None,
            Caller::Inline(logins) => Source::DockerConfig(docker_config(logins).into()),
            Caller::Pod { namespace, secrets } => Source::Pod(proto::PodIdentity {
                namespace: namespace.to_string(),
                service_account: String::new(),
                pull_secrets: secrets.clone(),
            }),
        };
        Some(proto::Identity { source: Some(source) })
    }

    fn freshness(&self) -> Option<proto::Freshness> {
        let encode = |age: Option<Duration>| age.map(|age| age.try_into().unwrap());
        let Terms { max_age, max_stale, .. } = self.terms;
        Some(proto::Freshness { max_age: encode(max_age), max_stale: encode(max_stale) })
    }

    fn message<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        self.terms.deadline.inspect(|deadline| request.set_timeout(*deadline));
        request
    }

    fn request(&self, asker: Asker) -> Request {
        let scope = match self.identity().and_then(|identity| identity.source) {
            Some(Source::DockerConfig(config)) => Scope::Inline(config),
            Some(Source::Pod(pod)) => Scope::Pod(Arc::new(PodScope::new(
                pod.namespace,
                pod.service_account,
                pod.pull_secrets,
            ))),
            _ => Scope::None,
        };
        self.service.resolver.request(scope, asker)
    }
}

fn policy(by_creation: bool) -> proto::TagPolicy {
    let rule = match by_creation {
        true => tag_policy::Rule::Created(tag_policy::Order::Ascending.into()),
        false => tag_policy::Rule::Semver("*".into()),
    };
    proto::TagPolicy { rule: Some(rule), ..Default::default() }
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
