//! Kubelet plugins with `tokenAttributes`.

use serde_json::{Value, json};
use tonic::Code;

use super::{Scene, as_account, explained};
use crate::{
    stand_ins::{Internet, Plugins, answer, assert_mentions},
    support::*,
};

const HOST: &str = "registry.example";
const IMAGE: &str = "registry.example/app:1";

fn attributes(changes: Value) -> Value {
    let mut attributes = json!({
        "serviceAccountTokenAudience": HOST,
        "cacheType": "ServiceAccount",
        "requireServiceAccount": true,
    });
    attributes.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    attributes
}

/// A plugin called `plugin`, whose one answer for all registries reads [`IMAGE`].
fn plugin(internet: &Internet, changes: Value) -> (Registry, Plugins) {
    let (registry, mut plugins) = (internet.registry(HOST), Plugins::new());
    registry.push_for(&["pod"], "app:1", &Manifest::image("/app"));
    let mut response = answer(HOST, "pod");
    response["cacheKeyType"] = "Global".into();
    plugins.add("plugin", HOST, &response)["tokenAttributes"] = attributes(changes);
    (registry, plugins)
}

#[tokio::test]
async fn a_plugin_runs_once_for_each_account_with_its_token_and_the_listed_annotations() {
    let Some(scene) = Scene::new().await else { return };
    let keys = json!({
        "requiredServiceAccountAnnotationKeys": ["example.test/role"],
        "optionalServiceAccountAnnotationKeys": ["example.test/tier"],
    });
    let (team, (_registry, plugins)) = (&scene.team, plugin(&scene.internet, keys));
    let both = json!({"example.test/role": "reader", "example.test/tier": "gold"});
    let mut unlisted = both.clone();
    unlisted["example.test/owner"] = "payments".into();
    scene.annotate(team, "full", unlisted).await;
    scene.annotate(team, "empty", json!({"example.test/role": ""})).await;
    scene.annotate(team, "partial", json!({"example.test/tier": "gold"})).await;
    let daemon = plugins.attach(scene.daemon()).start().await;

    for name in ["full", "empty", "full", "empty"] {
        let answer = daemon.fresh_config(IMAGE, &as_account(team, name)).await.unwrap();
        assert_eq!(answer.credential().service_account, format!("{team}/{name}"));
    }
    let said = daemon.config(IMAGE, &as_account(team, "partial")).await.is_refused();
    assert_mentions(&said, &["plugin is not tried", "has no annotation example.test/role"]);
    daemon.config(IMAGE, &anonymous()).await.is_refused();
    assert_mentions(
        &explained(&daemon, IMAGE, &as_account(team, "full")).await,
        &["bound to no pod"],
    );

    let seen = plugins.requests("plugin").into_iter().map(|request| {
        let token = request["serviceAccountToken"].as_str().unwrap();
        assert!(!daemon.process.output().contains(token));
        json!([scene.verifier.claims(token, HOST)["sub"], request["serviceAccountAnnotations"]])
    });
    let expected = [
        json!([scene.subject("full"), both]),
        json!([scene.subject("empty"), {"example.test/role": ""}]),
    ];
    assert_eq!(Vec::from_iter(seen), expected);
}

#[tokio::test]
async fn a_plugin_that_does_not_require_an_account_still_never_runs_without_a_pods_token() {
    let Some(scene) = Scene::without_the_right_to_tokens().await else { return };
    let (_registry, plugins) = plugin(&scene.internet, json!({"requireServiceAccount": false}));
    let daemon = plugins.attach(scene.daemon()).start().await;
    daemon.config(IMAGE, &anonymous()).await.unwrap();

    let answer = daemon.config(IMAGE, &as_account(&scene.team, "default")).await;
    let said = answer.fails_with(Code::Unavailable, "PROVIDER_FAILED");
    assert_mentions(&said, &["create on serviceaccounts/token", &scene.team]);
    daemon.config(IMAGE, &as_account(&scene.team, "absent")).await.is_refused();
    let [request] = &plugins.requests("plugin")[..] else { panic!("it ran for a pod") };
    assert_eq!(request.get("serviceAccountToken"), None);
}

#[tokio::test]
async fn the_token_may_be_the_password_only_with_the_cache_type_token() {
    let Some(scene) = Scene::new().await else { return };
    for cache_type in ["ServiceAccount", "Token"] {
        let (registry, mut plugins) = (scene.internet.registry(HOST), Plugins::new());
        registry.push_for(&["pod"], "app:1", &Manifest::image("/app"));
        let response = answer(HOST, "pod").to_string().replace(&password("pod"), "'$token'");
        let script = format!(
            r#"token=$(sed 's/.*"serviceAccountToken":"\([^"]*\)".*/\1/' "$0.requests" | tail -n 1); echo '{response}'"#
        );
        plugins.script("plugin", HOST, &script)["tokenAttributes"] =
            attributes(json!({"cacheType": cache_type}));
        let daemon = plugins.attach(scene.daemon()).args(&["--negative-ttl=0s"]).start().await;
        let ask = async || daemon.config(IMAGE, &as_account(&scene.team, "default")).await;

        let first = ask().await;
        if cache_type == "Token" {
            let request = plugins.requests("plugin").remove(0);
            registry.set_password("pod", request["serviceAccountToken"].as_str().unwrap());
            assert_eq!(ask().await.unwrap().credential().kind, "plugin");
        } else {
            assert_mentions(
                &first.fails_with(Code::Unavailable, "PROVIDER_FAILED"),
                &["cacheType: Token"],
            );
            assert_eq!(registry.count(|request| request.user.is_some()), 0);
        }
    }
}

#[tokio::test]
async fn a_plugin_can_be_limited_to_namespaces() {
    let Some(scene) = Scene::new().await else { return };
    let (_registry, plugins) = plugin(&scene.internet, json!({}));
    let limit = format!("--source-namespace=plugin={}", scene.team);
    let daemon = plugins.attach(scene.daemon()).args(&[&limit]).start().await;
    daemon.config(IMAGE, &as_account(&scene.team, "default")).await.unwrap();
    daemon.config(IMAGE, &as_account(&scene.other, "default")).await.is_refused();
    assert_eq!(scene.token_requests(), 1);
}

#[tokio::test]
async fn without_the_flag_such_a_plugin_is_skipped_and_the_log_and_explain_say_why() {
    let internet = Internet::start().await;
    for is_required in [true, false] {
        let (_registry, plugins) = plugin(&internet, json!({"requireServiceAccount": is_required}));
        let daemon = plugins.attach(internet.daemon()).start().await;
        let warning = daemon.logged("--service-account-tokens").await;
        assert_eq!([&warning["level"], &warning["plugin"]], ["WARN", "plugin"]);
        daemon.config(IMAGE, &anonymous()).await.is_refused();
        let why = explained(&daemon, IMAGE, &anonymous()).await;
        assert_mentions(&why, &["plugin is not tried", "--service-account-tokens"]);
        assert!(plugins.requests("plugin").is_empty());
    }
}

#[tokio::test]
async fn bad_attributes_and_the_api_servers_own_audience_are_reported_at_start() {
    let Some(scene) = Scene::without_the_right_to_tokens().await else { return };
    let (required, optional) =
        ("requiredServiceAccountAnnotationKeys", "optionalServiceAccountAnnotationKeys");
    let faults = [
        (json!({"serviceAccountTokenAudience": ""}), "serviceAccountTokenAudience is empty"),
        (
            json!({"serviceAccountTokenAudience": "https://cluster.test"}),
            "serviceAccountTokenAudience is the API server's",
        ),
        (json!({"cacheType": null}), "cacheType must be"),
        (json!({"requireServiceAccount": false, required: ["a"]}), required),
        (json!({required: ["a"], optional: ["a"]}), "the annotation key a is listed twice"),
        (json!({optional: ["a/b/c"]}), "\"a/b/c\" is not an annotation key"),
    ];
    let mut plugins = Plugins::new();
    for (n, (changes, _)) in faults.iter().enumerate() {
        plugins.script(&format!("p{n}"), HOST, "")["tokenAttributes"] = attributes(changes.clone());
    }
    let old = plugins.script("old", HOST, "");
    old["tokenAttributes"] = attributes(json!({}));
    old["apiVersion"] = "credentialprovider.kubelet.k8s.io/v1beta1".into();

    let said = plugins.attach(scene.daemon()).is_rejected().await.replace("\\\"", "\"");
    for (n, (_, problem)) in faults.iter().enumerate() {
        assert_mentions(&said, &[&format!("p{n}: tokenAttributes: {problem}")]);
    }
    assert_mentions(&said, &["old: tokenAttributes: they need apiVersion"]);
    let said = Daemon::builder().args(&["--service-account-tokens"]).is_rejected().await;
    assert_mentions(&said, &["--service-account-tokens", "no cluster"]);
}
