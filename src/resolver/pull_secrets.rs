//! What each of a pod's pull secrets does for one image.

use std::time::SystemTime;

use super::{
    Request, Resolver,
    explain::{Outcome, try_in_turn},
    manifest_of,
    plan::{Plan, read_keyring},
};
use crate::{
    credentials::{Access, ListedSecret, Reading, SecretFault},
    image::{Failure, ImageRef, Reason},
    proto::PullSecretState as State,
};

/// One pull secret's part in the pull of one image.
pub struct SecretUse {
    pub name: String,
    pub state: State,
    pub message: String,
    pub expires: Option<SystemTime>,
}

/// Tries the credentials in the kubelet's order. A fresh grant stands for the registry's yes, so a
/// workload whose first login works costs no request.
pub async fn pull_secret_uses(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
) -> Result<Vec<SecretUse>, Failure> {
    let repository = image.repository();
    let mut listed = resolver.keyrings.listed_secrets(&request.scope).await?;
    listed.retain(|secret| !secret.is_replaced || secret.matches(repository));
    let has_login = listed.iter().any(|secret| secret.content.is_ok() && !secret.is_replaced);
    let attempts =
        if has_login { attempts(resolver, request, image).await } else { Ok(Vec::new()) };
    let describe = |secret: ListedSecret| {
        let (state, message) = match (&secret.content, &attempts) {
            (Err(SecretFault::Missing), _) => (State::Missing, "it does not exist".to_owned()),
            (Err(SecretFault::Invalid(why)), _) => (State::Invalid, why.clone()),
            (Ok(_), _) if secret.is_replaced => {
                let why = "only the ServiceAccount lists it, and the pod's own list replaces that";
                (State::Hidden, why.to_owned())
            }
            (Err(SecretFault::Unreadable(failure)), _) | (Ok(_), Err(failure)) => {
                (State::Unspecified, failure.message.clone())
            }
            (Ok(_), Ok(attempts)) => part_in(attempts, &secret.name),
        };
        SecretUse { expires: secret.expiry(repository), name: secret.name, state, message }
    };
    Ok(listed.into_iter().map(describe).collect())
}

async fn attempts(
    resolver: &Resolver,
    request: &Request,
    image: &ImageRef,
) -> Result<Vec<(Access, Outcome)>, Failure> {
    let target = resolver.target(request, image.repository(), manifest_of(image))?;
    let keyring = read_keyring(&resolver.keyrings, request, Reading::Reuse).await?;
    let plan = Plan::new(target, keyring, false)?;
    try_in_turn(resolver, request, image, &plan.candidates, false).await
}

fn part_in(attempts: &[(Access, Outcome)], name: &str) -> (State, String) {
    let is_own = |access: &Access| {
        access.credential().origin.secret.split_once('/').is_some_and(|(_, own)| own == name)
    };
    let accepted = attempts.iter().find(|(_, outcome)| matches!(outcome, Some(Ok(()))));
    // The registry itself is asked after its mirrors, so its word comes last.
    let own = Vec::from_iter(attempts.iter().filter(|(access, _)| is_own(access)));
    let failure = own.iter().rev().find_map(|(_, outcome)| outcome.as_ref()?.as_ref().err());
    match (accepted, failure) {
        _ if own.is_empty() => (State::Unmatched, "it has no login for this image".to_owned()),
        (Some((access, _)), _) if is_own(access) => (State::Accepted, String::new()),
        (_, Some(failure)) => match failure.reason {
            Reason::CredentialsRejected => (State::Rejected, failure.message.clone()),
            _ => (State::Unspecified, failure.message.clone()),
        },
        (Some((access, _)), None) => {
            (State::Hidden, format!("{} is accepted first", access.credential().origin))
        }
        (None, None) => (State::Unspecified, "it was not tried in time".to_owned()),
    }
}
