//! `imgmeta images --level`: a policy for the workloads that have none of their own.

use futures::{StreamExt, TryStreamExt, stream};
use tonic_types::StatusExt;

use crate::{
    cli::{
        Error,
        args::{LevelArg, rule_message},
        session::ApiClient,
    },
    image::{ImageRef, Reason},
    proto::{self, identity::Source},
};

const CONCURRENCY: usize = 64;

/// Sets `newer` or `policy_failure` on each binding without a policy, as an annotation would.
pub async fn apply(
    session: &ApiClient,
    level: LevelArg,
    bindings: &mut [proto::Binding],
) -> Result<(), Error> {
    let has_tag = |image: &str| image.parse::<ImageRef>().is_ok_and(|image| image.tag().is_some());
    let unannotated = bindings
        .iter_mut()
        .filter(|one| !one.has_policy && one.policy_failure.is_none() && has_tag(&one.image));
    let applied = stream::iter(unannotated).map(|binding| apply_to(session, level, binding));
    applied.buffer_unordered(CONCURRENCY).try_collect().await
}

async fn apply_to(
    session: &ApiClient,
    level: LevelArg,
    binding: &mut proto::Binding,
) -> Result<(), Error> {
    let request = session.request(proto::SelectTagRequest {
        image: binding.image.clone(),
        identity: Some(proto::Identity { source: binding.workload.clone().map(Source::Workload) }),
        policy: Some(proto::TagPolicy {
            rule: Some(rule_message(level.into())),
            ..Default::default()
        }),
        // An old answer is no check.
        freshness: Some(proto::Freshness { max_age: None, max_stale: Some(Default::default()) }),
        ..Default::default()
    })?;
    match session.client.clone().select_tag(request).await.map(tonic::Response::into_inner) {
        Ok(choice) if choice.newer => {
            binding.newer = Some(proto::NewerImage { tag: choice.tag, digest: choice.digest });
        }
        Ok(_) => {}
        Err(status) => {
            let reason =
                status.get_details_error_info().and_then(|info| Reason::named(&info.reason));
            let reason = reason.unwrap_or(Reason::RegistryUnavailable);
            binding.policy_failure = Some(reason.because(status.message()).into());
        }
    }
    Ok(())
}
