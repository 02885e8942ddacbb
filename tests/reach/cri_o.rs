//! What skopeo cannot show of CRI-O: short names, pinning, mixed runtimes and OpenShift's objects.

use serde_json::{Value, json};
use tonic::Code;

use crate::{
    stand_ins::{Internet, assert_mentions},
    support::{
        api::*,
        cluster::{objects, rbac},
        *,
    },
};

const READ_OPENSHIFT: [rbac::Rule; 3] = [
    rbac::Rule {
        group: "config.openshift.io",
        resources: &["imagedigestmirrorsets", "imagetagmirrorsets"],
        verbs: &["list"],
    },
    rbac::Rule { group: "config.openshift.io", resources: &["images"], verbs: &["get"] },
    rbac::Rule {
        group: "operator.openshift.io",
        resources: &["imagecontentsourcepolicies"],
        verbs: &["list"],
    },
];

/// A registry at `host` whose public `repository:1` has the host for an entrypoint.
fn serving(internet: &Internet, host: &str, repository: &str) -> Registry {
    let registry = internet.registry(host);
    registry.make_public(repository);
    registry.push(&format!("{repository}:1"), &Manifest::image(host));
    registry
}

async fn start(builder: DaemonBuilder, folder: &Folder, conf: &str) -> Daemon {
    let path = folder.write("registries.conf", conf);
    builder.args(&["--registries-conf", &path, "--platforms", "linux/amd64"]).start().await
}

fn caveats(provenance: &Option<Provenance>) -> Vec<&str> {
    provenance.iter().flat_map(|known| &known.caveats).map(|caveat| &*caveat.reason).collect()
}

fn pod_of(image: &str) -> Value {
    json!({"spec": {"containers": [{"name": "app", "image": image, "imagePullPolicy": "Always"}]}})
}

/// Admission's whole response for a pod of `image`.
async fn admit(daemon: &Daemon, image: &str) -> Value {
    let listening = daemon.logs().into_iter().find(|line| line["server"] == "http").unwrap();
    let url = format!("http://{}/admission", listening["address"].as_str().unwrap());
    let pod = objects::workload("Pod", "team", "web", objects::pod_spec(&[image], &[]));
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "uid", "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "namespace": "team", "operation": "CREATE", "object": pod,
    }});
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let reply = client.post(url).json(&review).send().await.unwrap();
    reply.json::<Value>().await.unwrap()["response"].take()
}

#[tokio::test]
async fn a_short_name_is_the_alias_or_the_first_search_registry_that_has_it() {
    let (internet, folder) = (Internet::start().await, Folder::new());
    let _hub = serving(&internet, "registry-1.docker.io", "library/app");
    let vendor = serving(&internet, "vendor.test", "tools/tool");
    vendor.make_public("app");
    let conf = "unqualified-search-registries = ['vendor.test', 'docker.io']\n\
                short-name-mode = 'disabled'\n[aliases]\ntool = 'vendor.test/tools/tool'";
    let daemon = start(internet.daemon(), &folder, conf).await;

    let hub_login = inline(docker_config("https://index.docker.io/v1/", "alice", "secret"));
    let tool = daemon.config("tool:1", &hub_login).await.unwrap();
    assert_eq!(tool.pinned_reference, format!("vendor.test/tools/tool:1@{}", tool.digest));
    assert_eq!(vendor.count(|request| request.user.is_some()), 0);

    let app = daemon.config("app:1", &anonymous()).await.unwrap();
    assert_eq!(app.pinned_reference, format!("docker.io/library/app:1@{}", app.digest));
    assert_eq!((caveats(&app.provenance), app.warnings()), (vec![], String::new()));

    vendor.push("app:1", &Manifest::image("/vendor"));
    let app = daemon.resolve_pod("team", &pod_of("app:1")).await.unwrap().remove(0);
    assert_eq!(app.command, ["/vendor"]);
    assert_eq!(app.pinned_reference, format!("vendor.test/app:1@{}", app.digest));
    let signature =
        Manifest::artifact("application/x.sig", "x").attached_to(&Manifest::image("/vendor"));
    let reference = vendor.push("app", &signature);
    let request = ListReferrersRequest { image: "app:1".into(), ..Default::default() };
    let referrers = daemon.client().list_referrers(request).await.unwrap().into_inner().referrers;
    assert_eq!(Vec::from_iter(referrers.into_iter().map(|it| it.reference)), [reference]);
    let full = daemon.config("docker.io/library/app:1", &anonymous()).await.unwrap();
    assert_eq!(full.entrypoint(), "registry-1.docker.io");
}

#[tokio::test]
async fn without_the_nodes_file_only_a_short_name_is_in_doubt_and_it_is_not_pinned() {
    let internet = Internet::start().await;
    let _hub = serving(&internet, "registry-1.docker.io", "library/app");
    let flags = ["--runtime", "cri-o", "--platforms", "linux/amd64"];
    let daemon = internet.daemon().args(&flags).start().await;
    for _ in ["miss", "hit"] {
        let short = daemon.config("app:1", &anonymous()).await.unwrap();
        assert_eq!(caveats(&short.provenance), ["NODE_CONFIG_UNKNOWN"]);
        assert_eq!(short.pinned_reference, "app:1");
        let full = daemon.config("docker.io/library/app:1", &anonymous()).await.unwrap();
        assert!(caveats(&full.provenance).is_empty(), "{full:?}");
    }
}

#[tokio::test]
async fn pin_never_takes_a_pod_off_the_only_mirror_that_serves_it() {
    let (internet, folder) = (Internet::start().await, Folder::new());
    let (origin, mirror) =
        (serving(&internet, "r.test", "app"), serving(&internet, "m.test", "app"));
    let conf = |keys: &str, from: &str| {
        format!(
            "[[registry]]\nlocation = 'r.test'\n{keys}\n\
             [[registry.mirror]]\nlocation = 'm.test'\npull-from-mirror = '{from}'"
        )
    };
    let is_pinned = async |conf: String| {
        let flags = ["--http-listen", "127.0.0.1:0", "--admit", "pin,pullable"];
        let daemon = start(internet.daemon().args(&flags), &folder, &conf).await;
        let response = admit(&daemon, "r.test/app:1").await;
        assert_eq!(response["allowed"], true, "{response}");
        let is_pinned = response["patch"].is_string();
        assert_eq!(
            response["warnings"].to_string().contains("not pinned"),
            !is_pinned,
            "{response}"
        );
        let container =
            daemon.resolve_pod("team", &pod_of("r.test/app:1")).await.unwrap().remove(0);
        assert_eq!(container.pinned_reference.contains('@'), is_pinned);
        is_pinned
    };

    assert!(is_pinned(conf("blocked = true", "all")).await);
    assert!(!is_pinned(conf("blocked = true", "tag-only")).await);
    assert!(origin.requests().is_empty());
    assert!(!is_pinned(conf("", "tag-only")).await, "the origin lacks the mirror's image");
    origin.push("app", &Manifest::image("m.test"));
    assert!(is_pinned(conf("", "tag-only")).await);

    // Nor onto a mirror that has the index and none of its images.
    assert!(is_pinned(conf("", "digest-only")).await);
    let index = Manifest::multi_platform("/app");
    origin.push("app:1", &index);
    mirror.push("app", &Manifest { children: Vec::new(), ..index });
    assert!(!is_pinned(conf("", "digest-only")).await);
}

#[tokio::test]
async fn an_edited_file_takes_effect_and_a_broken_one_stops_the_start() {
    let (internet, folder) = (Internet::start().await, Folder::new());
    let _origin = serving(&internet, "r.test", "app");
    let daemon = start(internet.daemon(), &folder, "shiny = true").await;
    let answer = daemon.config("r.test/app:1", &anonymous()).await.unwrap();
    assert!(answer.warnings().contains("\"shiny\""), "{answer:?}");

    folder.write("registries.conf.d/9.conf", "[[registry]]\nlocation = 'r.test'\nblocked = true");
    until("the block", async || {
        let answer = daemon.config("r.test/app:1", &anonymous()).await;
        answer.is_err_and(|status| reason(&status) == "IMAGE_BLOCKED")
    })
    .await;

    let broken = folder.write("other.conf", "[[registry]]\nprefix = 'r.test'");
    let output = Daemon::builder().args(&["--registries-conf", &broken]).is_rejected().await;
    assert!(output.contains("other.conf") && output.contains("no location"), "{output}");
}

#[tokio::test]
async fn a_command_takes_the_nodes_login_for_a_mirror_and_says_when_that_is_missing() {
    let (mirror, folder) = (Registry::start(Auth::Basic), Folder::new());
    let image = Manifest::image("/mirror");
    mirror.push_for(&["node"], "copy/app:1", &image);
    let conf = format!("[[registry]]\nprefix = 'r.test'\nlocation = '{}/copy'", mirror.host);
    let conf = folder.write("registries.conf", conf);
    let digest = || Cli::new(&["digest", "r.test/app:1", "--registries-conf", &conf]);

    let refusal = digest().run().await.stderr;
    assert!(refusal.contains("/copy/app") && refusal.contains("--node-auth-file"), "{refusal}");
    let auth_file = folder.write("auth.json", mirror.docker_config("node"));
    assert!(
        digest().args(&["--node-auth-file", &auth_file]).stdout().await.contains(&image.digest())
    );
}

#[tokio::test]
async fn cri_o_mounts_an_artifact_and_cannot_start_an_empty_entrypoint() {
    let registry = Registry::start(Auth::Anonymous);
    let image = registry.push("app:1", &Image::new("").set("Cmd", json!(["/app"])).build());
    let data = registry.push("data:1", &Manifest::artifact("application/x.data", "x"));
    let mut pod = pod_of(&image);
    pod["spec"]["volumes"] =
        json!([{"name": "data", "image": {"reference": data, "pullPolicy": "Always"}}]);
    for (runtime, starts) in [("containerd", true), ("cri-o", false)] {
        let daemon = Daemon::start(&["--runtime", runtime, "--platforms", "linux/amd64"]).await;
        let pod_json = pod.to_string().into();
        let request =
            ResolvePodRequest { namespace: "team".into(), pod_json, ..Default::default() };
        let answer = daemon.client().resolve_pod(request).await.unwrap().into_inner();
        assert_eq!(answer.containers[0].failure.is_none(), starts, "{answer:?}");
        assert_eq!(caveats(&answer.volumes[0].provenance).is_empty(), !starts, "{answer:?}");
    }
}

async fn add_node(cluster: &Cluster, name: &str, runtime: &str) {
    let mut node = objects::object("Node", "", name);
    node["metadata"]["labels"] =
        json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", "pool": name});
    cluster.apply(&node).await;
    node["status"] = json!({"nodeInfo": {"containerRuntimeVersion": runtime}});
    cluster.apply_to(&node, "/status").await;
}

#[tokio::test]
async fn nodes_of_two_runtimes_leave_a_caveat_only_where_they_differ() {
    let Some(cluster) = Cluster::start().await else { return };
    add_node(&cluster, "old", "containerd://2.1.9").await;
    add_node(&cluster, "new", "cri-o://1.35.0").await;
    let (internet, folder) = (Internet::start().await, Folder::new());
    let (origin, mirror) =
        (serving(&internet, "r.test", "app"), serving(&internet, "m.test", "app"));
    let with_zstd = |entrypoint| {
        let mut twin = Manifest::image(entrypoint);
        twin.body["annotations"] = json!({"copy": "zstd"});
        twin.listing["annotations"] = json!({"io.github.containers.compression.zstd": "true"});
        Manifest::index([Manifest::image("/app"), twin])
    };
    origin.push("app:twin", &with_zstd("/app"));
    mirror.push("app:twin", &with_zstd("/app"));
    origin.push("app:rival", &with_zstd("/other"));
    let team = cluster.namespace("team").await;
    let account =
        cluster.account(&[], &[&rbac::default_rules()[..], &rbac::WATCH_NODES].concat()).await;
    let conf = "[[registry]]\nlocation = 'r.test'\n[[registry.mirror]]\nlocation = 'm.test'";
    let daemon = start(internet.attach(account.daemon()), &folder, conf).await;

    for (tag, pool, command, expected) in [
        ("1", None, "r.test", &["RUNTIMES_DIFFER"][..]),
        ("1", Some("old"), "r.test", &[]),
        ("1", Some("new"), "m.test", &[]),
        ("twin", None, "/app", &[]),
        ("rival", None, "/app", &["RUNTIMES_DIFFER"]),
        ("rival", Some("new"), "/other", &[]),
    ] {
        let mut pod = pod_of(&format!("r.test/app:{tag}"));
        pod["spec"]["nodeSelector"] = pool.map_or(Value::Null, |pool| json!({"pool": pool}));
        let answer = daemon.resolve_pod(&team, &pod).await.unwrap().remove(0);
        assert_eq!(
            (&*answer.command[0], &*caveats(&answer.provenance)),
            (command, expected),
            "{tag} {pool:?}"
        );
    }

    let spec = objects::pod_spec(&["r.test/app:1"], &[]);
    cluster.apply(&objects::workload("Deployment", &team, "web", spec)).await;
    until("the binding to have the caveat too", async || {
        let bindings = daemon.bindings(&team).await.unwrap();
        bindings.iter().any(|binding| caveats(&binding.provenance).contains(&"RUNTIMES_DIFFER"))
    })
    .await;
}

/// Defines one of OpenShift's kinds, and creates an object of it called `cluster`.
async fn create(cluster: &Cluster, api_version: &str, kind: &str, plural: &str, spec: Value) {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    until("the kind to be served", async || {
        let conditions = &cluster.apply(&definition).await["status"]["conditions"];
        let is_established = |it: &Value| it["type"] == "Established" && it["status"] == "True";
        conditions.as_array().is_some_and(|all| all.iter().any(is_established))
    })
    .await;
    let object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "cluster"}, "spec": spec});
    cluster.post(&format!("/apis/{api_version}/{plural}"), &object).await;
}

#[tokio::test]
async fn on_openshift_the_mirrors_come_from_the_api_server() {
    let Some(cluster) = Cluster::start().await else { return };
    add_node(&cluster, "worker", "cri-o://1.31.5-5.rhaos4.18.git6dfa0a6.el9").await;
    let internet = Internet::start().await;
    let origin = serving(&internet, "r.test", "team/app");
    let _by_tag = serving(&internet, "tags.test", "copy/app");
    let by_digest = serving(&internet, "digests.test", "team/app");
    let older = serving(&internet, "older.test", "team/app");
    let account =
        cluster.account(&[], &[&[rbac::READ_SECRETS][..], &rbac::WATCH_NODES].concat()).await;
    let start = async || internet.attach(account.daemon()).args(&["--no-watch"]).start().await;

    let elsewhere = start().await.config("r.test/team/app:1", &anonymous()).await.unwrap();
    assert_eq!((&*elsewhere.entrypoint(), caveats(&elsewhere.provenance)), ("r.test", vec![]));

    let config = "config.openshift.io/v1";
    let set = |mirror| json!([{"source": "r.test/team", "mirrors": [mirror], "mirrorSourcePolicy": "NeverContactSource"}]);
    let spec = json!({"imageTagMirrors": set("tags.test/copy")});
    create(&cluster, config, "ImageTagMirrorSet", "imagetagmirrorsets", spec).await;
    let spec = json!({"imageDigestMirrors": set("digests.test/team")});
    create(&cluster, config, "ImageDigestMirrorSet", "imagedigestmirrorsets", spec).await;
    let spec = json!({"repositoryDigestMirrors": [{"source": "r.test/team", "mirrors": ["older.test/team"]}]});
    let operator = "operator.openshift.io/v1alpha1";
    create(&cluster, operator, "ImageContentSourcePolicy", "imagecontentsourcepolicies", spec)
        .await;
    let spec = json!({"registrySources": {"blockedRegistries": ["banned.test"]}});
    create(&cluster, config, "Image", "images", spec).await;

    let daemon = start().await;
    let forbidden = daemon.config("r.test/team/app:1", &anonymous()).await.unwrap();
    let caveat = &forbidden.provenance.as_ref().unwrap().caveats[0];
    assert!(
        caveat.reason == "NODE_CONFIG_UNKNOWN" && caveat.message.contains("RBAC"),
        "{caveat:?}"
    );

    let developer = cluster.account(&[], &[rbac::READ_SECRETS]).await;
    let without_nodes = internet.attach(developer.daemon()).args(&["--no-watch"]).start().await;
    let answer = without_nodes.config("r.test/team/app:1", &anonymous()).await.unwrap();
    assert_eq!(caveats(&answer.provenance), ["NODE_CONFIG_UNKNOWN"]);

    // As a Windows node does. It gets the same mirrors.
    add_node(&cluster, "other", "containerd://1.7.28").await;
    daemon.logged("containerd before 2.1").await;
    cluster.grant(&account.user(), "", &READ_OPENSHIFT).await;
    daemon.logged("read OpenShift's mirror sets").await;
    origin.take_requests();
    let answer = daemon.config("r.test/team/app:1", &anonymous()).await.unwrap();
    assert_eq!((&*answer.entrypoint(), caveats(&answer.provenance)), ("tags.test", vec![]));
    assert_eq!(answer.pinned_reference, "r.test/team/app:1");
    for mirror in [&by_digest, &older] {
        let pinned = format!("r.test/team/app@{}", Manifest::image(&mirror.host).digest());
        assert_eq!(daemon.config(&pinned, &anonymous()).await.unwrap().entrypoint(), mirror.host);
    }
    assert!(origin.requests().is_empty());
    let banned = daemon.config("banned.test/app:1", &anonymous()).await;
    assert!(
        banned.fails_with(Code::FailedPrecondition, "IMAGE_BLOCKED").contains("blockedRegistries")
    );
}

#[tokio::test]
async fn the_nodes_policy_blocks_an_image_warns_of_a_signature_and_keeps_a_tag_unpinned() {
    let (internet, folder) = (Internet::start().await, Folder::new());
    let _registries =
        ["r.test", "signed.test", "other.test"].map(|it| serving(&internet, it, "app"));
    let policy = json!({"default": [{"type": "reject"}], "transports": {"docker": {
        "r.test/app:1": [{"type": "insecureAcceptAnything"}],
        "signed.test": [{"type": "sigstoreSigned", "keyPath": "/etc/pki/key.pub"}],
    }}});
    folder.write("policy.json", format!("\u{feff}{policy:#}").replace('\n', "\r\n"));
    let daemon = start(internet.daemon(), &folder, "").await;

    let by_tag = daemon.config("r.test/app:1", &anonymous()).await.unwrap();
    assert_eq!(by_tag.pinned_reference, "r.test/app:1");
    let signed = daemon.config("signed.test/app:1", &anonymous()).await.unwrap();
    assert_mentions(&signed.warnings(), &["wants a signature", "under signed.test"]);
    assert!(caveats(&signed.provenance).is_empty(), "{signed:?}");

    let conf = folder.path("registries.conf");
    let digest = || Cli::new(&["digest", "other.test/app:1", "--registries-conf", &conf]);
    let digest = || digest().env("HTTPS_PROXY", &format!("http://{}", internet.proxy));
    assert_mentions(&digest().exits_with(4).await, &["IMAGE_BLOCKED", "policy.json", "by default"]);
    folder.write("policy.json", "{\"default\": [\n{\"type\": \"accept\"}]}");
    assert_mentions(&digest().exits_with(2).await, &["policy.json: line 2", "accept"]);
}

#[tokio::test]
async fn a_failure_and_explain_name_the_blocked_source_and_what_was_asked_instead() {
    let (internet, folder) = (Internet::start().await, Folder::new());
    let _mirror = serving(&internet, "m.test", "copy/app");
    let conf = "[[registry]]\nlocation = 'r.test'\nblocked = true\n\
                [[registry.mirror]]\nlocation = 'm.test/copy'";
    let logins = folder.write("auth.json", docker_config("m.test", "node", "secret"));
    let flags = ["--docker-config", &logins, "--source-namespace", "docker-config=shop"];
    let daemon = start(internet.daemon().args(&flags), &folder, conf).await;

    let status = daemon.config("r.test/app:2", &anonymous()).await.unwrap_err();
    assert_mentions(status.message(), &["m.test/copy/app", "block r.test/app itself"]);
    let request = ExplainRequest { image: "r.test/app:1".into(), ..Default::default() };
    let explained = daemon.client().explain(request).await.unwrap().into_inner();
    assert_eq!(explained.attempts[0].repository, "m.test/copy/app");
    let notes = explained.warnings.join("\n");
    assert_mentions(&notes, &["block r.test/app itself", "docker-config is not tried"]);
}
