//! Every call of the API in one table, for the tests that must leave none out.

use std::fmt::Debug;

use serde_json::json;
use tonic::{Response, Status, Streaming};

use crate::support::{api::*, cluster::objects::pod_spec};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    GetImageConfig,
    ResolveDigest,
    Explain,
    ListTags,
    SelectTag,
    WatchImage,
    ListReferrers,
    ListManifests,
    GetArtifact,
    GetAttachment,
    VerifyImage,
    Invalidate,
    ResolvePod,
    ListBindings,
    WatchBindings,
    WatchDigests,
}

/// What the calls ask about. The repository has a tag in the range `1.x`.
pub struct Subject {
    pub repository: String,
    pub image: String,
    pub artifact: String,
}

impl Call {
    pub const WITH_AN_IDENTITY: [Self; 12] = [
        Self::GetImageConfig,
        Self::ResolveDigest,
        Self::Explain,
        Self::ListTags,
        Self::SelectTag,
        Self::WatchImage,
        Self::ListReferrers,
        Self::ListManifests,
        Self::GetArtifact,
        Self::GetAttachment,
        Self::VerifyImage,
        Self::Invalidate,
    ];
    pub const WITH_A_NAMESPACE: [Self; 4] =
        [Self::ResolvePod, Self::ListBindings, Self::WatchBindings, Self::WatchDigests];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::WITH_AN_IDENTITY.into_iter().chain(Self::WITH_A_NAMESPACE)
    }

    /// The answer, or a stream's first message, as debug text. A call that takes a namespace gets
    /// that of a pod identity.
    pub async fn make(
        self,
        mut client: Client,
        on: &Subject,
        who: &Identity,
    ) -> Result<String, Status> {
        let (image, repository) = (on.image.clone(), on.repository.clone());
        let (identity, freshness) = (Some(who.clone()), None);
        let PodIdentity { namespace, pull_secrets, .. } = match who.source.clone() {
            Some(identity::Source::Pod(pod)) => pod,
            _ => PodIdentity::default(),
        };
        match self {
            Self::GetImageConfig => {
                text(client.get_image_config(GetImageConfigRequest::new(&image, who)).await)
            }
            Self::ResolveDigest => text(
                client.resolve_digest(ResolveDigestRequest { image, identity, freshness }).await,
            ),
            Self::Explain => {
                text(client.explain(ExplainRequest { image, identity, dry_run: false }).await)
            }
            Self::ListTags => {
                let request = ListTagsRequest { repository, identity, ..<_>::default() };
                first(client.list_tags(request).await).await
            }
            Self::SelectTag => {
                let rule = Some(tag_policy::Rule::Semver("1.x".into()));
                let policy = Some(TagPolicy { rule, ..<_>::default() });
                let request =
                    SelectTagRequest { repository, identity, policy, freshness, ..<_>::default() };
                text(client.select_tag(request).await)
            }
            Self::WatchImage => {
                let request =
                    WatchImageRequest { image, identity, policy: None, interval: seconds(1) };
                first(client.watch_image(request).await).await
            }
            Self::ListReferrers => {
                let request = ListReferrersRequest { image, identity, ..<_>::default() };
                text(client.list_referrers(request).await)
            }
            Self::ListManifests => {
                let request = ListManifestsRequest { image, identity, freshness: None };
                text(client.list_manifests(request).await)
            }
            Self::GetArtifact => {
                let reference = on.artifact.clone();
                let request = GetArtifactRequest { reference, identity, ..<_>::default() };
                text(client.get_artifact(request).await)
            }
            Self::GetAttachment => {
                let kind = AttachmentKind::Sbom.into();
                let request = GetAttachmentRequest { image, identity, kind, ..<_>::default() };
                or_denial(first(client.get_attachment(request).await).await, "has no SBOM")
            }
            Self::VerifyImage => {
                let signer = Some(Signer {
                    certificate_identity: "release@example.com".into(),
                    certificate_oidc_issuer: "https://issuer.example.com".into(),
                    ..<_>::default()
                });
                let request = VerifyImageRequest { image, identity, signer, ..<_>::default() };
                or_denial(text(client.verify_image(request).await), "has no valid signature")
            }
            Self::Invalidate => {
                text(client.invalidate(InvalidateRequest { image, identity }).await)
            }
            Self::ResolvePod => {
                let pull_secrets: Vec<_> = pull_secrets.iter().map(String::as_str).collect();
                let pod_json =
                    json!({"spec": pod_spec(&[&image], &pull_secrets)}).to_string().into();
                text(
                    client
                        .resolve_pod(ResolvePodRequest {
                            namespace,
                            pod_json,
                            ..Default::default()
                        })
                        .await,
                )
            }
            Self::ListBindings => text(
                client.list_bindings(ListBindingsRequest { namespace, ..<_>::default() }).await,
            ),
            Self::WatchDigests => {
                let request = WatchDigestsRequest { namespace, ..Default::default() };
                first(client.watch_digests(request).await).await
            }
            Self::WatchBindings => {
                first(
                    client
                        .watch_bindings(WatchBindingsRequest { namespace, ..Default::default() })
                        .await,
                )
                .await
            }
        }
    }
}

fn text(answer: Result<Response<impl Debug>, Status>) -> Result<String, Status> {
    Ok(format!("{:?}", answer?.into_inner()))
}

/// That an image lacks something is an answer too, which only a caller with access may get.
fn or_denial(answer: Result<String, Status>, words: &str) -> Result<String, Status> {
    match answer {
        Err(status) if status.message().contains(words) => Ok(status.message().to_owned()),
        answer => answer,
    }
}

async fn first(answer: Result<Response<Streaming<impl Debug>>, Status>) -> Result<String, Status> {
    Ok(format!("{:?}", next(&mut answer?.into_inner()).await?.unwrap()))
}

#[test]
fn the_table_has_every_call_of_the_service() {
    let proto = include_str!("../../proto/imgmeta/v1/imgmeta.proto");
    let declared =
        proto.lines().filter_map(|line| line.trim().strip_prefix("rpc ")?.split_once('('));
    let mut declared: Vec<_> = declared.map(|(name, _)| name).collect();
    let mut listed: Vec<_> = Call::all().map(|call| format!("{call:?}")).collect();
    declared.sort();
    listed.sort();
    assert_eq!(listed, declared);
}
