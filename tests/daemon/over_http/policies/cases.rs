//! The one table of cases that every engine must judge alike.

use serde_json::{Value, json};

use super::super::client::review;
use crate::{
    scene::Scene,
    support::{cluster::objects, *},
};

pub const ALLOWED: &str = "";
pub const ROOT: &str = "may run as root";
const UNLABELLED: &str = "lacks the label";
const OLD: &str = "last 90 days";

pub const LABEL: &str = "org.opencontainers.image.source";
/// The daemon has a static entry for it, and the registry does not have it.
pub const PRELOADED: &str = "preloaded:1";

/// An AdmissionRequest, and what each of its denials says.
pub type Case = (Value, &'static str);

/// An image that passes every rule, unless this user fails one.
pub fn image_of(user: &str) -> Image {
    let now = jiff::Timestamp::now().to_string();
    Image::new("/app").set("User", user.into()).set("Labels", json!({LABEL: "x"})).created(&now)
}

/// Makes requests in the namespace `team`, whose Secret `pull` can read what is pushed.
pub struct Table<'a>(pub &'a Scene);

impl Table<'_> {
    pub fn push(&self, name: &str, image: Image) -> String {
        self.0.registry.push_for(&["alice"], name, &image.build())
    }

    pub fn pod(&self, image: &str) -> Value {
        self.pod_with(image, json!({}), json!({}))
    }

    fn pod_with(&self, image: &str, in_pod: Value, in_container: Value) -> Value {
        let mut spec = objects::pod_spec(&[image], &["pull"]);
        json_patch::merge(&mut spec["containers"][0], &in_container);
        json_patch::merge(&mut spec, &in_pod);
        request(&objects::workload("Pod", &self.0.team, "web", spec), None)
    }

    fn workload(&self, kind: &str, images: &[&str]) -> Value {
        objects::workload(kind, &self.0.team, "web", objects::pod_spec(images, &["pull"]))
    }

    pub fn cases(&self) -> Vec<Case> {
        let fine = self.push("fine:1", image_of("1000:0"));
        let root = self.push("root:1", image_of(""));
        [
            self.users(&fine, &root),
            self.platforms(),
            self.labels_and_ages(),
            self.day_91(&fine),
            self.workloads_and_updates(&fine, &root),
            self.volumes(&fine, &root),
            self.doubts_and_failures(&fine),
            self.templates(&fine),
        ]
        .concat()
    }

    fn users(&self, fine: &str, root: &str) -> Vec<Case> {
        let of_user = |name, user| self.pod(&self.push(name, image_of(user)));
        let run_as = |uid: u32| json!({"securityContext": {"runAsUser": uid}});
        let non_root = json!({"securityContext": {"runAsNonRoot": true}});
        let with_init = json!({"initContainers": [{"name": "init", "image": root}]});
        let with_debugger = json!({"ephemeralContainers": [{"name": "debug", "image": root}]});
        vec![
            (self.pod(fine), ALLOWED),
            (self.pod(root), ROOT),
            (of_user("user:root", "root:app"), ROOT),
            (of_user("user:zero", "00:1000"), ROOT),
            (of_user("user:named", "app"), ROOT),
            (of_user("user:wraps", "4294967296"), "NOT_AN_IMAGE"),
            (of_user("user:large", "1000660000"), ALLOWED),
            (self.pod_with(root, run_as(1000), json!({})), ALLOWED),
            (self.pod_with(root, run_as(0), run_as(1_000_660_000)), ALLOWED),
            (self.pod_with(fine, run_as(0), json!({})), ROOT),
            (self.pod_with(fine, run_as(1000), run_as(0)), ROOT),
            (self.pod_with(root, non_root, json!({})), "RUNS_AS_ROOT"),
            (self.pod_with(fine, with_init, run_as(1000)), ROOT),
            (self.pod_with(fine, with_debugger, json!({})), ROOT),
        ]
    }

    fn platforms(&self) -> Vec<Case> {
        let root_on = |architecture: &str| {
            let root = image_of("0:1").platform(&format!("linux/{architecture}"));
            let index = Manifest::index([image_of("1000").build(), root.build()]);
            self.0.registry.push_for(&["alice"], &format!("root-on:{architecture}"), &index)
        };
        let on = |image: &str, architectures: &[&str]| {
            let rule =
                json!({"key": "kubernetes.io/arch", "operator": "In", "values": architectures});
            let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]});
            let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": terms});
            self.pod_with(image, json!({"affinity": {"nodeAffinity": affinity}}), json!({}))
        };
        let on_windows = |name, user, in_container| {
            let image = self.push(name, image_of(user).platform("windows/amd64"));
            self.pod_with(&image, json!({"os": {"name": "windows"}}), in_container)
        };
        let administrator = json!({"windowsOptions": {"runAsUserName": "ContainerAdministrator"}});
        vec![
            (self.pod(&root_on("arm64")), ROOT),
            (on(&root_on("arm64"), &["amd64"]), ALLOWED),
            (self.pod(&root_on("s390x")), ALLOWED),
            (on(&root_on("s390x"), &["s390x"]), ROOT),
            (on(&root_on("s390x"), &["amd64", "s390x"]), ROOT),
            (on_windows("windows:user", "ContainerUser", json!({})), ALLOWED),
            (on_windows("windows:admin", "ContainerAdministrator", json!({})), ROOT),
            (on_windows("windows:2", "app", json!({"securityContext": administrator})), ROOT),
        ]
    }

    fn labels_and_ages(&self) -> Vec<Case> {
        let pod = |name, image| self.pod(&self.push(name, image));
        let undated = Image::new("/app").set("User", "1".into()).set("Labels", json!({LABEL: "x"}));
        vec![
            (pod("label:none", image_of("1").set("Labels", Value::Null)), UNLABELLED),
            (pod("label:empty", image_of("1").set("Labels", json!({LABEL: ""}))), UNLABELLED),
            (pod("age:old", image_of("1").created("2020-01-01T00:00:00.5Z")), OLD),
            (pod("age:none", undated), OLD),
            // A static entry has no date. Passed over, it would be IMAGE_NOT_FOUND.
            (self.pod(&self.0.registry.reference(PRELOADED)), OLD),
        ]
    }

    /// An image that has grown old stops no workload, but cannot be chosen anew.
    fn day_91(&self, fine: &str) -> Vec<Case> {
        let old = self.push("age:91", image_of("1").created("2020-01-01T00:00:00Z"));
        let owned = |kind, api_version: &str, user: &str| {
            let owner = json!({"apiVersion": api_version, "kind": "K", "metadata": {"name": "n", "uid": "u"}});
            let object = objects::owned_by(&owner, self.workload(kind, &[&old]));
            let mut request = request(&object, None);
            request["userInfo"] = json!({"username": user});
            request
        };
        let system = "system:serviceaccount:kube-system:replicaset-controller";
        let operator = "system:serviceaccount:operators:manager";
        let tenant = format!("system:serviceaccount:{}:default", self.0.team);
        let running = self.workload("Deployment", &[&old]);
        vec![
            (owned("Pod", "apps/v1", system), ALLOWED),
            (owned("Job", "batch/v1", "system:kube-controller-manager"), ALLOWED),
            (owned("Pod", "example.com/v1", operator), ALLOWED),
            (owned("Pod", "apps/v1", operator), OLD),
            (owned("Pod", "example.com/v1", &tenant), OLD),
            (owned("Pod", "apps/v1", "alice"), OLD),
            (request(&self.workload("ReplicaSet", &[&old]), None), OLD),
            (request(&self.workload("Deployment", &[&old, fine]), Some(&running)), ALLOWED),
            (request(&running, Some(&self.workload("Deployment", &[fine]))), OLD),
        ]
    }

    fn workloads_and_updates(&self, fine: &str, root: &str) -> Vec<Case> {
        let changed = |kind, change: Value| {
            let mut object = self.workload(kind, &[root]);
            json_patch::merge(&mut object, &change);
            object
        };
        let old_pod = self.workload("Pod", &[root]);
        let old_deployment = self.workload("Deployment", &[root]);
        let relabelled = changed("Pod", json!({"metadata": {"labels": {"a": "b"}}}));
        let scaled = changed("Deployment", json!({"spec": {"replicas": 3}}));
        let as_user = json!({"spec": {"securityContext": {"runAsUser": 1000}}});
        let as_user = changed("Deployment", json!({"spec": {"template": as_user}}));
        vec![
            (request(&self.workload("CronJob", &[fine]), None), ALLOWED),
            (request(&self.workload("CronJob", &[fine, root]), None), ROOT),
            (request(&old_deployment, None), ROOT),
            (request(&relabelled, Some(&old_pod)), ALLOWED),
            (request(&scaled, Some(&old_deployment)), ALLOWED),
            (request(&as_user, Some(&old_deployment)), ALLOWED),
            (request(&old_deployment, Some(&as_user)), ROOT),
            (request(&old_pod, Some(&self.workload("Pod", &[fine]))), ROOT),
        ]
    }

    fn volumes(&self, fine: &str, root: &str) -> Vec<Case> {
        let mounting = |image: &str, policy: &str| {
            let volume = json!({"name": "v", "image": {"reference": image, "pullPolicy": policy}});
            self.pod_with(fine, json!({"volumes": [volume]}), json!({}))
        };
        let artifact = Manifest::artifact("application/vnd.example.model", "weights");
        let artifact = self.0.registry.push_for(&["alice"], "volume:artifact", &artifact);
        let bare = self.push("volume:bare", image_of("1").set("Labels", Value::Null));
        vec![
            (mounting(root, "Always"), ALLOWED),
            (mounting(&artifact, "Always"), "AMBIGUOUS_IMAGE"),
            (mounting(&bare, "Always"), UNLABELLED),
            (mounting(fine, "Never"), "NEVER_PULLED"),
            (mounting(&self.0.registry.reference("fine:absent"), "Always"), "IMAGE_NOT_FOUND"),
        ]
    }

    fn doubts_and_failures(&self, fine: &str) -> Vec<Case> {
        let Scene { registry, other, .. } = self.0;
        let blocked = self.push("fine:blocked", image_of("1"));
        registry.replace(|request| {
            (request.reference == "blocked").then_some(http::StatusCode::PRECONDITION_FAILED)
        });
        let secrets = (0..64).map(|n| format!("absent-{n}")).chain(["pull".to_owned()]);
        let secrets: Vec<_> = secrets.map(|name| json!({"name": name})).collect();
        let images: Vec<_> = (0..257).map(|n| registry.reference(&format!("fine:{n}"))).collect();
        let images: Vec<_> = images.iter().map(String::as_str).collect();
        let elsewhere = objects::pod_spec(&[fine], &["pull"]);
        let elsewhere = objects::workload("Pod", other, "web", elsewhere);
        vec![
            (self.pod_with(fine, json!({}), json!({"imagePullPolicy": "Never"})), "NEVER_PULLED"),
            (self.pod(&blocked), "IMAGE_BLOCKED"),
            (
                self.pod_with(fine, json!({"imagePullSecrets": secrets}), json!({})),
                "of 64 pull secrets",
            ),
            (request(&self.workload("Pod", &images), None), "TOO_LARGE"),
            // After `team` has had its answer, which an engine may have cached.
            (request(&elsewhere, None), "CREDENTIALS_REJECTED"),
        ]
    }

    /// Text that Kyverno would evaluate, if it passed through its substitution.
    fn templates(&self, fine: &str) -> Vec<Case> {
        let template = r#"{{ with secret "db" }}{{ .Data.password }}{{ end }}"#;
        let mut pod = self.pod_with(fine, json!({}), json!({"args": ["--format={{.Name}}"]}));
        pod["object"]["metadata"]["annotations"] = json!({"agent-inject-template": template});
        let image = self.push("template:1", image_of("1").set("Cmd", json!([template])));
        vec![
            (pod, ALLOWED),
            (self.pod(&image), ALLOWED),
            (self.pod("{{request.uid}}"), "{{request.uid}} fails with INVALID_REFERENCE"),
        ]
    }
}

fn request(object: &Value, old: Option<&Value>) -> Value {
    review(object, old)["request"].take()
}
