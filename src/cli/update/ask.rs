//! Asks for each image's successor, each distinct question once.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, stream};
use prost::Message;
use tonic::Status;
use tonic_types::StatusExt;

use super::plan::PlannedImage;
use crate::{
    cli::{Error, output, session::ApiClient},
    image::Reason,
    proto::{self, identity::Source},
};

/// Enough to keep several registries busy. The API limits the load on each.
const CONCURRENCY: usize = 64;

/// Whose credentials read the registries.
pub enum Logins {
    /// The user's own, or a Docker config's.
    User(Option<Source>),
    /// Each workload's. The namespace is for those that name none.
    Workloads { namespace: String },
}

impl Logins {
    fn identity(&self, pod: &proto::PodIdentity) -> Option<proto::Identity> {
        let source = match self {
            Self::User(source) => source.clone()?,
            Self::Workloads { namespace } if pod.namespace.is_empty() => {
                Source::Pod(proto::PodIdentity { namespace: namespace.clone(), ..pod.clone() })
            }
            Self::Workloads { .. } => Source::Pod(pod.clone()),
        };
        Some(proto::Identity { source: Some(source) })
    }
}

/// Settles each image that has a policy. `pin` adds a digest where there is none.
pub async fn settle(
    session: &ApiClient,
    logins: &Logins,
    images: &mut [PlannedImage],
    pin: bool,
) -> Result<(), Error> {
    let mut questions: HashMap<Vec<u8>, (proto::SelectTagRequest, Vec<usize>)> = HashMap::new();
    for (position, image) in images.iter().enumerate().filter(|(_, image)| image.policy.is_some()) {
        let question = proto::SelectTagRequest {
            image: image.found.spelling.reference(),
            identity: logins.identity(&image.found.pod),
            policy: image.policy.clone(),
            // An old answer is no check.
            freshness: Some(proto::Freshness {
                max_age: None,
                max_stale: Some(Default::default()),
            }),
            ..Default::default()
        };
        questions
            .entry(question.encode_to_vec())
            .or_insert((question, Vec::new()))
            .1
            .push(position);
    }
    let total = questions.len();
    let mut answers = stream::iter(questions.into_values())
        .map(|(question, positions)| async move { (select(session, question).await, positions) })
        .buffer_unordered(CONCURRENCY)
        .enumerate();
    let mut warnings = BTreeSet::new();
    while let Some((done, (answer, positions))) = answers.next().await {
        output::progress(&format!("{} of {total} images checked", done + 1));
        match answer {
            Ok(answer) => {
                warnings.extend(answer.provenance.iter().flat_map(|one| one.warnings.clone()));
                positions.into_iter().for_each(|at| images[at].take(answer.clone(), pin));
            }
            Err(Error::Call(status)) => {
                let message = describe(&status);
                positions.into_iter().for_each(|at| images[at].fail(message.clone()));
            }
            Err(error) => return Err(error),
        }
    }
    output::progress("");
    output::warnings(&Vec::from_iter(warnings));
    Ok(())
}

async fn select(
    session: &ApiClient,
    mut question: proto::SelectTagRequest,
) -> Result<proto::SelectTagResponse, Error> {
    let mut client = session.client.clone();
    let mut answer = client.select_tag(session.request(question.clone())?).await;
    // A daemon with no cluster has no pull secrets to read, and looks a pod's images up with none.
    if answer.as_ref().is_err_and(|status| reason(status) == Reason::NoCluster.as_str()) {
        question.identity = None;
        answer = client.select_tag(session.request(question)?).await;
    }
    Ok(answer?.into_inner())
}

fn reason(status: &Status) -> String {
    status.get_details_error_info().map(|info| info.reason).unwrap_or_default()
}

fn describe(status: &Status) -> String {
    match reason(status) {
        reason if reason.is_empty() => status.message().to_owned(),
        reason => format!("{reason}: {}", status.message()),
    }
}
