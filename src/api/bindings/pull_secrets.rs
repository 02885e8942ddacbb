//! `details.pull_secrets`: what each pull secret does for each binding of a page.

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, stream};

use crate::{
    api::{Api, Call},
    cluster::Binding,
    credentials::PodScope,
    image::{Failure, ImageRef},
    proto::{self, PullSecretUse},
    resolver::{SecretUse, pull_secret_uses},
};

/// Each may ask a registry.
const CONCURRENCY: usize = 16;

/// One image, as one scope pulls it.
pub type ScopedImage = (Arc<PodScope>, ImageRef);

/// `None` where no node pulls anything.
pub fn pull_of(binding: &Binding) -> Option<ScopedImage> {
    if binding.slot().is_never_pulled {
        return None;
    }
    Some((binding.scope().clone(), binding.slot().image.parse().ok()?))
}

/// `pulls` are in the order of `page`.
pub async fn fill(
    api: &Api,
    call: &Call,
    page: &mut [proto::Binding],
    pulls: &[Option<ScopedImage>],
) {
    let mut uses: HashMap<&ScopedImage, Vec<PullSecretUse>> =
        pulls.iter().flatten().map(|pull| (pull, Vec::new())).collect();
    let look_ups =
        Vec::from_iter(uses.iter_mut().map(|(pull, uses)| look_up(api, call, pull, uses)));
    stream::iter(look_ups).buffer_unordered(CONCURRENCY).count().await;
    for (binding, pull) in page.iter_mut().zip(pulls) {
        binding.pull_secrets =
            pull.as_ref().and_then(|pull| uses.get(pull)).cloned().unwrap_or_default();
    }
}

/// Where the list itself is unknown, one entry with no name says why.
async fn look_up(api: &Api, call: &Call, pull: &ScopedImage, uses: &mut Vec<PullSecretUse>) {
    *uses = match Box::pin(as_caller(api, call, pull)).await {
        Ok(found) => found.into_iter().map(message).collect(),
        Err(failure) => vec![PullSecretUse { message: failure.message, ..Default::default() }],
    };
}

/// It may ask a registry with the namespace's logins, so the caller needs the right to get images.
async fn as_caller(api: &Api, call: &Call, pull: &ScopedImage) -> Result<Vec<SecretUse>, Failure> {
    let (scope, image) = pull;
    let scope = api.checks.authorize_pod(&call.caller, PodScope::clone(scope)).await?;
    pull_secret_uses(&api.resolver, &api.request(call, scope, None)?, image).await
}

fn message(one: SecretUse) -> PullSecretUse {
    let SecretUse { name, state, message, expires } = one;
    PullSecretUse { name, state: state.into(), message, expires: expires.map(Into::into) }
}
