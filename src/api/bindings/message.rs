//! A binding as the API tells it.

use prost::Message;

use crate::{
    api::{convert::with_caveats, proxy_path::ProxyPath},
    cluster::{Binding, Kind},
    image::{Failure, ImageRef},
    inventory::{BindingState, Status},
    proto,
};

/// How much more memory a binding's texts take than their encoding.
const DECODED_FACTOR: usize = 2;
/// The [`weight`] of an ordinary binding.
pub const ORDINARY_WEIGHT: usize = size_of::<proto::Binding>() + (1 << 10);

/// About the bytes of memory that it holds.
pub fn weight(binding: &proto::Binding) -> usize {
    size_of::<proto::Binding>() + DECODED_FACTOR * binding.encoded_len()
}

/// Only what says which binding it is.
pub fn bare(binding: &Binding) -> proto::Binding {
    let workload = |kind: Kind, name: &str| proto::WorkloadRef {
        namespace: binding.scope().namespace.clone(),
        kind: kind.name().to_owned(),
        name: name.to_owned(),
    };
    proto::Binding {
        workload: Some(workload(binding.kind, &binding.name)),
        owners: binding.owners.iter().map(|(kind, name)| workload(*kind, name)).collect(),
        container: binding.slot().name.to_string(),
        volume: binding.slot().is_volume,
        image: binding.slot().image.to_string(),
        ..Default::default()
    }
}

pub fn whole(entry: BindingState) -> proto::Binding {
    let running = entry.binding.running.iter().map(|(digest, pods)| proto::RunningImage {
        digest: digest.to_string(),
        count: (*pods).try_into().unwrap_or(i32::MAX),
        drifted: entry.is_drift(digest),
    });
    let user = entry.user();
    let mut message = proto::Binding {
        user: user.text,
        root: user.is_root,
        never_pulled: entry.binding.slot().is_never_pulled,
        proxy_path: proxy_path(&entry).unwrap_or_default(),
        status: entry.status().into(),
        digest: entry.digest().map(ToString::to_string).unwrap_or_default(),
        running: running.collect(),
        drifted: entry.has_drifted(),
        newer: entry.newer().map(|newer| proto::NewerImage {
            tag: newer.image.tag().unwrap_or_default().to_owned(),
            digest: newer.digest.to_string(),
        }),
        has_policy: entry.binding.slot().policy.is_some(),
        policy_failure: entry.policy_failure().map(Into::into),
        verification: entry.verification().map(Into::into),
        ..bare(entry.binding)
    };
    if let Some(image) = entry.description {
        message.platforms = image.platforms.iter().map(ToString::to_string).collect();
        message.platform = image.platform.map(|own| own.to_string()).unwrap_or_default();
        message.created = image.created;
        message.base_name = image.lineage.base_name;
        message.base_digest = image.lineage.base_digest;
    }
    match entry.image {
        Status::Pending => {}
        Status::Read(read) => {
            message.provenance = Some(with_caveats(read.provenance.into(), read.value.caveats));
        }
        Status::Failing(failure) => message.failure = Some(Failure::clone(&failure).into()),
    }
    message
}

/// `None` if the reference is invalid.
fn proxy_path(entry: &BindingState) -> Option<String> {
    let image: ImageRef = entry.binding.slot().image.parse().ok()?;
    let accepted = match &entry.image {
        Status::Read(read) => Some(read.provenance.origin.secret.as_str()),
        Status::Pending | Status::Failing(_) => None,
    };
    ProxyPath::spell(entry.binding.scope(), image.repository(), accepted)
}
