//! The calls that some criteria need beside the list of bindings.

use super::choice::{self, Criterion, Evidence};
use crate::{
    cli::{Error, bindings, session::ApiClient},
    image::Reason,
    proto::{Binding, ExplainRequest},
};

pub async fn gather(
    session: &ApiClient,
    criteria: &[Criterion],
    bindings: &[Binding],
) -> Result<Evidence, Error> {
    let mut evidence = Evidence::default();
    if criteria.contains(&Criterion::Failing) {
        for binding in bindings {
            if may_use_node_login(session, binding).await? {
                evidence.node_logins.insert((binding.workload.clone(), binding.image.clone()));
            }
        }
    }
    Ok(evidence)
}

/// Whether the image was refused for want of any login at all, though its pods run. Their nodes may
/// have one of their own, as they do for their cloud's registry.
async fn may_use_node_login(session: &ApiClient, binding: &Binding) -> Result<bool, Error> {
    if choice::reason(binding) != Some(Reason::CredentialsRejected) || binding.running.is_empty() {
        return Ok(false);
    }
    let request = session.request(ExplainRequest {
        image: binding.image.clone(),
        identity: bindings::identity(binding),
        dry_run: true,
    })?;
    // A caller may be allowed to list bindings and nothing else.
    let Ok(explained) = session.client.clone().explain(request).await else { return Ok(false) };
    let explained = explained.into_inner();
    let mut credentials =
        explained.attempts.iter().filter_map(|attempt| attempt.credential.as_ref());
    // A warning names a Secret that was meant for the image, but is missing or does not match.
    Ok(explained.warnings.is_empty()
        && credentials.all(|credential| credential.kind == "anonymous"))
}
