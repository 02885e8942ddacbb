//! Asks for each image's successor, each distinct question once.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, stream};
use prost::Message;
use tonic::Status;
use tonic_types::StatusExt;

use super::{plan::PlannedImage, spelling::join};
use crate::{
    cli::{Error, output, session::ApiClient},
    image::Reason,
    proto::{self, identity::Source, tag_policy},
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
    let mut asking: Vec<_> = images.iter_mut().filter(|image| image.policy.is_some()).collect();
    let questions = asking.iter().map(|image| {
        question(logins, image, image.found.spelling.reference(), image.policy.clone())
    });
    let answers = ask_all(session, questions.collect()).await?;
    for (image, answer) in asking.iter_mut().zip(answers) {
        match answer {
            Ok(answer) => image.take(answer, pin),
            Err(status) => image.fail(describe(&status)),
        }
    }
    check_other_names(session, logins, images).await
}

/// Holds back each update whose tag would not pass the gates where an overlay uses it.
async fn check_other_names(
    session: &ApiClient,
    logins: &Logins,
    images: &mut [PlannedImage],
) -> Result<(), Error> {
    let mut checks = Vec::new();
    let mut questions = Vec::new();
    for (at, image) in images.iter().enumerate() {
        let Some((tag, digest)) = &image.new else { continue };
        let only_that_tag = proto::TagPolicy {
            rule: Some(tag_policy::Rule::Alphabetical(tag_policy::Order::Ascending.into())),
            pattern: format!("^{}$", tag.replace('.', r"\.")),
            ..Default::default()
        };
        for name in image.other_names.iter().filter(|name| *name != image.found.spelling.name()) {
            let in_use = join(name, image.found.spelling.tag(), "");
            questions.push(question(logins, image, in_use, Some(only_that_tag.clone())));
            checks.push((at, format!("an overlay uses its tag in {name}"), digest.clone()));
        }
    }
    for ((at, overlay, digest), answer) in
        checks.into_iter().zip(ask_all(session, questions).await?)
    {
        match answer {
            Ok(answer) if digest.is_empty() || answer.digest == digest => {}
            Ok(_) => images[at].hold(&format!("{overlay}, where that has another digest")),
            Err(status) if reason(&status) == Reason::NoMatchingTag.as_str() => {
                images[at].hold(&format!("{overlay}, where that is absent or fails a gate"));
            }
            Err(status) => images[at].fail(format!("{overlay}: {}", describe(&status))),
        }
    }
    Ok(())
}

fn question(
    logins: &Logins,
    image: &PlannedImage,
    in_use: String,
    policy: Option<proto::TagPolicy>,
) -> proto::SelectTagRequest {
    proto::SelectTagRequest {
        image: in_use,
        identity: logins.identity(&image.found.pod),
        policy,
        // An old answer is no check.
        freshness: Some(proto::Freshness { max_age: None, max_stale: Some(Default::default()) }),
        ..Default::default()
    }
}

/// The answers are in the order of the questions.
async fn ask_all(
    session: &ApiClient,
    questions: Vec<proto::SelectTagRequest>,
) -> Result<Vec<Result<proto::SelectTagResponse, Status>>, Error> {
    let keys: Vec<Vec<u8>> = questions.iter().map(Message::encode_to_vec).collect();
    let distinct: HashMap<_, _> = keys.iter().cloned().zip(questions).collect();
    let total = distinct.len();
    let mut replies = stream::iter(distinct)
        .map(|(key, question)| async move { (key, select(session, question).await) })
        .buffer_unordered(CONCURRENCY);
    let mut answers = HashMap::new();
    let mut warnings = BTreeSet::new();
    while let Some((key, reply)) = replies.next().await {
        let answer = match reply {
            Ok(answer) => {
                warnings.extend(answer.provenance.iter().flat_map(|one| one.warnings.clone()));
                Ok(answer)
            }
            Err(Error::Call(status)) => Err(status),
            Err(error) => return Err(error),
        };
        answers.insert(key, answer);
        output::progress(&format!("{} of {total} images checked", answers.len()));
    }
    output::progress("");
    output::warnings(&Vec::from_iter(warnings));
    Ok(keys.iter().map(|key| answers[key].clone()).collect())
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
