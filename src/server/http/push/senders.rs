//! What each kind of registry sends. Only names are taken from it: never a digest or a URL to follow.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

/// `host/path:tag`, or `host/path` where any tag may have changed.
type Names = Vec<String>;

#[derive(Clone, Copy)]
pub struct Sender {
    pub name: &'static str,
    read: fn(&Value) -> Option<Names>,
}

const SENDERS: [Sender; 8] = [
    Sender { name: "distribution", read: distribution },
    Sender { name: "harbor", read: harbor },
    Sender { name: "dockerhub", read: docker_hub },
    Sender { name: "quay", read: quay },
    Sender { name: "github", read: github },
    Sender { name: "acr", read: distribution_event },
    Sender { name: "google", read: google },
    Sender { name: "ecr", read: ecr },
];

impl Sender {
    pub fn named(name: &str) -> Result<Self, String> {
        SENDERS.into_iter().find(|sender| sender.name == name).ok_or_else(|| {
            format!("KIND in /push/KIND is one of {}", SENDERS.map(|sender| sender.name).join(", "))
        })
    }

    /// `None` if the event is not this sender's. Pulls, scans and pings name nothing.
    pub fn names(self, event: &Value) -> Option<Names> {
        (self.read)(event)
    }
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// An untagged push moves no tag, while an untagged delete may remove any.
fn changed(repository: &str, tag: &Value, is_delete: bool) -> Names {
    match text(tag) {
        Some(tag) => vec![format!("{repository}:{tag}")],
        None => Vec::from_iter(is_delete.then(|| repository.to_owned())),
    }
}

/// It sends an event until it is taken, so one that cannot be read must not hold up its queue.
fn distribution(batch: &Value) -> Option<Names> {
    Some(batch["events"].as_array()?.iter().filter_map(distribution_event).flatten().collect())
}

fn distribution_event(event: &Value) -> Option<Names> {
    let (action, target) = (text(&event["action"])?, &event["target"]);
    if !matches!(action, "push" | "delete" | "chart_push" | "chart_delete") {
        return Some(Names::new());
    }
    let repository =
        format!("{}/{}", text(&event["request"]["host"])?, text(&target["repository"])?);
    Some(changed(&repository, &target["tag"], action == "delete"))
}

fn harbor(event: &Value) -> Option<Names> {
    let (kind, data) = (text(&event["type"])?, &event["event_data"]);
    if !matches!(kind, "PUSH_ARTIFACT" | "DELETE_ARTIFACT") {
        return Some(Names::new());
    }
    let path = text(&data["repository"]["repo_full_name"])?;
    let mut names = Names::new();
    for resource in data["resources"].as_array()? {
        let (host, _) = text(&resource["resource_url"])?.split_once('/')?;
        // A deleted artifact takes all of its tags along, and Harbor names one at most.
        let is_delete = kind == "DELETE_ARTIFACT";
        let is_tag = !is_delete && text(&resource["tag"]).is_some_and(|tag| !tag.contains(':'));
        let tag = if is_tag { &resource["tag"] } else { &Value::Null };
        names.extend(changed(&format!("{host}/{path}"), tag, is_delete));
    }
    Some(names)
}

fn docker_hub(event: &Value) -> Option<Names> {
    let repository = format!("docker.io/{}", text(&event["repository"]["repo_name"])?);
    Some(changed(&repository, &event["push_data"]["tag"], false))
}

fn quay(event: &Value) -> Option<Names> {
    let repository = text(&event["docker_url"])?;
    let tags = event["updated_tags"].as_array().into_iter().flatten();
    Some(tags.flat_map(|tag| changed(repository, tag, false)).collect())
}

fn github(event: &Value) -> Option<Names> {
    let Some(package) = event.get("package").or(event.get("registry_package")) else {
        // A ping, or another kind of event that the hook subscribes to.
        return event.get("sender").or(event.get("zen")).map(|_| Names::new());
    };
    if !text(&package["package_type"])?.eq_ignore_ascii_case("container") {
        return Some(Names::new());
    }
    let (owner, name) = (text(&package["owner"]["login"])?, text(&package["name"])?);
    let tag = &package["package_version"]["container_metadata"]["tag"]["name"];
    Some(changed(&format!("ghcr.io/{owner}/{name}").to_lowercase(), tag, false))
}

fn google(push: &Value) -> Option<Names> {
    let data = STANDARD.decode(text(&push["message"]["data"])?).ok()?;
    let event: Value = serde_json::from_slice(&data).ok()?;
    Some(match (text(&event["action"])?, text(&event["tag"]), text(&event["digest"])) {
        (_, Some(tagged), _) => vec![tagged.to_owned()],
        ("DELETE", None, Some(image)) => vec![image.split('@').next()?.to_owned()],
        _ => Names::new(),
    })
}

fn ecr(event: &Value) -> Option<Names> {
    let detail = &event["detail"];
    if text(&event["detail-type"])? != "ECR Image Action" || detail["result"] != "SUCCESS" {
        return Some(Names::new());
    }
    let (account, region) = (text(&event["account"])?, text(&event["region"])?);
    let country = if region.starts_with("cn-") { ".cn" } else { "" };
    let path = text(&detail["repository-name"])?;
    let repository = format!("{account}.dkr.ecr.{region}.amazonaws.com{country}/{path}");
    Some(changed(&repository, &detail["image-tag"], detail["action-type"] == "DELETE"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[track_caller]
    fn check(kind: &str, event: Value, expected: &[&str]) {
        assert_eq!(Sender::named(kind).unwrap().names(&event).unwrap(), expected);
    }

    #[test]
    fn distribution_and_acr_name_tags_and_deletions_but_no_pull_or_blob() {
        let event = |action: &str, tag: &str| {
            let target = json!({"repository": "team/app", "tag": tag, "digest": "sha256:0"});
            json!({"action": action, "target": target, "request": {"host": "r.test:5000"}})
        };
        let events = [
            event("pull", "v0"),
            event("push", ""),
            json!(1),
            event("push", "v1"),
            event("delete", ""),
        ];
        check(
            "distribution",
            json!({"events": events}),
            &["r.test:5000/team/app:v1", "r.test:5000/team/app"],
        );
        check("acr", event("push", "v1"), &["r.test:5000/team/app:v1"]);
        check("acr", json!({"action": "ping"}), &[]);
    }

    #[test]
    fn harbor_has_its_host_only_in_the_resources() {
        let event = |kind: &str, tag: &str| {
            let resources = json!([{"tag": tag, "resource_url": "r.test/team/app@sha256:0"}]);
            let data =
                json!({"resources": resources, "repository": {"repo_full_name": "team/app"}});
            json!({"type": kind, "event_data": data})
        };
        check("harbor", event("PUSH_ARTIFACT", "v1"), &["r.test/team/app:v1"]);
        check("harbor", event("PUSH_ARTIFACT", "sha256:0"), &[]);
        check("harbor", event("DELETE_ARTIFACT", "v1"), &["r.test/team/app"]);
        check("harbor", event("PULL_ARTIFACT", "v1"), &[]);
    }

    #[test]
    fn docker_hub_quay_and_github_name_their_tags() {
        let hub = json!({"repository": {"repo_name": "team/app"}, "push_data": {"tag": "v1"}});
        check("dockerhub", hub, &["docker.io/team/app:v1"]);
        let quay = json!({"docker_url": "r.test/team/app", "updated_tags": ["v1", "latest"]});
        check("quay", quay, &["r.test/team/app:v1", "r.test/team/app:latest"]);

        let package = |kind: &str, tag: &str| {
            let version = json!({"container_metadata": {"tag": {"name": tag}}});
            json!({"name": "App", "owner": {"login": "Team"}, "package_type": kind, "package_version": version})
        };
        check("github", json!({"package": package("CONTAINER", "V1")}), &["ghcr.io/team/app:V1"]);
        check(
            "github",
            json!({"registry_package": package("container", "v1")}),
            &["ghcr.io/team/app:v1"],
        );
        check("github", json!({"package": package("container", "")}), &[]);
        check("github", json!({"package": package("npm", "v1")}), &[]);
        check("github", json!({"zen": "ping"}), &[]);
    }

    #[test]
    fn google_and_ecr_name_tags_and_deletions() {
        let pubsub = |data: Value| json!({"message": {"data": STANDARD.encode(data.to_string())}});
        let digest = "r.test/p/app@sha256:0";
        check(
            "google",
            pubsub(json!({"action": "INSERT", "tag": "r.test/p/app:v1"})),
            &["r.test/p/app:v1"],
        );
        check("google", pubsub(json!({"action": "INSERT", "digest": digest})), &[]);
        check("google", pubsub(json!({"action": "DELETE", "digest": digest})), &["r.test/p/app"]);

        let event = |region: &str, action: &str, result: &str, tag: &str| {
            let detail = json!({"action-type": action, "result": result, "repository-name": "app", "image-tag": tag});
            json!({"detail-type": "ECR Image Action", "account": "1", "region": region, "detail": detail})
        };
        check(
            "ecr",
            event("eu-west-1", "PUSH", "SUCCESS", "v1"),
            &["1.dkr.ecr.eu-west-1.amazonaws.com/app:v1"],
        );
        check(
            "ecr",
            event("cn-north-1", "DELETE", "SUCCESS", ""),
            &["1.dkr.ecr.cn-north-1.amazonaws.com.cn/app"],
        );
        check("ecr", event("eu-west-1", "PUSH", "FAILURE", "v1"), &[]);
    }

    #[test]
    fn no_sender_takes_a_stranger_for_its_own() {
        assert!(SENDERS.iter().all(|sender| sender.names(&json!({"hello": 1})).is_none()));
    }
}
