//! `details.pull_secrets`: what each pull secret does for each binding of a page.

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, stream};
use prost::Message;

use crate::{
    api::{Api, Call},
    cluster::Binding,
    credentials::PodScope,
    image::{Failure, ImageRef},
    proto::{self, PullSecretUse},
    resolver::{SecretUse, pull_secret_uses},
    sync::budget::{Exhausted, Reservation},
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

/// `pulls` are in the order of `page`. `memory` grows by what is added.
pub async fn fill(
    api: &Api,
    call: &Call,
    page: &mut [proto::Binding],
    pulls: &[Option<ScopedImage>],
    memory: &mut Reservation,
) -> Result<(), Exhausted> {
    let mut places: HashMap<&ScopedImage, Vec<usize>> = HashMap::new();
    for (place, pull) in pulls.iter().enumerate() {
        if let Some(pull) = pull {
            places.entry(pull).or_default().push(place);
        }
    }
    let look_ups = Vec::from_iter(places.keys().map(|pull| look_up(api, call, pull)));
    let mut found = stream::iter(look_ups).buffer_unordered(CONCURRENCY);
    while let Some((pull, uses)) = found.next().await {
        let weight = size_of_val(&*uses) + uses.iter().map(Message::encoded_len).sum::<usize>();
        for &place in &places[pull] {
            memory.try_grow(weight)?;
            page[place].pull_secrets = uses.clone();
        }
    }
    Ok(())
}

/// Where the list itself is unknown, one entry with no name says why.
async fn look_up<'a>(
    api: &Api,
    call: &Call,
    pull: &'a ScopedImage,
) -> (&'a ScopedImage, Vec<PullSecretUse>) {
    let uses = match Box::pin(as_caller(api, call, pull)).await {
        Ok(found) => found.into_iter().map(message).collect(),
        Err(failure) => vec![PullSecretUse { message: failure.message, ..Default::default() }],
    };
    (pull, uses)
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
