//! ServiceAccounts with tokens, and the roles that the manual documents.

use serde_json::{Value, json};

use super::{
    super::{Daemon, DaemonBuilder, until},
    Cluster, objects, unique,
};

#[derive(Clone, Copy)]
pub struct Rule {
    pub group: &'static str,
    pub resources: &'static [&'static str],
    pub verbs: &'static [&'static str],
}

const WATCH: &[&str] = &["list", "watch"];

/// All that a daemon with `--no-watch` needs.
pub const READ_SECRETS: Rule =
    Rule { group: "", resources: &["secrets", "serviceaccounts"], verbs: &["get"] };
pub const WATCH_SECRETS: Rule = Rule { group: "", resources: &["secrets"], verbs: WATCH };
pub const WATCH_CORE: Rule =
    Rule { group: "", resources: &["pods", "serviceaccounts"], verbs: WATCH };
pub const WATCH_APPS: Rule = Rule {
    group: "apps",
    resources: &["deployments", "statefulsets", "daemonsets", "replicasets"],
    verbs: WATCH,
};
pub const WATCH_BATCH: Rule =
    Rule { group: "batch", resources: &["jobs", "cronjobs"], verbs: WATCH };

/// Cluster-wide.
pub const WATCH_NODES: [Rule; 2] = [
    Rule { group: "", resources: &["nodes"], verbs: WATCH },
    Rule { group: "node.k8s.io", resources: &["runtimeclasses"], verbs: WATCH },
];

pub const REQUEST_TOKENS: Rule =
    Rule { group: "", resources: &["serviceaccounts/token"], verbs: &["create"] };

/// What caller authentication needs, cluster-wide.
pub const REVIEW_CALLERS: [Rule; 2] = [
    Rule { group: "authentication.k8s.io", resources: &["tokenreviews"], verbs: &["create"] },
    Rule {
        group: "authorization.k8s.io",
        resources: &["subjectaccessreviews"],
        verbs: &["create"],
    },
];

pub const GET_IMAGES: Rule = Rule { group: "imgmeta", resources: &["images"], verbs: &["get"] };
pub const INVALIDATE_IMAGES: Rule = Rule { verbs: &["invalidate"], ..GET_IMAGES };
pub const READ_BINDINGS: Rule = Rule { group: "imgmeta", resources: &["bindings"], verbs: WATCH };

/// What a daemon needs with its default settings.
pub fn default_rules() -> Vec<Rule> {
    vec![READ_SECRETS, WATCH_CORE, WATCH_APPS, WATCH_BATCH]
}

/// A ServiceAccount in a namespace of its own.
pub struct Account {
    pub namespace: String,
    pub name: String,
    /// Accepted by the API server.
    pub token: String,
    /// A file that holds `token`, the server's address and its CA.
    pub kubeconfig: String,
    /// The namespaces that its roles cover; empty for all.
    scope: Vec<String>,
}

impl Account {
    pub fn user(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.name)
    }

    /// A daemon that runs as this account and serves the namespaces of its roles.
    pub fn daemon(&self) -> DaemonBuilder {
        let daemon = Daemon::builder().args(&["--kubeconfig", &self.kubeconfig]);
        self.scope.iter().fold(daemon, |daemon, namespace| daemon.args(&["--namespace", namespace]))
    }
}

impl Cluster {
    /// A new account with `rules` in each of `namespaces`, or cluster-wide if there are none.
    pub async fn account(&self, namespaces: &[&str], rules: &[Rule]) -> Account {
        let (namespace, name) = (self.namespace("system").await, "account".to_owned());
        self.service_account(&namespace, &name, &[]).await;
        let token = self.token(&namespace, &name, &[]).await;
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "clusters": [{
                "name": "test",
                "cluster": {"server": self.plane.url(), "certificate-authority": self.ca().file},
            }],
        });
        let kubeconfig = self.plane.folder.write(&unique("kubeconfig"), kubeconfig.to_string());
        let scope = namespaces.iter().map(|namespace| namespace.to_string()).collect();
        let account = Account { namespace, name, token, kubeconfig, scope };
        for namespace in if namespaces.is_empty() { &[""] } else { namespaces } {
            self.grant(&account.user(), namespace, rules).await;
        }
        account
    }

    /// A ServiceAccount token. With no audience, it is one for the API server itself.
    pub async fn token(&self, namespace: &str, name: &str, audiences: &[&str]) -> String {
        let path = objects::path(&objects::object("ServiceAccount", namespace, name)) + "/token";
        let issued = self.post(&path, &json!({"spec": {"audiences": audiences}})).await;
        issued["status"]["token"].as_str().unwrap().to_owned()
    }

    /// Gives `user` these rules in `namespace`, or cluster-wide if it is empty, and waits until
    /// they are in force. Returns the name of the role and of its binding.
    pub async fn grant(&self, user: &str, namespace: &str, rules: &[Rule]) -> String {
        self.bind("User", user, namespace, rules).await
    }

    pub async fn grant_group(&self, group: &str, namespace: &str, rules: &[Rule]) -> String {
        self.bind("Group", group, namespace, rules).await
    }

    async fn bind(&self, kind: &str, subject: &str, namespace: &str, rules: &[Rule]) -> String {
        let (name, role_kind) =
            (unique("role"), if namespace.is_empty() { "ClusterRole" } else { "Role" });
        let rule =
            |r: &Rule| json!({"apiGroups": [r.group], "resources": r.resources, "verbs": r.verbs});
        let mut role = objects::object(role_kind, namespace, &name);
        role["rules"] = rules.iter().map(rule).collect::<Value>();
        self.apply(&role).await;
        let mut binding = objects::object(&format!("{role_kind}Binding"), namespace, &name);
        binding["roleRef"] = json!({"kind": role_kind, "name": name});
        binding["subjects"] = json!([{"kind": kind, "name": subject}]);
        self.apply(&binding).await;

        if let Some(Rule { group, resources, verbs }) = rules.first() {
            let (resource, subresource) =
                resources[0].split_once('/').unwrap_or((resources[0], ""));
            let attributes = json!({
                "namespace": namespace, "group": group, "verb": verbs[0],
                "resource": resource, "subresource": subresource,
            });
            let groups = if kind == "Group" { vec![subject] } else { vec![] };
            let spec = json!({"user": subject, "groups": groups, "resourceAttributes": attributes});
            until("a role to take effect", async || {
                let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
                self.post(path, &json!({"spec": spec})).await["status"]["allowed"] == true
            })
            .await;
        }
        name
    }
}
