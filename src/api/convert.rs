//! Between the API's messages and the daemon's own types.

use std::{sync::Arc, time::Duration};

use crate::{
    credentials::Origin,
    image::{
        CacheStatus, Caveat, Failure, ImageRef, ImageView, Pick, Platform, Reason, Repository,
    },
    proto,
    resolver::{Answered, Provenance, invalid_reference},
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

pub fn parts<T>(answered: Answered<T>) -> (T, Option<proto::Provenance>) {
    (answered.value, Some(answered.provenance.into()))
}

pub fn config_response(
    image: &ImageRef,
    answered: Answered<Arc<ImageView>>,
) -> proto::GetImageConfigResponse {
    let view = answered.value;
    let digest = view.digest_text.clone();
    let annotations = view.index.iter().flat_map(|index| index.annotations.iter().cloned());
    proto::GetImageConfigResponse {
        pinned_reference: match &*digest {
            "" => image.to_string(),
            digest => answered.provenance.pinned_reference(image, digest),
        },
        digest,
        config: view.config.clone(),
        platforms: platform_names(&view.platforms),
        all_configs: view.all.iter().map(Pick::encode).collect(),
        index_annotations: annotations.collect(),
        provenance: Some(with_caveats(answered.provenance.into(), view.caveats.iter().cloned())),
    }
}

pub fn with_caveats(
    mut provenance: proto::Provenance,
    caveats: impl IntoIterator<Item = Caveat>,
) -> proto::Provenance {
    provenance.caveats.extend(caveats.into_iter().map(Into::into));
    provenance
}

/// Builds of Windows share a name.
pub fn platform_names(platforms: &[Platform]) -> Vec<String> {
    let mut names = Vec::with_capacity(platforms.len());
    for platform in platforms {
        if !platform.is_windows() || !names.iter().any(|name| name == platform.as_str()) {
            names.push(platform.as_str().to_owned());
        }
    }
    names
}

impl From<Provenance> for proto::Provenance {
    fn from(provenance: Provenance) -> Self {
        Self {
            cache: proto::CacheStatus::from(provenance.status).into(),
            validated_at: provenance.proved.map(|proved| proved.wall.into()),
            credential: Some(provenance.origin.as_ref().into()),
            warnings: provenance.warnings,
            mirror: provenance.mirror.unwrap_or_default(),
            caveats: provenance.caveat.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<CacheStatus> for proto::CacheStatus {
    fn from(status: CacheStatus) -> Self {
        match status {
            CacheStatus::Hit => Self::Hit,
            CacheStatus::Miss => Self::Miss,
            CacheStatus::Revalidated => Self::Revalidated,
            CacheStatus::Stale => Self::Stale,
            CacheStatus::Static => Self::Static,
        }
    }
}

impl From<&Origin> for proto::CredentialSource {
    fn from(origin: &Origin) -> Self {
        Self {
            kind: origin.kind.clone(),
            secret: origin.secret.clone(),
            key: origin.key.clone(),
            service_account: origin.service_account.clone(),
        }
    }
}

impl From<Failure> for proto::Failure {
    fn from(failure: Failure) -> Self {
        Self {
            reason: failure.reason.as_str().to_owned(),
            message: failure.message,
            code: failure.reason.code(),
            retry_delay: failure.retry_after.and_then(|delay| delay.try_into().ok()),
        }
    }
}
