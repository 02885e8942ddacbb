//! The built-in clouds, from a ServiceAccount's annotations.

use axum::Json;
use serde_json::json;
use tonic::Code;

use super::{Scene, as_account};
use crate::{
    stand_ins::{Service, assert_mentions, clouds::Cloud, federation::Federation},
    support::{api::*, cluster::objects, *},
};

impl Scene {
    /// Each trusts `team/app`.
    fn clouds(&self) -> [Federation; 3] {
        Federation::all(&self.internet, &self.verifier, &self.subject("app"))
    }
}

#[tokio::test]
async fn a_workload_is_warmed_as_its_own_account_and_admission_then_makes_no_request() {
    let Some(scene) = Scene::new().await else { return };
    let (team, clouds) = (&scene.team, scene.clouds());
    let mut annotations = json!({"azure.workload.identity/tenant-id": "tenant"});
    let mut daemon = scene.daemon().args(&["--secret-ttl=1h"]);
    for Federation { cloud, annotation, trusting, .. } in &clouds {
        annotations[annotation] = trusting.clone().into();
        daemon = cloud.allow(&cloud.registry.host, daemon);
    }
    let uid = scene.annotate(team, "app", annotations).await;
    let mut spec = objects::pod_spec(&clouds.each_ref().map(|one| &*one.cloud.image), &[]);
    spec["serviceAccountName"] = "app".into();
    scene.cluster.apply(&objects::workload("Deployment", team, "web", spec.clone())).await;
    let daemon = daemon.start().await;
    until("warming", async || daemon.metric("imgmeta_bindings", &[("state", "ready")]).await == 3.)
        .await;

    let requests = || {
        let of_clouds = clouds.iter().map(|Federation { cloud, .. }| {
            cloud.registry.requests().len() + cloud.identity_service.calls().len()
        });
        of_clouds.sum::<usize>() + scene.cluster.count(&scene.account, "get", "serviceaccounts")
    };
    let before = requests();
    let pod = objects::workload("Pod", team, "web", spec);
    for (container, one) in daemon.resolve_pod(team, &pod).await.unwrap().iter().zip(&clouds) {
        assert_eq!(
            (container.cache(), &*container.credential().kind),
            (CacheStatus::Hit, one.cloud.name)
        );
        assert_eq!(container.credential().service_account, format!("{team}/app"));
    }
    assert_eq!(requests(), before);

    for Federation { cloud, tokens, .. } in &clouds {
        daemon.fresh_config(&cloud.image, &as_account(team, "app")).await.unwrap();
        let [(token, claims)] = &tokens.lock().clone()[..] else { panic!("{}", cloud.name) };
        assert_eq!(claims["kubernetes.io"]["serviceaccount"]["uid"], uid);
        assert!(!daemon.process.output().contains(token));
    }
    assert_eq!(scene.token_requests(), 3);
    assert_eq!(
        daemon.metric("imgmeta_service_account_tokens_total", &[("result", "ok")]).await,
        3.
    );
}

#[tokio::test]
async fn the_daemons_own_identity_serves_only_where_it_is_lent() {
    let Some(scene) = Scene::new().await else { return };
    let (team, other) = (&scene.team, &scene.other);
    for one in scene.clouds() {
        let (cloud, image) = (&one.cloud, &one.cloud.image);
        for namespace in [team, other] {
            scene.annotate(namespace, "app", json!({one.annotation: one.trusting})).await;
        }
        let daemon = cloud.enable(scene.daemon()).start().await;
        daemon.config(image, &as_account(team, "app")).await.unwrap();

        // The same name and annotation, in a namespace that the cloud does not trust.
        let refused = daemon.config(image, &as_account(other, "app")).await;
        let said = refused.fails_with(Code::Unavailable, "PROVIDER_FAILED");
        assert_mentions(&said, &[&format!("ServiceAccount {other}/app"), "no trust in [redacted]"]);
        let said = daemon.config(image, &as_account(team, "default")).await.is_refused();
        assert_mentions(&said, &["has no annotation", "--source-namespace"]);
        for identity in [as_account(team, "absent"), anonymous()] {
            daemon.config(image, &identity).await.is_refused();
        }
        assert_eq!(one.own_exchanges(), 0, "{}", cloud.name);
        assert!(
            one.tokens.lock().iter().all(|(token, _)| !daemon.process.output().contains(token))
        );

        for (lent_to, serves_team) in [(&**other, false), ("*", true)] {
            let allow = format!("--source-namespace={}={lent_to}", cloud.name);
            let daemon = cloud.enable(scene.daemon().args(&[&allow])).start().await;
            let lent = daemon.config(image, &as_account(other, "app")).await.unwrap();
            assert_eq!(
                (&*lent.credential().kind, &*lent.credential().service_account),
                (cloud.name, "")
            );
            assert_eq!(
                daemon.config(image, &as_account(team, "default")).await.is_ok(),
                serves_team
            );
        }
    }
}

#[tokio::test]
async fn a_recreated_account_or_a_changed_role_starts_with_no_grant() {
    let Some(scene) = Scene::new().await else { return };
    let (team, app) = (&scene.team, as_account(&scene.team, "app"));
    for one in scene.clouds() {
        let trusted = json!({one.annotation: one.trusting});
        scene.annotate(team, "app", trusted.clone()).await;
        let daemon = one.cloud.enable(scene.daemon()).args(&["--secret-ttl=200ms"]).start().await;
        let ask = async || daemon.config(&one.cloud.image, &app).await;
        ask().await.unwrap();

        scene.cluster.delete("ServiceAccount", team, "app").await;
        let uid = scene.annotate(team, "app", trusted).await;
        until("a new proof", async || ask().await.is_ok_and(|it| it.cache() != CacheStatus::Hit))
            .await;
        assert_eq!(
            one.tokens.lock().last().unwrap().1["kubernetes.io"]["serviceaccount"]["uid"],
            uid
        );

        scene.annotate(team, "app", json!({one.annotation: one.distrusting})).await;
        let refused = eventually("a refusal", async || ask().await.err()).await;
        assert_mentions(refused.message(), &["no trust in"]);
    }
}

#[tokio::test]
async fn an_annotation_of_the_wrong_form_is_named_and_costs_no_token() {
    let Some(scene) = Scene::new().await else { return };
    let [aws, azure, google] = scene.clouds();
    let daemon =
        [&aws, &azure, &google].iter().fold(scene.daemon(), |daemon, one| one.cloud.enable(daemon));
    let daemon = daemon.start().await;
    let cases = [
        (&aws, aws.annotation, "reader"),
        (&azure, azure.annotation, "my client"),
        (&azure, "azure.workload.identity/tenant-id", "tenant/oauth2?x="),
        (&google, google.annotation, "projects/1/providers/k8s"),
        (&google, "iam.gke.io/gcp-service-account", "reader/x@acme.iam.gserviceaccount.com"),
    ];
    for (n, (one, key, value)) in cases.into_iter().enumerate() {
        let (name, mut annotations) = (format!("app-{n}"), json!({one.annotation: one.trusting}));
        annotations[key] = value.into();
        scene.annotate(&scene.team, &name, annotations).await;
        let answer = daemon.config(&one.cloud.image, &as_account(&scene.team, &name)).await;
        assert_mentions(
            &answer.fails_with(Code::Unavailable, "PROVIDER_FAILED"),
            &[&format!("{key} is not")],
        );
        assert!(one.cloud.identity_service.calls().is_empty());
    }
    assert_eq!(scene.token_requests(), 0);
}

#[tokio::test]
async fn without_the_flag_annotations_change_nothing() {
    let Some(scene) = Scene::new().await else { return };
    let [aws, ..] = scene.clouds();
    scene.annotate(&scene.team, "app", json!({aws.annotation: aws.distrusting})).await;
    let daemon = aws.cloud.enable(scene.internet.attach(scene.account.daemon()));
    let daemon = daemon.args(&["--source-namespace=aws=*"]).start().await;
    daemon.config(&aws.cloud.image, &as_account(&scene.team, "app")).await.unwrap();
    assert_eq!((aws.own_exchanges(), scene.token_requests()), (1, 0));
}

#[tokio::test]
async fn on_gke_the_pool_is_the_clusters_and_a_google_account_can_be_impersonated() {
    const EMAIL: &str = "reader@acme.iam.gserviceaccount.com";
    let Some(scene) = Scene::new().await else { return };
    let (google, team) = (Cloud::google(&scene.internet), &scene.team);
    let metadata = Service::start(None, |call| {
        assert_eq!(call.header("metadata-flavor"), "Google");
        match call.line().trim_start_matches("GET /computeMetadata/v1/") {
            "project/project-id" => "acme",
            "instance/attributes/cluster-location" => "europe-west1",
            "instance/attributes/cluster-name" => "prod",
            other => panic!("{other}"),
        }
    });
    let (verifier, issuer) = (scene.verifier.clone(), google.issuer.clone());
    let subjects = [scene.subject("direct"), scene.subject("app")];
    let _sts = scene.internet.service("sts.googleapis.com", move |call| {
        let cluster = "https://container.googleapis.com/v1/projects/acme/locations/europe-west1/clusters/prod";
        assert_eq!(call.field("audience"), format!("identitynamespace:acme.svc.id.goog:{cluster}"));
        let claims = verifier.claims(call.field("subject_token"), "acme.svc.id.goog");
        match subjects.iter().position(|subject| claims["sub"] == *subject).unwrap() {
            0 => issuer.oauth_answer(),
            _ => Json(json!({"access_token": "federated", "expires_in": 3600})),
        }
    });
    let issuer = google.issuer.clone();
    let iam = scene.internet.service("iamcredentials.googleapis.com", move |call| {
        assert_eq!(
            call.line(),
            format!("POST /v1/projects/-/serviceAccounts/{EMAIL}:generateAccessToken")
        );
        assert_eq!(call.header("authorization"), "Bearer federated");
        let token = &issuer.oauth_answer()["access_token"];
        Json(json!({"accessToken": token, "expireTime": "2999-01-01T00:00:00Z"}))
    });
    scene.annotate(team, "direct", json!({"iam.gke.io/enable-wi-image-pull": "true"})).await;
    scene.annotate(team, "app", json!({"iam.gke.io/gcp-service-account": EMAIL})).await;

    let daemon = scene.daemon().env("GCE_METADATA_HOST", &metadata.server.host());
    let daemon = google.allow(&google.registry.host, daemon).start().await;
    for name in ["direct", "app", "app"] {
        daemon.fresh_config(&google.image, &as_account(team, name)).await.unwrap();
    }
    assert_eq!((metadata.calls().len(), iam.calls().len()), (3, 1));
}
