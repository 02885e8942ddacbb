//! Gatekeeper's external data.
//!
//! Gatekeeper caches by key alone, so a key holds all that its answer depends on. A mutator can send
//! only the image, and its Provider's URL then names the identity.

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::{
    Api, Call,
    convert::invalid,
    pod::{PodCall, blame_unread_secrets, image_reply, pod_reply},
    report,
};
use crate::{
    credentials::PodScope,
    image::{
        CacheStatus, Failure, Reason, Selector,
        pod::{Launch, Placement, Pod, PullPolicy},
    },
    metrics::Rpc,
    proto::{self, identity::Source},
    resolver::{
        Answered, VerifyOptions, parse_image,
        pod::{ImageRead, PodOptions, PodResolution, verify_read},
    },
};

const MAX_KEYS: usize = 256;
const MAX_REPLY_BYTES: usize = 16 << 20;
const KEYS_AT_ONCE: usize = 16;

/// The kinds of key that a Provider's URL takes.
pub enum KeyKinds {
    Any,
    /// For a mutator, whose keys are a tenant's own text and so must not name a namespace.
    /// The images are read as this identity.
    BareImages(Option<proto::PodIdentity>),
}

/// The value for one key.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Data {
    /// For a bare image: the same, with its digest.
    Pinned(String),
    Image(Box<proto::ResolvedContainer>),
    Pod(Box<proto::ResolvePodResponse>),
}

impl Data {
    pub fn encoded_len(&self) -> usize {
        match self {
            Self::Pinned(image) => image.len(),
            Self::Image(image) => image.encoded_len(),
            Self::Pod(pod) => pod.encoded_len(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PodKey<'a> {
    namespace: String,
    #[serde(borrow)]
    pod: &'a RawValue,
    /// Keeps Gatekeeper from reusing the answer for another admission.
    #[serde(default, rename = "uid")]
    _uid: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ImageKey {
    image: String,
    namespace: String,
    #[serde(default)]
    service_account: String,
    #[serde(default)]
    pull_secrets: Vec<String>,
}

impl Api {
    /// One result for each key. An outage fails them all, since Gatekeeper would remember a single
    /// key's error for minutes.
    pub async fn external_data(
        &self,
        call: &Call,
        keys: &[String],
        kinds: &KeyKinds,
    ) -> Result<Vec<Result<Data, Failure>>, Failure> {
        let too_large = |why: String| Err(Reason::TooLarge.because(why)).inspect_err(report);
        if keys.len() > MAX_KEYS {
            return too_large(format!("the request exceeds the limit of {MAX_KEYS} keys"));
        }
        let lookups: Vec<_> = keys.iter().map(|key| self.datum(call, key, kinds)).collect();
        let mut lookups = stream::iter(lookups).buffered(KEYS_AT_ONCE).map(|found| match found {
            Err(failure) if failure.reason.is_transient() => Err(failure),
            found => Ok(found),
        });
        let mut all = Vec::new();
        let mut bytes = 0;
        while let Some(found) = lookups.try_next().await? {
            bytes += found.as_ref().map_or(0, Data::encoded_len);
            if bytes > MAX_REPLY_BYTES {
                return too_large("the images' configs together exceed the limit of 16 MiB".into());
            }
            all.push(found);
        }
        Ok(all)
    }

    async fn datum(&self, call: &Call, key: &str, kinds: &KeyKinds) -> Result<Data, Failure> {
        match kinds {
            KeyKinds::BareImages(pod) => Box::pin(self.pinned(call, key, pod.as_ref())).await,
            KeyKinds::Any if key.starts_with('{') => Box::pin(self.for_json_key(call, key)).await,
            KeyKinds::Any => Box::pin(self.pinned(call, key, None)).await,
        }
    }

    async fn pinned(
        &self,
        call: &Call,
        image: &str,
        pod: Option<&proto::PodIdentity>,
    ) -> Result<Data, Failure> {
        if image.contains('@') {
            return Ok(Data::Pinned(image.to_owned()));
        }
        let lookup = async {
            let identity =
                pod.map(|pod| proto::Identity { source: Some(Source::Pod(pod.clone())) });
            let request = self.admit(call, identity, None).await?.revalidating();
            self.resolver.digest(&request, &parse_image(image)?).await
        };
        let answered = call.look_up(Rpc::Gatekeeper, lookup).await?;
        Ok(Data::Pinned(match answered.provenance.status {
            // A preloaded image may be on the node under its tag alone.
            CacheStatus::Static => image.to_owned(),
            _ if answered.provenance.keeps_tag => image.to_owned(),
            _ => format!("{image}@{}", answered.value),
        }))
    }

    async fn for_json_key(&self, call: &Call, key: &str) -> Result<Data, Failure> {
        call.reserve_json(key.as_bytes()).await?;
        if let Ok(key) = serde_json::from_str::<PodKey>(key) {
            let pod = Pod::parse(key.pod.get().as_bytes()).inspect_err(report)?;
            let resolution = self.resolve_for_policy(call, &key.namespace, &pod).await?;
            return Ok(Data::Pod(Box::new(pod_reply(&resolution, true)?)));
        }
        let malformed = |_| {
            invalid(
                "a key is an image, JSON of namespace, pod and uid, \
                 or JSON of image, namespace, serviceAccount and pullSecrets",
            )
        };
        let key = serde_json::from_str(key).map_err(malformed).inspect_err(report)?;
        Ok(Data::Image(Box::new(self.for_image_key(call, key).await?)))
    }

    /// The image as any node would run it. The key names no container, so there is no command.
    async fn for_image_key(
        &self,
        call: &Call,
        key: ImageKey,
    ) -> Result<proto::ResolvedContainer, Failure> {
        let image = parse_image(&key.image).inspect_err(report)?;
        let misses_secrets = self.workloads.is_none() && !key.pull_secrets.is_empty();
        let scope = PodScope::new(key.namespace, key.service_account, key.pull_secrets);
        let lookup = async {
            let scope = self.checks.authorize_pod(&call.caller, scope).await?;
            let request = self.request(call, scope, None)?;
            let for_config = match image.selector() {
                Selector::Tag(_) => request.revalidating(),
                Selector::Digest(_) => request.clone(),
            };
            let query = self.resolver.query_for(&Placement::default());
            match self.resolver.config(&for_config, &image, &query).await {
                Err(failure) if misses_secrets => Err(blame_unread_secrets(failure)),
                view => Ok(view?.map(|view| (view, request))),
            }
        };
        let Answered { value: (value, request), provenance } =
            call.look_up(Rpc::Gatekeeper, lookup).await?;
        let view = Answered { value, provenance };
        let launch = Launch::of_image(&image, &view.value).inspect_err(report)?;
        let is_static = view.provenance.status == CacheStatus::Static;
        let of_policy = PullPolicy::IfNotPresent.caveat(&key.image, is_static);
        let read = view.map(|view| ImageRead::of_view(image, view));
        let mut resolved = image_reply(&read, launch, of_policy, true);
        if let Some(policy) = self.resolver.trust_policy() {
            let options = VerifyOptions { rechecks: true, ..Default::default() };
            let verification = verify_read(&self.resolver, &request, &read, &policy, options).await;
            if let Some(outage) = verification.failure().filter(|it| it.reason.is_transient()) {
                return Err(outage.clone()).inspect_err(report);
            }
            resolved.verification = Some((&verification).into());
        }
        Ok(proto::ResolvedContainer { image: key.image, command: Vec::new(), ..resolved })
    }

    /// What the other engines' policies ask of `ResolvePod`.
    async fn resolve_for_policy<'p>(
        &self,
        call: &Call,
        namespace: &str,
        pod: &'p Pod,
    ) -> Result<PodResolution<'p>, Failure> {
        let question = PodCall {
            call,
            rpc: Rpc::Gatekeeper,
            namespace,
            is_update: false,
            freshness: None,
            options: PodOptions { revalidates_tags: true, ..Default::default() },
        };
        let (_, resolution) = self.resolve_images(&question, pod, |_| true).await?;
        Ok(resolution)
    }
}
