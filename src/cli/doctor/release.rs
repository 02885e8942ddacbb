//! One installation of the chart, and the checks that only read it.

use serde::de::DeserializeOwned;
use serde_json::json;

use super::{
    objects::{AccessReview, AnyObject, Deployment, Hook, ObjectList, Registration, SeenPod},
    report::Finding,
};
use crate::{
    cli::Error,
    cluster::{ApiRefusal, UserClient},
};

const OF_CHART: &str = "labelSelector=app.kubernetes.io%2Fname%3Dimgmeta";
const REGISTRATIONS: &str = "/apis/admissionregistration.k8s.io/v1";
const MODE_LABEL: &str = "imgmeta/admit";
const MODES: [&str; 4] = ["enabled", "warn", "audit", "disabled"];

/// A Deployment of the daemon, and the webhooks that name its Service.
pub struct Release {
    pub namespace: String,
    pub name: String,
    /// `None` where the webhooks have outlived it.
    pub deployment: Option<Deployment>,
    pub hooks: Vec<Hook>,
    /// As `KIND/NAME`.
    registrations: Vec<String>,
}

pub fn unreachable(cause: String) -> Error {
    tonic::Status::unavailable(format!("the API server cannot be reached: {cause}")).into()
}

/// A list that the checks cannot do without.
pub async fn list<T: DeserializeOwned>(client: &UserClient, path: &str) -> Result<Vec<T>, Error> {
    match client.get::<ObjectList<T>>(path).await.map_err(unreachable)?.outcome {
        Ok(list) => Ok(list.items),
        Err(ApiRefusal { code: 401 | 403, message }) => {
            Err(tonic::Status::permission_denied(message).into())
        }
        Err(refusal) => Err(unreachable(refusal.message)),
    }
}

impl Release {
    pub async fn find_all(client: &UserClient) -> Result<Vec<Self>, Error> {
        let path = format!("/apis/apps/v1/deployments?{OF_CHART}");
        let of_deployment = |deployment: Deployment| Self {
            deployment: Some(deployment.clone()),
            ..Self::named(&deployment.metadata.namespace, &deployment.metadata.name)
        };
        let mut releases: Vec<_> =
            list(client, &path).await?.into_iter().map(of_deployment).collect();
        for kind in ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"] {
            let path = format!("{REGISTRATIONS}/{kind}?{OF_CHART}");
            for registration in list::<Registration>(client, &path).await? {
                let Some(first) = registration.webhooks.first() else { continue };
                let service = &first.client_config.service;
                let is_named =
                    |it: &Self| it.namespace == service.namespace && it.name == service.name;
                let position = releases.iter().position(is_named).unwrap_or_else(|| {
                    releases.push(Self::named(&service.namespace, &service.name));
                    releases.len() - 1
                });
                let release = &mut releases[position];
                release.registrations.push(format!("{kind}/{}", registration.metadata.name));
                release.hooks.extend(registration.webhooks);
            }
        }
        Ok(releases)
    }

    fn named(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            deployment: None,
            hooks: Vec::new(),
            registrations: Vec::new(),
        }
    }

    /// The first webhook on one of these routes.
    pub fn hook(&self, routes: &[&str]) -> Option<&Hook> {
        self.hooks.iter().find(|hook| routes.contains(&hook.route()))
    }

    /// Whether one of these routes gets the pods of `namespace`.
    pub fn selects(&self, routes: &[&str], namespace: &AnyObject) -> bool {
        let selects = |hook: &Hook| hook.namespace_selector.matches(&namespace.metadata.labels);
        self.hooks.iter().any(|hook| routes.contains(&hook.route()) && selects(hook))
    }

    pub fn orphaned(&self) -> Finding {
        Finding::fault(
            "the daemon's Deployment is gone, and its webhooks are still registered",
            format!(
                "install the chart again, or `kubectl delete {}`",
                self.registrations.join(" ")
            ),
        )
    }

    pub async fn replicas(
        &self,
        client: &UserClient,
        deployment: &Deployment,
    ) -> Result<Finding, Error> {
        let path = format!("/api/v1/namespaces/{}/pods?{OF_CHART}", self.namespace);
        let mut pods = list::<SeenPod>(client, &path).await?;
        pods.retain(|pod| deployment.spec.selector.matches(&pod.metadata.labels));
        let wanted = deployment.spec.replicas as usize;
        let ready = pods.iter().filter(|pod| pod.is_ready()).count();
        let count = format!("{ready} of {wanted} are ready");
        if wanted == 0 {
            return Ok(Finding::fault(
                "the Deployment is scaled to 0",
                "run `helm upgrade` with replicas above 0",
            ));
        }
        if ready >= wanted {
            return Ok(Finding::Sound(count));
        }
        let (cause, mend) = match pods.iter().find(|pod| !pod.is_ready()) {
            Some(pod) => why_unready(pod),
            None => why_uncreated(deployment),
        };
        Ok(Finding::fault(format!("{count}: {cause}"), mend))
    }

    /// Whether the daemon may read what a pod in `namespace` pulls with.
    pub async fn access(
        &self,
        client: &UserClient,
        deployment: &Deployment,
        namespace: &str,
    ) -> Result<Finding, Error> {
        let account = &deployment.spec.template.spec.service_account_name;
        let mut missing = Vec::new();
        for resource in ["secrets", "serviceaccounts"] {
            let review = json!({"spec": {
                "user": format!("system:serviceaccount:{}:{account}", self.namespace),
                "groups": [
                    "system:authenticated",
                    "system:serviceaccounts",
                    format!("system:serviceaccounts:{}", self.namespace),
                ],
                "resourceAttributes": {"namespace": namespace, "verb": "get", "resource": resource},
            }});
            let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            match client.create::<AccessReview>(path, &review).await.map_err(unreachable)?.outcome {
                Ok(review) if review.status.allowed => {}
                Ok(_) => missing.push(resource),
                Err(refusal) => return Ok(Finding::Skipped(refusal.message)),
            }
        }
        if missing.is_empty() {
            return Ok(Finding::Sound(format!("the daemon may read pull secrets in {namespace}")));
        }
        Ok(Finding::fault(
            format!("the daemon may not get {} in {namespace}", missing.join(" or ")),
            format!(
                "add {namespace} to imgmeta.namespaces, or run `helm upgrade` to restore its roles"
            ),
        ))
    }

    pub fn registration(&self) -> Finding {
        const RESTORE: &str = "run `helm upgrade`, which restores the webhooks";
        let shows_token =
            |hook: &&Hook| hook.failure_policy == "Fail" && hook.tokens().next().is_some();
        if let Some(hook) = self.hooks.iter().find(shows_token) {
            return Finding::fault(
                format!(
                    "{} is on Fail, so a failed call shows its token to a pod's author",
                    hook.name
                ),
                "set admission.failurePolicy=Fail in the chart instead, and rotate the token",
            );
        }
        let Some(validating) = self.hook(&["validate", "sealed"]) else {
            return Finding::fault(
                "no validating webhook is registered, so nothing is refused",
                RESTORE,
            );
        };
        if self.hook(&["mutate"]).is_none() {
            return Finding::fault(
                "no mutating webhook is registered, so nothing is pinned",
                RESTORE,
            );
        }
        let outage =
            if validating.failure_policy == "Fail" { "refused" } else { "admitted unchecked" };
        Finding::Sound(format!("registered; while no replica answers, pods are {outage}"))
    }

    pub fn namespaces(&self, all: &[AnyObject]) -> Finding {
        for namespace in all {
            let name = &namespace.metadata.name;
            let Some(mode) = namespace.metadata.labels.get(MODE_LABEL) else { continue };
            if !MODES.contains(&mode.as_str()) && !self.selects(&["mutate"], namespace) {
                return Finding::fault(
                    format!("{name} has {MODE_LABEL}={mode}, which is not enabled, warn or audit"),
                    format!("kubectl label namespace {name} --overwrite {MODE_LABEL}=enabled"),
                );
            }
        }
        let count = |is_in: &dyn Fn(&AnyObject) -> bool| all.iter().filter(|it| is_in(it)).count();
        let enabled = count(&|it| self.selects(&["mutate"], it));
        // Templates get warnings where admission is enabled too.
        let warned = count(&|it| self.selects(&["warn"], it) && !self.selects(&["mutate"], it));
        let audited = count(&|it| self.selects(&["audit"], it));
        if enabled + warned + audited == 0 {
            return Finding::fault(
                "no namespace takes part; kube-system and the release's own never do",
                format!("kubectl label namespace NAME {MODE_LABEL}=warn"),
            );
        }
        Finding::Sound(format!("{enabled} enabled, {warned} on warn, {audited} on audit"))
    }
}

/// The cause and its mend.
fn why_unready(pod: &SeenPod) -> (String, String) {
    let name = &pod.metadata.name;
    let kubectl = format!("kubectl -n {}", pod.metadata.namespace);
    if let Some(it) = pod.status.conditions.iter().find(|it| it.reason == "Unschedulable") {
        let mend = "add a node, or change nodeSelector, tolerations or replicas; \
                    with hostNetwork, each replica needs a node with its ports free";
        return (format!("{name} cannot be scheduled: {}", it.message), mend.to_owned());
    }
    for container in &pod.status.container_statuses {
        if container.last_state.get("terminated").is_some_and(|it| it.reason == "OOMKilled") {
            let mend = "raise imgmeta.resources.limits.memory";
            return (format!("{name} ran out of memory"), mend.to_owned());
        }
        let Some(waiting) = container.state.get("waiting") else { continue };
        let mend = match waiting.reason.as_str() {
            "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" => {
                "set imgmeta.image to an image that was pushed, and imagePullSecrets if it is private"
                    .to_owned()
            }
            "CrashLoopBackOff" => format!("`{kubectl} logs --previous {name}` names the bad setting"),
            _ => format!("`{kubectl} describe pod {name}` names the Secret or volume that it lacks"),
        };
        return (format!("{name} is in {} {}", waiting.reason, waiting.message), mend);
    }
    (format!("{name} is not ready"), format!("`{kubectl} logs {name}` says what it waits for"))
}

fn why_uncreated(deployment: &Deployment) -> (String, String) {
    let namespace = &deployment.metadata.namespace;
    let Some(failure) =
        deployment.status.conditions.iter().find(|it| it.r#type == "ReplicaFailure")
    else {
        let mend = format!("`kubectl -n {namespace} get events` says what holds them up");
        return ("the rest have not been created".to_owned(), mend);
    };
    let mend = if failure.message.contains("PodSecurity") {
        format!(
            "hostNetwork and a node's folders need `kubectl label namespace {namespace} \
             --overwrite pod-security.kubernetes.io/enforce=privileged`"
        )
    } else {
        format!("exempt {namespace} from the quota or policy that refuses its pods")
    };
    (failure.message.clone(), mend)
}
