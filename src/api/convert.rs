//! Between the API's messages and the daemon's own types.

use std::{sync::Arc, time::Duration};

use crate::{
    credentials::Origin,
    model::{
        Discovery, Failure, ImageRef, Reason, Referrer, Repository,
        policy::{Order, Policy, Rule},
        proto::{self, tag_policy},
    },
    resolver::{Answered, Configs, Provenance, Selected, invalid_reference},
};

pub fn invalid(message: impl ToString) -> Failure {
    Reason::InvalidRequest.because(message)
}

pub fn duration(
    field: &str,
    value: Option<prost_types::Duration>,
) -> Result<Option<Duration>, Failure> {
    value
        .map(|value| value.try_into().map_err(|_| invalid(format!("{field} must not be negative"))))
        .transpose()
}

pub fn repository(text: &str) -> Result<Repository, Failure> {
    text.parse().map_err(|error| invalid_reference(text, &error))
}

pub fn policy(policy: Option<proto::TagPolicy>) -> Result<Arc<Policy>, Failure> {
    let policy = policy.unwrap_or_default();
    let order = |order| match tag_policy::Order::try_from(order) {
        Ok(tag_policy::Order::Ascending | tag_policy::Order::Unspecified) => Ok(Order::Ascending),
        Ok(tag_policy::Order::Descending) => Ok(Order::Descending),
        Err(_) => Err(invalid("the policy's order is unknown")),
    };
    let rule = match policy.rule.ok_or_else(|| {
        invalid("the policy needs a rule: semver, alphabetical, numerical or created")
    })? {
        tag_policy::Rule::Semver(range) => Rule::Semver(range),
        tag_policy::Rule::Alphabetical(value) => Rule::Alphabetical(order(value)?),
        tag_policy::Rule::Numerical(value) => Rule::Numerical(order(value)?),
        tag_policy::Rule::Created(value) => Rule::Created(order(value)?),
    };
    Policy::new(&policy.pattern, &policy.extract, rule).map(Arc::new).map_err(invalid)
}

pub fn parts<T>(answered: Answered<T>) -> (T, Option<proto::Provenance>) {
    (answered.value, Some(answered.provenance.into()))
}

pub fn config_response(
    image: &ImageRef,
    configs: &Configs,
    include_raw: bool,
) -> proto::GetImageConfigResponse {
    let digest = configs.digest.as_ref().map(ToString::to_string).unwrap_or_default();
    proto::GetImageConfigResponse {
        pinned_reference: if digest.is_empty() { image.to_string() } else { image.pinned(&digest) },
        digest,
        config: configs.chosen.encode(include_raw),
        platforms: configs.platforms.iter().map(|platform| platform.as_str().to_owned()).collect(),
        all_configs: configs.all.iter().map(|pick| pick.encode(include_raw)).collect(),
        ..Default::default()
    }
}

pub fn referrer(repository: &Repository, referrer: &Referrer) -> proto::Referrer {
    let discovery = match referrer.discovery {
        Discovery::Api => proto::referrer::Discovery::Api,
        Discovery::FallbackTag => proto::referrer::Discovery::FallbackTag,
        Discovery::CosignTag => proto::referrer::Discovery::CosignTag,
    };
    proto::Referrer {
        reference: format!("{repository}@{}", referrer.manifest.digest),
        manifest: Some((&referrer.manifest).into()),
        artifact_type: referrer.manifest.artifact_type.clone(),
        discovery: discovery.into(),
    }
}

impl From<Answered<Selected>> for proto::SelectTagResponse {
    fn from(answered: Answered<Selected>) -> Self {
        let (image, digest) = (answered.value.image, answered.value.digest.to_string());
        Self {
            tag: image.tag().unwrap_or_default().to_owned(),
            pinned_reference: image.pinned(&digest),
            digest,
            provenance: Some(answered.provenance.into()),
        }
    }
}

impl From<Provenance> for proto::Provenance {
    fn from(provenance: Provenance) -> Self {
        Self {
            cache: provenance.status.into(),
            validated_at: provenance.proved.map(|proved| proved.wall.into()),
            credential: Some(provenance.origin.as_ref().into()),
            warnings: provenance.warnings,
            mirror: provenance.mirror.unwrap_or_default(),
            ..Default::default()
        }
    }
}

impl From<&Origin> for proto::CredentialSource {
    fn from(origin: &Origin) -> Self {
        Self {
            kind: origin.kind.clone(),
            secret: origin.secret.clone(),
            key: origin.key.clone(),
            ..Default::default()
        }
    }
}

impl From<Failure> for proto::Failure {
    fn from(failure: Failure) -> Self {
        Self {
            reason: failure.reason.as_str().to_owned(),
            message: failure.message,
            ..Default::default()
        }
    }
}
