//! `ResolvePod`, in which each container is a look-up of its own.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    super::catalog::Repository, Answer, Client, Terms, digest_of, reference, with_content,
};
use crate::{
    api,
    checks::api_server::workload,
    image::{Failure, Reason},
    proto::ResolvePodRequest,
};

/// A repository, and a tag or digest in it.
pub type Image = (Repository, String);

impl Client {
    /// Judges each container.
    pub(super) async fn resolve_pod(
        &self,
        call: &api::Call,
        started: Instant,
        pod: Value,
        images: &[Image],
    ) -> Result<(), Failure> {
        let request = ResolvePodRequest { pod_json: pod.to_string().into(), ..Default::default() };
        let containers = self.daemon.api.resolve_pod(call, request).await?.containers;
        assert_eq!(containers.len(), images.len());
        if containers.iter().filter(|container| container.failure.is_none()).count() > 1 {
            self.world.lock().ledger.count("pod with several answers");
        }
        for (container, (repository, name)) in containers.into_iter().zip(images) {
            let outcome = match container.failure {
                Some(failure) => Err(Reason::named(&failure.reason).unwrap().because("")),
                None => {
                    let digest = digest_of(&container.pinned_reference);
                    let claims = with_content(name, digest, container.command.concat());
                    Ok(Answer { claims, provenance: container.provenance })
                }
            };
            let terms = Terms { repository: *repository, ..self.terms.clone() };
            self.judge_as(&terms, "ResolvePod", started, outcome);
        }
        Ok(())
    }

    pub(super) fn pod(&self, namespace: &str, images: &[Image], secrets: &[String]) -> Value {
        let policy = if self.terms.max_age.is_some() { "Always" } else { "IfNotPresent" };
        let containers = images.iter().enumerate().map(|(position, (repository, name))| {
            let image = reference(*repository, Some(name));
            json!({ "name": format!("c{position}"), "image": image, "imagePullPolicy": policy })
        });
        let mut pod = workload("Pod", [namespace, "p"], &[], secrets);
        pod["spec"]["containers"] = containers.collect();
        if let Some(architecture) = self.terms.architecture {
            pod["spec"]["nodeSelector"] = json!({ "kubernetes.io/arch": architecture });
        }
        pod
    }
}
