//! The calls that follow what is attached to an image.

use futures::TryStreamExt;

use super::{Answer, Claim, Client, Subject, digest_of, resolves};
use crate::{api, image::Failure, proto::*};

impl Client {
    pub(super) async fn get_attachment(
        &self,
        call: &api::Call,
        name: &str,
    ) -> Result<Answer, Failure> {
        let request = GetAttachmentRequest {
            image: self.reference(Some(name)),
            identity: self.identity(),
            freshness: self.freshness(),
            kind: AttachmentKind::Sbom.into(),
            ..Default::default()
        };
        let reply = self.daemon.api.get_attachment(call, request).await?.try_next().await?.unwrap();
        let attachment = digest_of(&reply.reference);
        let marker = String::from_utf8(reply.data.to_vec()).unwrap();
        let claims = vec![
            resolves(name, reply.digest),
            Claim::Includes(Subject::Referrers(reply.subject), attachment.clone()),
            Claim::Content { digest: attachment, marker },
        ];
        Ok(Answer { claims, provenance: reply.provenance })
    }

    pub(super) async fn list_manifests(
        &self,
        call: &api::Call,
        name: &str,
    ) -> Result<Answer, Failure> {
        let (image, identity) = (self.reference(Some(name)), self.identity());
        let request = ListManifestsRequest { image, identity, freshness: self.freshness() };
        let reply = self.daemon.api.list_manifests(call, request).await?;
        let top = &reply.manifests[0].digest;
        // Only an image's top manifest has anything attached.
        let attached =
            reply.manifests.iter().filter(|it| it.relation() == ManifestRelation::Attached);
        let listed = Claim::Is(
            Subject::Referrers(top.clone()),
            attached.map(|it| it.digest.clone()).collect(),
        );
        Ok(Answer {
            claims: vec![resolves(name, top.clone()), listed],
            provenance: reply.provenance,
        })
    }
}
