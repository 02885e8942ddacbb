//! What each kind of registry sends. Only names are taken from it: never a digest or a URL to follow.
//!
//! An event is only a hint, so wherever it may not name every tag that moved, it stands for its
//! whole repository.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

use crate::support::json::count_values;

/// Longer than any image's name. Each of an event's many names may repeat such a text.
const MAX_TEXT_BYTES: usize = 512;
/// Google's event within an event has three.
const MAX_INNER_VALUES: usize = 100;

/// `host/path:tag`, or `host/path` where any tag may have changed.
type Names = Vec<String>;

/// A kind of registry, and how to read its push events.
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
    value.as_str().filter(|text| (1..=MAX_TEXT_BYTES).contains(&text.len()))
}

/// The tag, or without one the whole repository.
fn changed(repository: &str, tag: &Value) -> Names {
    vec![text(tag).map_or_else(|| repository.to_owned(), |tag| format!("{repository}:{tag}"))]
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// It sends an event until it is taken, so one that cannot be read must not hold up its queue.
fn distribution(batch: &Value) -> Option<Names> {
    Some(batch["events"].as_array()?.iter().filter_map(distribution_event).flatten().collect())
}

fn distribution_event(event: &Value) -> Option<Names> {
    let target = &event["target"];
    let is_change = match text(&event["action"])? {
        "push" => text(&target["tag"]).is_some() || !is_blob(target),
        "delete" | "chart_push" | "chart_delete" => true,
        _ => false,
    };
    if !is_change {
        return Some(Names::new());
    }
    let repository =
        format!("{}/{}", text(&event["request"]["host"])?, text(&target["repository"])?);
    Some(changed(&repository, &target["tag"]))
}

fn is_blob(target: &Value) -> bool {
    target["mediaType"] == "application/octet-stream"
        || target["url"].as_str().is_some_and(|url| url.rsplit('/').nth(1) == Some("blobs"))
}

/// Harbor names one of an artifact's tags at most, and not always the one that moved. Each type has
/// a second name in the CloudEvents format.
fn harbor(event: &Value) -> Option<Names> {
    let data = event.get("event_data").unwrap_or(&event["data"]);
    match text(&event["type"])? {
        "PUSH_ARTIFACT" | "harbor.artifact.pushed" => harbor_artifact(data),
        "DELETE_ARTIFACT" | "harbor.artifact.deleted" => harbor_artifact(data),
        "REPLICATION" | "harbor.replication.status.changed" => {
            Some(harbor_replication(&data["replication"]).unwrap_or_default())
        }
        "TAG_RETENTION" | "harbor.tag_retention.finished" => {
            Some(harbor_retention(&data["retention"]).unwrap_or_default())
        }
        _ => Some(Names::new()),
    }
}

fn harbor_artifact(data: &Value) -> Option<Names> {
    let path = text(&data["repository"]["repo_full_name"])?;
    let name = |resource: &Value| {
        let (host, _) = text(&resource["resource_url"])?.split_once('/')?;
        Some(format!("{host}/{path}"))
    };
    data["resources"].as_array()?.iter().map(name).collect()
}

fn harbor_replication(replication: &Value) -> Option<Names> {
    let endpoint = text(&replication["dest_resource"]["endpoint"])?;
    let host = endpoint.split_once("://").map_or(endpoint, |(_, rest)| rest).split('/').next()?;
    // When it replicates outwards, Harbor gives each side the other's project.
    let sides = ["dest_resource", "src_resource"];
    let projects = sides.into_iter().filter_map(|side| text(&replication[side]["namespace"]));
    let mut names: Names = projects
        .flat_map(|project| harbor_names(host, project, &replication["successful_artifact"]))
        .collect();
    names.dedup();
    Some(names)
}

fn harbor_retention(retention: &Value) -> Option<Names> {
    let host = text(&retention["harbor_hostname"])?;
    Some(harbor_names(host, text(&retention["project_name"])?, &retention["deleted_artifact"]))
}

/// `name_tag` is such as `app:v1`, or `app [3 item(s) in total]`.
fn harbor_names(host: &str, project: &str, artifacts: &Value) -> Names {
    items(artifacts)
        .filter_map(|artifact| text(&artifact["name_tag"])?.split([':', ' ']).next())
        .map(|name| format!("{host}/{project}/{name}"))
        .collect()
}

fn docker_hub(event: &Value) -> Option<Names> {
    let repository = format!("docker.io/{}", text(&event["repository"]["repo_name"])?);
    Some(changed(&repository, &event["push_data"]["tag"]))
}

/// An event does not state its kind. Those of builds and mirrors have no `updated_tags`.
fn quay(event: &Value) -> Option<Names> {
    let repository = text(&event["docker_url"])?;
    if event.get("vulnerability").is_some() {
        return Some(Names::new());
    }
    let tags: Names =
        items(&event["updated_tags"]).flat_map(|tag| changed(repository, tag)).collect();
    Some(if tags.is_empty() { vec![repository.to_owned()] } else { tags })
}

/// A version may have many tags, and an event has room for one.
fn github(event: &Value) -> Option<Names> {
    let Some(package) = event.get("package").or(event.get("registry_package")) else {
        // A ping, or another kind of event that the hook subscribes to.
        return event.get("sender").or(event.get("zen")).map(|_| Names::new());
    };
    if !text(&package["package_type"])?.eq_ignore_ascii_case("container") {
        return Some(Names::new());
    }
    let (owner, name) = (text(&package["owner"]["login"])?, text(&package["name"])?);
    Some(vec![format!("ghcr.io/{owner}/{name}").to_lowercase()])
}

fn google(push: &Value) -> Option<Names> {
    let data = STANDARD.decode(push["message"]["data"].as_str()?).ok()?;
    if count_values(&data) > MAX_INNER_VALUES {
        return None;
    }
    let event: Value = serde_json::from_slice(&data).ok()?;
    Some(match (text(&event["action"])?, text(&event["tag"]), text(&event["digest"])) {
        ("INSERT", Some(tagged), _) | (_, Some(tagged), None) => vec![tagged.to_owned()],
        (_, _, Some(image)) => vec![image.split('@').next()?.to_owned()],
        (_, None, None) => Names::new(),
    })
}

/// Each `ECR … Action` changes a repository: an image's, a referrer's, a replication or a
/// pull-through cache's. Scans are not called actions.
fn ecr(event: &Value) -> Option<Names> {
    let detail = &event["detail"];
    let kind = text(&event["detail-type"])?;
    let is_synced = detail["sync-status"] == "SUCCESS";
    let has_succeeded = is_synced || detail["result"] == "SUCCESS";
    if !(kind.starts_with("ECR ") && kind.ends_with(" Action") && has_succeeded) {
        return Some(Names::new());
    }
    let (account, region) = (text(&event["account"])?, text(&event["region"])?);
    let country = if region.starts_with("cn-") { ".cn" } else { "" };
    let path = text(&detail["repository-name"])?;
    let repository = format!("{account}.dkr.ecr.{region}.amazonaws.com{country}/{path}");
    // An image that is replicated, deleted or archived may have more tags than the one named.
    if is_synced || detail["action-type"] == "PUSH" {
        Some(changed(&repository, &detail["image-tag"]))
    } else {
        Some(vec![repository])
    }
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
        let mut blob = event("push", "");
        blob["target"]["url"] = json!("https://r.test:5000/v2/team/app/blobs/sha256:0");
        let events = [
            event("pull", "v0"),
            json!({"action": "push", "target": {"mediaType": "application/octet-stream"}}),
            blob,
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
        check("acr", event("push", ""), &["r.test:5000/team/app"]);
        check("acr", json!({"action": "ping"}), &[]);
    }

    #[test]
    fn harbor_names_the_whole_repository_in_either_format() {
        let event = |kind: &str, tag: &str| {
            let resources = json!([{"tag": tag, "resource_url": "r.test/team/app@sha256:0"}]);
            let data =
                json!({"resources": resources, "repository": {"repo_full_name": "team/app"}});
            json!({"type": kind, "event_data": data})
        };
        check("harbor", event("PUSH_ARTIFACT", "v1"), &["r.test/team/app"]);
        check("harbor", event("PUSH_ARTIFACT", "sha256:0"), &["r.test/team/app"]);
        check("harbor", event("DELETE_ARTIFACT", "v1"), &["r.test/team/app"]);
        check("harbor", event("PULL_ARTIFACT", "v1"), &[]);
        let data = &event("", "v1")["event_data"];
        check(
            "harbor",
            json!({"type": "harbor.artifact.pushed", "data": data}),
            &["r.test/team/app"],
        );
        check("harbor", json!({"type": "harbor.artifact.pulled", "data": data}), &[]);
    }

    #[test]
    fn harbor_names_what_replication_and_retention_changed() {
        let replication = |outcome: &str| {
            let replication = json!({
                "src_resource": {"endpoint": "https://origin.test", "namespace": "team"},
                "dest_resource": {"endpoint": "https://r.test:8443/", "namespace": "team"},
                outcome: [{"name_tag": "app [2 item(s) in total]"}],
            });
            json!({"type": "REPLICATION", "event_data": {"replication": replication}})
        };
        check("harbor", replication("successful_artifact"), &["r.test:8443/team/app"]);
        check("harbor", replication("failed_artifact"), &[]);

        let deleted = json!([{"name_tag": "app:v1"}]);
        let retention = json!({"harbor_hostname": "r.test", "project_name": "team", "deleted_artifact": deleted});
        let event = json!({"type": "TAG_RETENTION", "event_data": {"retention": retention}});
        check("harbor", event, &["r.test/team/app"]);
    }

    #[test]
    fn docker_hub_quay_and_github_name_their_tags_or_else_the_repository() {
        let hub = json!({"repository": {"repo_name": "team/app"}, "push_data": {"tag": "v1"}});
        check("dockerhub", hub, &["docker.io/team/app:v1"]);
        let quay = json!({"docker_url": "r.test/team/app", "updated_tags": ["v1", "latest"]});
        check("quay", quay, &["r.test/team/app:v1", "r.test/team/app:latest"]);
        check(
            "dockerhub",
            json!({"repository": {"repo_name": "team/app"}}),
            &["docker.io/team/app"],
        );
        let quay =
            |field: &str, value: Value| json!({"docker_url": "r.test/team/app", field: value});
        check("quay", quay("updated_tags", json!({"v1": "0"})), &["r.test/team/app"]);
        check("quay", quay("docker_tags", json!(["v1"])), &["r.test/team/app"]);
        check("quay", quay("message", json!("mirrored")), &["r.test/team/app"]);
        check("quay", quay("vulnerability", json!({})), &[]);

        let package = |kind: &str, tag: &str| {
            let version = json!({"container_metadata": {"tag": {"name": tag}}});
            json!({"name": "App", "owner": {"login": "Team"}, "package_type": kind, "package_version": version})
        };
        check("github", json!({"package": package("CONTAINER", "V1")}), &["ghcr.io/team/app"]);
        check(
            "github",
            json!({"registry_package": package("container", "v1")}),
            &["ghcr.io/team/app"],
        );
        check("github", json!({"package": package("container", "")}), &["ghcr.io/team/app"]);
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
        check("google", pubsub(json!({"action": "INSERT", "digest": digest})), &["r.test/p/app"]);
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

        let other = |kind: &str, mut detail: Value| {
            detail["repository-name"] = json!("app");
            json!({"detail-type": kind, "account": "1", "region": "r", "detail": detail})
        };
        let whole = ["1.dkr.ecr.r.amazonaws.com/app"];
        let done =
            |action: &str| json!({"action-type": action, "result": "SUCCESS", "image-tag": "v1"});
        check("ecr", other("ECR Image Action", done("DELETE")), &whole);
        check("ecr", other("ECR Replication Action", done("REPLICATE")), &whole);
        check("ecr", other("ECR Referrer Action", done("UPDATE_STORAGE_CLASS")), &whole);
        let synced =
            |status: &str| other("ECR Pull Through Cache Action", json!({"sync-status": status}));
        check("ecr", synced("SUCCESS"), &whole);
        check("ecr", synced("FAILED"), &[]);
        check("ecr", other("ECR Image Scan", json!({"scan-status": "COMPLETE"})), &[]);
    }

    #[test]
    fn no_sender_takes_a_stranger_for_its_own() {
        assert!(SENDERS.iter().all(|sender| sender.names(&json!({"hello": 1})).is_none()));
    }
}
