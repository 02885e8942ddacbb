//! What holds for every cloud: order, fallback, confinement to its hosts, and renewal.

use serde_json::json;
use tonic::Code;

use crate::{
    stand_ins::{
        Internet, Plugins, Service, answer, assert_mentions,
        clouds::{ACR, ARTIFACT_REGISTRY, Cloud, ECR, SUBJECT_TOKEN},
        explain,
    },
    support::{api::*, *},
};

#[tokio::test]
async fn a_pods_pull_secret_comes_first_with_each_cloud_enabled() {
    let Some(cluster) = Cluster::shared().await else { return };
    let internet = Internet::start().await;
    let third_party = internet.registry("registry.example");
    for cloud in Cloud::all(&internet) {
        let namespace = cluster.namespace("reach").await;
        let daemon = cloud.enable(internet.attach(cluster.daemon(&[&namespace]).await));
        let allow = format!("--source-namespace={}={namespace}", cloud.name);
        let daemon = daemon.args(&[&allow]).start().await;
        for (secret, registry) in [("other", &third_party), ("own", &cloud.registry)] {
            let image = registry.push_for(&["alice"], "acme/app:1", &Manifest::image("/app"));
            cluster.pull_secret(&namespace, secret, &registry.docker_config("alice")).await;
            let answer = daemon.config(&image, &pod(&namespace, &[secret])).await.unwrap();
            assert_eq!(answer.credential().secret, format!("{namespace}/{secret}"));
        }
        assert!(cloud.identity_service.calls().is_empty(), "{} was asked", cloud.name);

        let answer = daemon.config(&cloud.image, &pod(&namespace, &["other"])).await.unwrap();
        assert_eq!(answer.credential().kind, cloud.name);
    }
}

#[tokio::test]
async fn each_cloud_answers_when_every_source_before_it_is_broken() {
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        let host = &cloud.registry.host;
        let mut plugins = Plugins::new();
        plugins.script("crashes", host, "exit 3");
        plugins.add("outdated", host, &answer(host, "carol"));
        let config = cloud.folder.write("docker.json", docker_config(host, "bob", "wrong"));
        let daemon = plugins.attach(internet.daemon().args(&["--docker-config", &config]));
        let daemon = cloud.enable(daemon).start().await;
        let identity = inline(docker_config(host, "alice", "wrong"));

        let answer = daemon.config(&cloud.image, &identity).await.unwrap();
        assert_eq!(answer.credential().kind, cloud.name);
        let attempts = explain(&daemon, &cloud.image, &identity).await;
        let outcomes: Vec<_> = attempts
            .iter()
            .map(|attempt| {
                let reason = attempt.failure.as_ref().map_or("", |failure| &failure.reason);
                (&*attempt.credential.as_ref().unwrap().kind, reason)
            })
            .collect();
        let expected = [
            ("inline", "CREDENTIALS_REJECTED"),
            ("docker-config", "CREDENTIALS_REJECTED"),
            ("crashes", "PROVIDER_FAILED"),
            ("outdated", "CREDENTIALS_REJECTED"),
            (cloud.name, ""),
        ];
        assert_eq!(outcomes, expected);
    }
}

#[tokio::test]
async fn a_broken_cloud_gives_way_to_the_next() {
    let internet = Internet::start().await;
    let (aws, azure) = (Cloud::aws(&internet), Cloud::azure(&internet));
    let google = Cloud::google_at(&internet, ECR);
    aws.identity_service.fail_with(400, "");
    azure.identity_service.fail_with(503, "");
    let daemon = aws.enable(azure.allow(ECR, azure.inject(google.enable(internet.daemon()))));

    let answer = daemon.start().await.config(&google.image, &anonymous()).await.unwrap();
    assert_eq!(answer.credential().kind, "google");
    assert!(!aws.identity_service.calls().is_empty() && !azure.identity_service.calls().is_empty());
}

#[tokio::test]
async fn a_broken_cloud_does_not_hide_a_public_image() {
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        cloud.identity_service.fail_with(400, "");
        cloud.registry.make_public("acme/app");
        let daemon = cloud.enable(internet.daemon()).start().await;
        let answer = daemon.config(&cloud.image, &anonymous()).await.unwrap();
        assert_eq!(answer.credential().kind, "anonymous");
        assert_mentions(&answer.warnings(), &[cloud.name]);
    }
}

#[tokio::test]
async fn a_failure_names_each_source_with_its_cause_and_no_credential() {
    let internet = Internet::start().await;
    let message = format!("no trust in {SUBJECT_TOKEN}");
    let bodies = [
        format!("<ErrorResponse><Error><Code>Denied</Code><Message>{message}</Message></Error>"),
        json!({"error": "Denied", "error_description": message}).to_string(),
        json!({"error": "Denied", "error_description": message}).to_string(),
    ];
    for (cloud, body) in Cloud::all(&internet).into_iter().zip(bodies) {
        cloud.identity_service.fail_with(400, body);
        let mut plugins = Plugins::new();
        plugins.script("crashes", &cloud.registry.host, "exit 3");
        let daemon = cloud.enable(plugins.attach(internet.daemon()));
        let daemon = daemon.args(&["--log-level", "trace"]).start().await;
        let identity = inline(docker_config(&cloud.registry.host, "alice", "wrong"));

        let error = daemon.config(&cloud.image, &identity).await;
        let error = error.fails_with(Code::Unavailable, "PROVIDER_FAILED");
        let explained = format!("{:?}", explain(&daemon, &cloud.image, &identity).await);
        for text in [error, explained] {
            let causes = ["inline", "crashes", "exit status: 3", cloud.name, "Denied: no trust in"];
            assert_mentions(&text, &causes);
            assert!(!text.contains(SUBJECT_TOKEN), "{text}");
        }
        assert!(!daemon.process.output().contains(SUBJECT_TOKEN));
        let labels = [("provider", cloud.name), ("result", "error")];
        assert!(daemon.metric("imgmeta_provider_requests_total", &labels).await >= 1.0);
    }
}

#[tokio::test]
async fn no_cloud_token_reaches_a_host_outside_its_patterns() {
    let internet = Internet::start().await;
    let patterns = ["*.dkr.ecr.*.amazonaws.com/acme/", "acme.azurecr.io/acme/", "*.pkg.dev/acme/"];
    let look_alikes = [
        [&format!("{ECR}.example"), "123456789012.dkr.ecr.s3.amazonaws.com", "public.ecr.aws"],
        [&format!("{ACR}.example"), "not-acme.azurecr.io", "acme.azurecr-io.example"],
        [&format!("{ARTIFACT_REGISTRY}.example"), "europe-docker.notpkg.dev", "a.b.pkg.dev"],
    ];
    for ((cloud, pattern), hosts) in Cloud::all(&internet).iter().zip(patterns).zip(look_alikes) {
        let daemon = cloud.allow(pattern, cloud.inject(internet.daemon())).start().await;
        daemon.config(&cloud.image, &anonymous()).await.unwrap();

        let assert_sees_no_login = async |registry: &Registry, name| {
            registry.take_requests();
            daemon.config(&registry.reference(name), &anonymous()).await.is_refused();
            let requests = registry.requests();
            let is_bare = |r: &Request| r.user.is_none() && r.kind != Kind::Other;
            assert!(!requests.is_empty() && requests.iter().all(is_bare), "{requests:?}");
        };
        for host in hosts {
            assert_sees_no_login(&internet.registry(host), "acme/app:1").await;
        }
        assert_sees_no_login(&cloud.registry, "acme-rival/app:1").await;
        assert_eq!(cloud.issuer.issued().len(), 1);
    }
}

#[tokio::test]
async fn a_cloud_token_follows_a_mirrors_host_and_not_the_images() {
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        let (other, host) = (internet.registry("other.example"), &cloud.registry.host);
        let hosts = Folder::new();
        hosts.write(&format!("{host}/hosts.toml"), "[host.'https://other.example']");
        hosts.write("origin.example/hosts.toml", format!("[host.'https://{host}']"));
        let daemon = cloud.enable(internet.daemon()).args(&["--hosts-dir", hosts.root()]);
        let daemon = daemon.start().await;

        let answer = daemon.config("origin.example/acme/app:1", &anonymous()).await.unwrap();
        assert_eq!(answer.credential().kind, cloud.name);
        assert_eq!(&answer.provenance.unwrap().mirror, host);

        daemon.config(&cloud.image, &anonymous()).await.unwrap();
        let requests = other.requests();
        assert!(!requests.is_empty() && requests.iter().all(|r| r.user.is_none()), "{requests:?}");
    }
}

#[tokio::test]
async fn a_rotated_token_and_token_file_keep_the_cache_warm() {
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        cloud.issuer.set_lifetime(2);
        let daemon = cloud.enable(internet.daemon()).start().await;
        daemon.config(&cloud.image, &anonymous()).await.unwrap();
        assert_eq!(cloud.last_subject_token(), SUBJECT_TOKEN);

        cloud.issuer.set_lifetime(3600);
        cloud.folder.write("token", "second-subject-token");
        // Another tag drives the renewal, so that nothing refreshes the first tag's grant.
        let other = cloud.registry.push("acme/app:2", &Manifest::image("/other"));
        until("a token from the new file", async || {
            let is_read = daemon.fresh_config(&other, &anonymous()).await.is_ok();
            is_read && cloud.last_subject_token() == "second-subject-token"
        })
        .await;

        cloud.registry.take_requests();
        let answer = daemon.config(&cloud.image, &anonymous()).await.unwrap();
        assert_eq!(answer.cache(), CacheStatus::Hit, "{}", cloud.name);
        assert_eq!(cloud.registry.count(|r| r.reference == "1" || r.kind == Kind::Blob), 0);
    }
}

#[tokio::test]
async fn many_look_ups_share_one_token() {
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        let tags: Vec<_> = (0..20).map(|n| format!("v{n}")).collect();
        cloud.registry.push_tags("acme/app", &tags, &Manifest::image("/app"));
        let daemon = cloud.enable(internet.daemon()).start().await;
        let look_up = async |tag| {
            daemon.digest(&cloud.registry.reference(&format!("acme/app:{tag}")), &anonymous()).await
        };
        futures::future::try_join_all(tags.iter().map(look_up)).await.unwrap();
        daemon.config(&cloud.image, &anonymous()).await.unwrap();
        assert_eq!(cloud.issuer.issued().len(), 1, "{}", cloud.name);
    }
}

#[tokio::test]
async fn a_token_service_outage_serves_the_last_answer_but_a_refusal_does_not() {
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        cloud.issuer.set_lifetime(1);
        let daemon = cloud.enable(internet.daemon()).args(&["--ttl", "100ms"]).start().await;
        daemon.config(&cloud.image, &anonymous()).await.unwrap();

        cloud.identity_service.fail_with(503, "");
        until("a stale answer", async || {
            daemon.config(&cloud.image, &anonymous()).await.unwrap().cache() == CacheStatus::Stale
        })
        .await;
        cloud.identity_service.fail_with(403, "");
        until("a failure", async || daemon.config(&cloud.image, &anonymous()).await.is_err()).await;
    }
}

#[tokio::test]
async fn a_source_is_lent_only_to_its_namespaces() {
    let Some(cluster) = Cluster::shared().await else { return };
    let (trusted, other) = (cluster.namespace("trusted").await, cluster.namespace("other").await);
    let internet = Internet::start().await;
    let (clouds, registry) = (Cloud::all(&internet), internet.registry("registry.example"));
    let mut plugins = Plugins::new();
    plugins.add("plugin", "registry.example/b", &answer("registry.example", "bob"));
    let config = plugins.folder.write("docker.json", registry.docker_config("alice"));
    let mut sources = vec![
        ("docker-config", registry.push_for(&["alice"], "a:1", &Manifest::image("/a"))),
        ("plugin", registry.push_for(&["bob"], "b:1", &Manifest::image("/b"))),
    ];
    let mut daemon = plugins.attach(internet.attach(cluster.daemon(&[&trusted, &other]).await));
    for cloud in &clouds {
        daemon = cloud.enable(daemon);
        sources.push((cloud.name, cloud.image.clone()));
    }
    for (source, _) in &sources {
        daemon = daemon.args(&["--source-namespace", &format!("{source}={trusted}")]);
    }
    let daemon = daemon.args(&["--docker-config", &config]).start().await;

    for (source, image) in &sources {
        let answer = daemon.config(image, &pod(&trusted, &[])).await.unwrap();
        assert_eq!(answer.credential().kind, *source);
        daemon.config(image, &pod(&other, &[])).await.is_refused();
        daemon.config(image, &anonymous()).await.is_refused();
    }
}

#[tokio::test]
async fn in_a_cluster_the_daemons_own_identity_serves_no_namespace_until_it_is_lent() {
    let Some(cluster) = Cluster::shared().await else { return };
    let namespace = cluster.namespace("tenant").await;
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        let builder = async || cloud.enable(internet.attach(cluster.daemon(&[&namespace]).await));
        let daemon = builder().await.start().await;
        for identity in [pod(&namespace, &[]), anonymous()] {
            let said = daemon.config(&cloud.image, &identity).await.is_refused();
            assert_mentions(&said, &[cloud.name, "--source-namespace"]);
        }
        assert!(cloud.identity_service.calls().is_empty(), "{} was asked", cloud.name);
        daemon.logged("serves no namespace").await;

        let to_all = format!("--source-namespace={}=*", cloud.name);
        let daemon = builder().await.args(&[&to_all]).start().await;
        for identity in [pod(&namespace, &[]), anonymous()] {
            daemon.config(&cloud.image, &identity).await.unwrap();
        }
    }
}

#[tokio::test]
async fn with_nothing_configured_no_provider_is_contacted() {
    let internet = Internet::start().await;
    let (clouds, metadata) = (Cloud::all(&internet), Service::start(None, |_| ()));
    let daemon = clouds.iter().fold(internet.daemon(), |daemon, cloud| cloud.inject(daemon));
    let daemon = daemon
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.server.url())
        .env("AZURE_POD_IDENTITY_AUTHORITY_HOST", &metadata.server.url())
        .env("GCE_METADATA_HOST", &metadata.server.host());
    let daemon = daemon.start().await;

    for cloud in &clouds {
        daemon.config(&cloud.image, &anonymous()).await.is_refused();
    }
    assert_eq!(internet.hosts(), [ECR, ACR, ARTIFACT_REGISTRY]);
    assert!(metadata.calls().is_empty());
}

#[tokio::test]
async fn neither_starting_nor_a_dry_run_contacts_a_cloud() {
    let internet = Internet::start().await;
    let clouds = Cloud::all(&internet);
    let daemon = clouds.iter().fold(internet.daemon(), |daemon, cloud| cloud.enable(daemon));
    let daemon = daemon.start().await;
    for cloud in &clouds {
        let request = ExplainRequest { image: cloud.image.clone(), identity: None, dry_run: true };
        let attempts = daemon.client().explain(request).await.unwrap().into_inner().attempts;
        assert_eq!(attempts[0].credential.as_ref().unwrap().kind, cloud.name);
    }
    assert_eq!(internet.hosts(), [""; 0]);
}

#[tokio::test]
async fn an_oversized_or_senseless_answer_is_a_failure() {
    let internet = Internet::start().await;
    for cloud in Cloud::all(&internet) {
        for (body, expected) in [("x".repeat(1 << 20), "256 KiB"), ("\"hunter2\"".into(), "")] {
            cloud.identity_service.fail_with(200, body);
            let daemon = cloud.enable(internet.daemon()).start().await;
            let error = daemon.config(&cloud.image, &anonymous()).await;
            let error = error.fails_with(Code::Unavailable, "PROVIDER_FAILED");
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}

#[tokio::test]
async fn every_bad_setting_is_reported_at_once() {
    let daemon = Internet::start().await.daemon();
    let daemon = daemon
        .args(&["--aws-registry", "registry.example,https://public.ecr.aws"])
        .args(&["--azure-registry", "*.azurecr.*", "--google-registry", "gcr.io/acme/*"])
        .args(&["--image-credential-provider-bin-dir", "plugins"])
        .env("GOOGLE_APPLICATION_CREDENTIALS", "absent.json");
    let expected = [
        "matches no registry of this cloud",
        "https://public.ecr.aws",
        "domains that anyone can register",
        "gcr.io/acme/*",
        "must be set together",
        "cannot read absent.json",
    ];
    assert_mentions(&daemon.is_rejected().await, &expected);
}
