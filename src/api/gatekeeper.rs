//! Gatekeeper's external data.
//!
//! Gatekeeper caches by key alone, so a key holds all that its answer depends on. A mutator can send
//! only the image, and its Provider's URL then names the identity.

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use serde::Deserialize;
use serde_json::json;

use super::{Api, Call, convert::invalid, pod::PodOptions, report};
use crate::{
    metrics::Rpc,
    model::{
        Failure, Reason,
        pod::Pod,
        proto::{self, CacheStatus, identity::Source},
    },
    resolver::parse_image,
};

const MAX_KEYS: usize = 256;
const MAX_REPLY_BYTES: usize = 16 << 20;
const KEYS_AT_ONCE: usize = 16;

pub enum Data {
    /// For a bare image: the same, with its digest.
    Pinned(String),
    Image(Box<proto::ResolvedContainer>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Key {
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
        for_bare_images: Option<proto::PodIdentity>,
    ) -> Result<Vec<Result<Data, Failure>>, Failure> {
        let too_large = |why: String| Err(Reason::TooLarge.because(why)).inspect_err(report);
        if keys.len() > MAX_KEYS {
            return too_large(format!("the request exceeds the limit of {MAX_KEYS} keys"));
        }
        let pod = for_bare_images.as_ref();
        let lookups: Vec<_> = keys.iter().map(|key| self.datum(call, key, pod)).collect();
        let mut lookups = stream::iter(lookups).buffered(KEYS_AT_ONCE).map(|found| match found {
            Err(failure) if failure.reason.is_transient() => Err(failure),
            found => Ok(found),
        });
        let (mut all, mut bytes) = (Vec::new(), 0);
        while let Some(found) = lookups.try_next().await? {
            bytes += if let Ok(Data::Image(image)) = &found { image.encoded_len() } else { 0 };
            if bytes > MAX_REPLY_BYTES {
                return too_large("the images' configs together exceed the limit of 16 MiB".into());
            }
            all.push(found);
        }
        Ok(all)
    }

    async fn datum(
        &self,
        call: &Call,
        key: &str,
        pod: Option<&proto::PodIdentity>,
    ) -> Result<Data, Failure> {
        if key.starts_with('{') {
            Box::pin(self.image_for_key(call, key)).await.map(Box::new).map(Data::Image)
        } else {
            Box::pin(self.pinned(call, key, pod)).await.map(Data::Pinned)
        }
    }

    async fn pinned(
        &self,
        call: &Call,
        image: &str,
        pod: Option<&proto::PodIdentity>,
    ) -> Result<String, Failure> {
        if image.contains('@') {
            return Ok(image.to_owned());
        }
        let lookup = async {
            let identity =
                pod.map(|pod| proto::Identity { source: Some(Source::Pod(pod.clone())) });
            let request = self.admit(call, identity, None).await?;
            self.resolver.digest(&request, &parse_image(image)?).await
        };
        let answered = call.look_up(Rpc::Gatekeeper, lookup).await?;
        Ok(match answered.provenance.status {
            // A preloaded image may be on the node under its tag alone.
            CacheStatus::Static => image.to_owned(),
            _ => format!("{image}@{}", answered.value),
        })
    }

    async fn image_for_key(
        &self,
        call: &Call,
        key: &str,
    ) -> Result<proto::ResolvedContainer, Failure> {
        let malformed = |_| {
            invalid(
                "a key is an image, or JSON of image, namespace, serviceAccount and pullSecrets",
            )
        };
        let key: Key = serde_json::from_str(key).map_err(malformed).inspect_err(report)?;
        // The key does not say what the container runs, so an image without a command is no fault.
        let container =
            json!({"image": key.image, "imagePullPolicy": "IfNotPresent", "command": ["-"]});
        let secrets: Vec<_> = key.pull_secrets.iter().map(|name| json!({"name": name})).collect();
        let pod = json!({"spec": {
            "containers": [container],
            "serviceAccountName": key.service_account,
            "imagePullSecrets": secrets,
        }});
        let pod = Pod::parse(pod.to_string().as_bytes())?;
        let options = PodOptions {
            counted_as: Some(Rpc::Gatekeeper),
            all_platforms: true,
            ..Default::default()
        };
        let mut reply = self.resolve_images(call, &key.namespace, &pod, options, |_| true).await?;
        let mut image = reply.containers.pop().unwrap_or_default();
        if let Some(failure) = image.failure {
            let reason = Reason::named(&failure.reason).unwrap_or(Reason::InvalidRequest);
            return Err(reason.because(failure.message));
        }
        image.command.clear();
        Ok(image)
    }
}
