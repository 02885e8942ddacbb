//! The registry endpoint, asked by the path of the caller's pod.

use futures::TryStreamExt;
use serde_json::Value;

use super::{super::catalog::REPOSITORIES, Answer, Claim, Client, Subject, resolves};
use crate::{
    api,
    image::{Digest, Failure, Selector},
};

/// What is read under a path. A string is a tag or a digest.
#[derive(Clone, Debug)]
pub enum Pulled {
    Manifest(String),
    /// The layer of the artifact that has this digest, in whichever repository that is.
    BlobOf(String),
    Referrers(String),
    Tags,
}

impl Client {
    pub(super) async fn pull(
        &self,
        call: &api::Call,
        namespace: &str,
        secrets: &[String],
        pulled: &Pulled,
    ) -> Result<Answer, Failure> {
        let api = &self.daemon.api;
        let identity = [&["default".to_owned()], secrets].concat().join("_");
        let path = format!("{namespace}/{identity}/{}", self.reference(None));
        let (claim, provenance) = match pulled {
            Pulled::Manifest(name) => {
                let selector =
                    name.parse().map_or(Selector::Tag((**name).into()), Selector::Digest);
                let answered = api.pull_manifest(call, &path, selector).await?;
                let digest = Digest::sha256(&answered.value.bytes).to_string();
                (resolves(name, digest), Some(answered.provenance))
            }
            Pulled::BlobOf(artifact) => {
                let asked = self.layer_of(artifact);
                let own_call = api.begin(self.caller(), None).await?;
                let blob = api.pull_blob(own_call, &path, &asked.parse().unwrap(), None).await?;
                let pieces: Vec<_> = blob.bytes.try_collect().await?;
                let digest = Digest::sha256(&pieces.concat()).to_string();
                (Claim::Is(Subject::Blob(asked), vec![digest]), None)
            }
            Pulled::Referrers(digest) => {
                let answered =
                    api.pull_referrers(call, &path, &digest.parse().unwrap(), "").await?;
                let found = answered.value.iter().map(|one| one.digest.to_string()).collect();
                (Claim::Is(Subject::Referrers(digest.clone()), found), Some(answered.provenance))
            }
            Pulled::Tags => {
                let answered = api.pull_tags(call, &path).await?;
                let tags = answered.value.iter().map(str::to_owned).collect();
                (Claim::Is(Subject::TagList, tags), Some(answered.provenance))
            }
        };
        if matches!(pulled, Pulled::BlobOf(_)) {
            self.world.lock().ledger.count("streamed blob");
        }
        Ok(Answer { claims: vec![claim], provenance: provenance.map(Into::into) })
    }

    fn layer_of(&self, artifact: &str) -> String {
        let catalog = &self.world.lock().catalog;
        let found = REPOSITORIES.into_iter().find_map(|it| catalog.object(it, artifact));
        let manifest: Value = serde_json::from_slice(&found.unwrap().1).unwrap();
        manifest["layers"][0]["digest"].as_str().unwrap().to_owned()
    }
}
