//! The kubelet's credential plugins.

use rustix::process::{Pid, test_kill_process};
use serde_json::json;
use tonic::Code;

use crate::{
    stand_ins::{Internet, Plugins, answer, assert_mentions},
    support::{api::CacheStatus, *},
};

const HOST: &str = "a.registry.example";
const PATTERN: &str = "*.registry.example";
const IMAGE: &str = "a.registry.example/app:1";

/// A registry where only `node` may read [`IMAGE`].
async fn setting() -> (Internet, Registry, Plugins) {
    let internet = Internet::start().await;
    let registry = internet.registry(HOST);
    registry.push_for(&["node"], "app:1", &Manifest::image("/app"));
    (internet, registry, Plugins::new())
}

#[tokio::test]
async fn an_image_readable_only_through_a_plugin_is_read_after_the_pods_own_login() {
    let (internet, registry, mut plugins) = setting().await;
    plugins.add("plugin", PATTERN, &answer(PATTERN, "node"));
    let daemon = plugins.attach(internet.daemon()).start().await;

    registry.allow("alice", "app");
    let own = daemon.config(IMAGE, &registry.login("alice")).await.unwrap();
    assert_eq!((&*own.credential().kind, plugins.requests("plugin").len()), ("inline", 0));

    let lent = daemon.config(IMAGE, &registry.login("mallory")).await.unwrap();
    assert_eq!((&*lent.credential().kind, &*lent.entrypoint()), ("plugin", "/app"));
    let request = json!({
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "kind": "CredentialProviderRequest",
        "image": "a.registry.example/app",
    });
    assert_eq!(plugins.requests("plugin"), [request]);
}

#[tokio::test]
async fn a_nodes_folder_of_yaml_and_json_works_unchanged() {
    let (internet, _registry, plugins) = setting().await;
    let mut beta = answer(HOST, "node");
    beta["apiVersion"] = "credentialprovider.kubelet.k8s.io/v1beta1".into();
    let expected = "get --v=2|with space|inherited";
    let script = format!(r#"[ "$*|$OWN|$INHERITED" = '{expected}' ] && echo '{beta}'"#);
    plugins.folder.script("second", &script);
    plugins.folder.script("first", "touch \"$0.ran\"; exit 1");
    plugins.folder.write(
        "conf.d/20-second.yaml",
        "apiVersion: kubelet.config.k8s.io/v1beta1
kind: CredentialProviderConfig
providers:
  - name: second
    apiVersion: credentialprovider.kubelet.k8s.io/v1beta1
    matchImages: [\"*.registry.example\"]
    defaultCacheDuration: 12h0m0s
    args: [get, --v=2]
    env:
      - name: OWN
        value: with space
",
    );
    let first = json!({
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": [{
            "name": "first",
            "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
            "matchImages": [HOST],
            "defaultCacheDuration": "0s",
            "args": null,
        }],
    });
    plugins.folder.write("conf.d/10-first.json", format!("{first:#}").replace("  ", "\t"));
    plugins.folder.write("conf.d/README", "not a config");

    let daemon = plugins.attach_with(&plugins.folder.path("conf.d"), internet.daemon());
    let daemon = daemon.env("INHERITED", "inherited").start().await;
    assert_eq!(daemon.config(IMAGE, &anonymous()).await.unwrap().credential().kind, "second");
    assert!(std::fs::exists(plugins.folder.path("first.ran")).unwrap());
}

#[tokio::test]
async fn the_cache_key_type_and_duration_decide_how_often_a_plugin_runs() {
    for (key_type, duration, default, runs) in [
        ("Image", None, "1h", 3),
        ("Registry", None, "1h", 2),
        ("Global", None, "1h", 1),
        ("Global", Some("0s"), "1h", 4),
        ("Global", None, "0s", 4),
        ("Global", Some("6h0m0s"), "0s", 1),
    ] {
        let (internet, a, mut plugins) = setting().await;
        let b = internet.registry("b.registry.example");
        let mut response = answer(PATTERN, "node");
        response["cacheKeyType"] = key_type.into();
        response["cacheDuration"] = duration.into();
        plugins.add("plugin", PATTERN, &response)["defaultCacheDuration"] = default.into();
        let daemon = plugins.attach(internet.daemon()).start().await;

        for (registry, name) in [(&a, "app:1"), (&a, "app:2"), (&a, "other:1"), (&b, "app:1")] {
            let image = registry.push_for(&["node"], name, &Manifest::image("/app"));
            daemon.config(&image, &anonymous()).await.unwrap();
        }
        let count = plugins.requests("plugin").len();
        assert_eq!(count, runs, "{key_type} {duration:?} {default}");
    }
}

#[tokio::test]
async fn a_rotated_plugin_token_keeps_the_cache_warm() {
    let (internet, registry, mut plugins) = setting().await;
    plugins.add("plugin", HOST, &answer(HOST, "node"))["defaultCacheDuration"] = "0s".into();
    let daemon = plugins.attach(internet.daemon()).start().await;
    daemon.config(IMAGE, &anonymous()).await.unwrap();

    let mut rotated = answer(HOST, "node");
    rotated["auth"][HOST]["password"] = "rotated".into();
    plugins.set_answer("plugin", &rotated);
    registry.set_password("node", "rotated");
    assert_eq!(daemon.config(IMAGE, &anonymous()).await.unwrap().cache(), CacheStatus::Hit);
    let fresh = daemon.fresh_config(IMAGE, &anonymous()).await.unwrap();
    assert_eq!(fresh.cache(), CacheStatus::Revalidated);
}

#[tokio::test]
async fn a_login_goes_only_where_both_match_images_and_its_key_allow() {
    let (internet, _registry, mut plugins) = setting().await;
    let mut response = answer("*.*.example", "node");
    response["cacheKeyType"] = "Global".into();
    plugins.add("broad-key", HOST, &response);
    plugins.add("narrow-key", "*.other.example", &answer(HOST, "node"));
    let daemon = plugins.attach(internet.daemon()).start().await;
    daemon.config(IMAGE, &anonymous()).await.unwrap();

    for host in ["b.registry.example", "a.other.example"] {
        let outside = internet.registry(host);
        let image = outside.push_for(&["node"], "app:1", &Manifest::image("/app"));
        daemon.config(&image, &anonymous()).await.is_refused();
        assert_eq!(outside.count(|request| request.user.is_some()), 0);
    }
    assert_eq!(plugins.requests("broad-key").len(), 1);
}

#[tokio::test]
async fn each_login_of_one_answer_is_tried_in_the_kubelets_order() {
    let (internet, registry, mut plugins) = setting().await;
    let mut response = answer(HOST, "node");
    response["auth"][format!("{HOST}/app")] = json!({"username": "specific", "password": "wrong"});
    response["auth"][PATTERN] = json!({"username": "", "password": ""});
    plugins.add("plugin", HOST, &response);
    let daemon = plugins.attach(internet.daemon()).start().await;

    assert_eq!(daemon.config(IMAGE, &anonymous()).await.unwrap().credential().kind, "plugin");
    let manifests = registry.requests().into_iter().filter(|r| r.kind == Kind::Manifest);
    let mut users: Vec<_> = manifests.filter_map(|r| r.user).collect();
    users.dedup();
    assert_eq!(users, ["specific", "node"]);
}

#[tokio::test]
async fn a_plugin_that_crashes_or_prints_rubbish_is_contained() {
    let (internet, registry, mut plugins) = setting().await;
    let altered = |field: &str| {
        let mut response = answer(HOST, "node");
        response[field] = "hunter2".into();
        format!("echo '{response}'")
    };
    let faults = [
        ("exits", "echo hunter2; echo hunter2 >&2; exit 7".into(), "exit status: 7"),
        ("dies", "kill -KILL $$".into(), "SIGKILL"),
        ("silent", String::new(), "not a CredentialProviderResponse"),
        ("floods", "yes hunter2".into(), "more than 1 MiB"),
        ("mistyped", altered("auth"), "not a CredentialProviderResponse"),
        ("other-version", altered("apiVersion"), "credentialprovider.kubelet.k8s.io/v1"),
        ("bad-key-type", altered("cacheKeyType"), "cacheKeyType"),
        ("bad-duration", altered("cacheDuration"), "cacheDuration"),
    ];
    for (name, script, _) in &faults {
        plugins.script(name, HOST, script);
    }
    plugins.add("sound", &format!("{HOST}/app"), &answer(HOST, "node"));
    let daemon = plugins.attach(internet.daemon()).args(&["--log-level", "trace"]).start().await;

    assert_eq!(daemon.config(IMAGE, &anonymous()).await.unwrap().credential().kind, "sound");
    let error = daemon.config(&registry.reference("other:1"), &anonymous()).await;
    let error = error.fails_with(Code::Unavailable, "PROVIDER_FAILED");
    for (name, _, cause) in faults {
        assert_mentions(&error, &[name, cause]);
    }
    assert!(!error.contains("hunter2") && !daemon.process.output().contains("hunter2"));
}

#[tokio::test]
async fn a_call_that_runs_out_of_time_waiting_for_a_plugin_names_it() {
    let (internet, _registry, mut plugins) = setting().await;
    plugins.script("slow", HOST, "sleep 30");
    let daemon = plugins.attach(internet.daemon()).args(&["--provider-timeout", "30s"]);
    let daemon = daemon.start().await;
    let mut request = tonic::Request::new(api::GetImageConfigRequest::new(IMAGE, &anonymous()));
    request.set_timeout(std::time::Duration::from_secs(5));
    let late = daemon.client().get_image_config(request).await;
    assert_mentions(&late.fails_with(Code::Unavailable, "PROVIDER_FAILED"), &["slow", "deadline"]);
}

#[tokio::test]
async fn a_plugin_that_never_answers_delays_only_its_own_hosts_and_is_killed() {
    let (internet, registry, mut plugins) = setting().await;
    plugins.script("hangs", HOST, "sleep 600 & echo $! > \"$0.child\"; wait");
    let daemon = plugins.attach(internet.daemon()).args(&["--provider-timeout", "3s"]);
    let daemon = daemon.start().await;

    let public = internet.registry("public.example");
    public.make_public("app");
    daemon.config(&public.push("app:1", &Manifest::image("/app")), &anonymous()).await.unwrap();
    assert!(plugins.requests("hangs").is_empty());

    registry.make_public("app");
    let answer = daemon.config(IMAGE, &anonymous()).await.unwrap();
    assert_eq!(answer.credential().kind, "anonymous");
    assert_mentions(&answer.warnings(), &["hangs", "3s"]);

    let child = std::fs::read_to_string(plugins.folder.path("hangs.child")).unwrap();
    let child = Pid::from_raw(child.trim().parse().unwrap()).unwrap();
    until("the plugin's own child to end", async || {
        // In a container, nothing may reap an orphan.
        let stat = std::fs::read_to_string(format!("/proc/{child}/stat")).unwrap_or_default();
        test_kill_process(child).is_err() || stat.contains(") Z ")
    })
    .await;
}

#[tokio::test]
async fn plugins_run_in_the_order_of_their_config_and_only_until_one_is_accepted() {
    let (internet, _registry, mut plugins) = setting().await;
    plugins.add("broad", HOST, &answer(PATTERN, "node"));
    plugins.add("specific", HOST, &answer(&format!("{HOST}/app"), "node"));
    let daemon = plugins.attach(internet.daemon()).start().await;
    assert_eq!(daemon.config(IMAGE, &anonymous()).await.unwrap().credential().kind, "broad");
    assert!(plugins.requests("specific").is_empty());
}

#[tokio::test]
async fn every_bad_entry_is_reported_at_start() {
    let mut plugins = Plugins::new();
    let faults = [
        ("name", json!("../escape"), "must be a file name"),
        ("name", json!("absent"), "absent: No such file"),
        ("name", json!("aws"), "built-in source"),
        ("apiVersion", json!("v9"), "is not supported"),
        ("name", json!("p3"), "p3 is listed twice"),
        ("matchImages", json!([]), "matchImages is empty"),
        ("matchImages", json!(["host:*"]), "is not a pattern"),
        ("defaultCacheDuration", json!("-1h"), "defaultCacheDuration"),
    ];
    for (n, (field, value, _)) in faults.iter().enumerate() {
        plugins.script(&format!("p{n}"), HOST, "")[field] = value.clone();
    }
    let output = plugins.attach(Daemon::builder()).is_rejected().await;
    assert_mentions(&output, &faults.map(|(.., problem)| problem));
}

#[tokio::test]
async fn in_a_cluster_a_plugin_serves_all_as_the_node_and_acts_as_the_daemon_only_where_it_is_lent()
{
    let Some(cluster) = Cluster::shared().await else { return };
    let namespace = cluster.namespace("tenant").await;
    let (internet, registry, mut plugins) = setting().await;
    let daemons_image = registry.push_for(&["daemon"], "other:1", &Manifest::image("/other"));
    let (as_node, as_daemon) = (answer(PATTERN, "node"), answer(PATTERN, "daemon"));
    let script = format!("[ -n \"$AWS_ROLE_ARN\" ] && echo '{as_daemon}' || echo '{as_node}'");
    plugins.script("plugin", PATTERN, &script);
    let builder = async || {
        let daemon = plugins.attach(internet.attach(cluster.daemon(&[&namespace]).await));
        daemon.env("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/imgmeta")
    };
    let tenant = pod(&namespace, &[]);

    let daemon = builder().await.start().await;
    daemon.config(IMAGE, &tenant).await.unwrap();
    daemon.config(&daemons_image, &tenant).await.is_refused();

    let allow = format!("--source-namespace=plugin={namespace}");
    builder().await.args(&[&allow]).start().await.config(&daemons_image, &tenant).await.unwrap();
}

#[tokio::test]
async fn a_plugin_that_exits_with_an_error_allows_a_stale_answer_only_while_the_registry_is_down() {
    let (internet, registry, mut plugins) = setting().await;
    plugins.add("plugin", PATTERN, &answer(PATTERN, "node"))["defaultCacheDuration"] = "0s".into();
    let daemon = plugins.attach(internet.daemon()).start().await;
    daemon.config(IMAGE, &anonymous()).await.unwrap();

    plugins.folder.script("plugin", "exit 1");
    registry.fail_with(503);
    let stale = daemon.fresh_config(IMAGE, &anonymous()).await.unwrap();
    assert_eq!(stale.cache(), CacheStatus::Stale);
    assert_mentions(&stale.warnings(), &["exit status: 1", "503"]);

    registry.clear_hook();
    daemon.fresh_config(IMAGE, &anonymous()).await.fails_with(Code::Unavailable, "PROVIDER_FAILED");
}
