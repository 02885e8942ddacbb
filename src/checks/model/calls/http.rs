//! The operations that only HTTP has. JSON calls are gRPC's own.

use prost::Message;
use serde_json::json;

use super::{
    Answer, Call, Caller, Claim, Client, Pulled, Subject, digest_of, resolves, with_content,
};
use crate::{
    admission::{Change, ObjectKind, Rules, Webhook},
    api::{
        self,
        gatekeeper::{Data, KeyKinds},
        push::Push,
    },
    image::Failure,
    proto::{CacheStatus, ImageConfig, Provenance},
};

impl Client {
    /// Some of what could be asked over HTTP is.
    pub(super) fn by_some_way_in(&self, call: Call) -> Call {
        let luck = self.world.lock().luck_of(format!("{call:?}")).u32(..10);
        let has_path = matches!(self.terms.caller, Caller::Pod { .. });
        match (call, luck) {
            (Call::ResolveDigest(name), 0..2) => Call::Admission(name),
            (Call::GetImageConfig(name), 0..2) => Call::Gatekeeper(name),
            (Call::Invalidate(tag), 0..4) => Call::Push(tag),
            (Call::GetImageConfig(name), 2..4) if has_path => Call::Pull(Pulled::Manifest(name)),
            (Call::GetArtifact(digest), 0..5) if has_path => Call::Pull(Pulled::BlobOf(digest)),
            (Call::ListTags, 0..2) if has_path => Call::Pull(Pulled::Tags),
            (Call::ListReferrers(name), 0..5) if has_path && name.contains(':') => {
                Call::Pull(Pulled::Referrers(name))
            }
            (call, _) => call,
        }
    }

    pub(super) async fn admission(
        &self,
        call: &api::Call,
        namespace: &str,
        name: &str,
        secrets: &[String],
    ) -> Result<Option<Answer>, Failure> {
        let pod = self.pod(namespace, &[(self.terms.repository, name.into())], secrets).to_string();
        let rules = Rules { pin: true, pullable: true, deny_on_outage: true, ..Rules::default() };
        let change = Change {
            namespace,
            user: "",
            kind: ObjectKind::Pod,
            is_dry_run: false,
            object: pod.as_bytes(),
            old: None,
        };
        let decision = self.daemon.api.admit_pod(call, &rules, Webhook::Combined, change).await?;
        if let Some(refusal) = decision.refusals.first() {
            return Err(refusal.failure.reason.because(""));
        }
        let claim = match json!(decision.patch)[0]["value"].as_str() {
            Some(pinned) => resolves(name, digest_of(pinned)),
            None => Claim::Readable(vec![Subject::manifest(name)]),
        };
        let is_stale = decision.notes.iter().any(|note| note.contains("last answer was"));
        let cache = if is_stale { CacheStatus::Stale } else { CacheStatus::Unspecified };
        let provenance =
            Provenance { cache: cache.into(), warnings: decision.notes, ..Default::default() };
        Ok(Some(Answer { claims: vec![claim], provenance: Some(provenance) }))
    }

    pub(super) async fn gatekeeper(
        &self,
        call: &api::Call,
        namespace: &str,
        name: &str,
        secrets: &[String],
    ) -> Result<Answer, Failure> {
        let image = self.reference(Some(name));
        let key = json!({"image": image, "namespace": namespace, "pullSecrets": secrets});
        let mut found =
            self.daemon.api.external_data(call, &[key.to_string()], &KeyKinds::Any).await?;
        let Data::Image(image) = found.remove(0)? else { panic!("{key} is no bare image") };
        let marker = ImageConfig::decode(image.config).unwrap().cmd.concat();
        Ok(Answer {
            claims: with_content(name, image.digest, marker),
            provenance: image.provenance,
        })
    }

    /// It claims nothing, but ends the freshness of earlier answers.
    pub(super) fn push(&self, call: &api::Call, tag: Option<&str>) {
        self.daemon.pushes.announce(call, Push::of(&self.reference(tag)).unwrap());
        self.note_invalidation(tag, true);
    }
}
