//! The calls that some criteria need beside the list of bindings.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};

use super::choice::{self, Attached, Criterion, Evidence};
use crate::{
    cli::{
        Error, bindings, output,
        session::{ApiClient, CONCURRENT_CALLS},
    },
    image::Reason,
    proto::{AttachmentKind, Binding, ExplainRequest, ListReferrersRequest},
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
    if criteria.contains(&Criterion::NoSbom) {
        // A workload that has just read the digest can ask for all that name it.
        let readers = bindings.iter().filter_map(|one| Some((bindings::by_digest(one)?, one)));
        let readers = BTreeMap::from_iter(readers);
        let bar = output::progress_bar("Listing attachments", readers.len());
        let searches = readers.into_iter().map(|(image, reader)| attached(session, image, reader));
        let searches = stream::iter(searches).buffer_unordered(CONCURRENT_CALLS);
        evidence.attachments = searches.inspect(|_| bar.inc(1)).try_collect().await?;
    }
    Ok(evidence)
}

async fn attached(
    session: &ApiClient,
    image: String,
    reader: &Binding,
) -> Result<(String, Result<Attached, String>), Error> {
    let request = session.request(ListReferrersRequest {
        image: image.clone(),
        identity: bindings::identity(reader),
        all_platforms: true,
        ..Default::default()
    })?;
    let list = match session.client.clone().list_referrers(request).await {
        Ok(list) => list.into_inner(),
        Err(status) => return Ok((image, Err(status.message().to_owned()))),
    };
    let has = |kind| list.referrers.iter().any(|one| one.kinds().any(|own| own == kind));
    let found = Attached {
        has_sbom: has(AttachmentKind::Sbom),
        has_signature: has(AttachmentKind::Signature),
    };
    Ok((image, Ok(found)))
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
