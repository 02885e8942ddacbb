//! Each limit takes what lies within it, and refuses the rest by name.

use axum::response::{IntoResponse, Redirect};
use serde_json::{Map, Value, json};
use tonic::Code;

use crate::shorthand::*;

#[tokio::test]
async fn a_manifest_or_config_may_have_four_mebibytes() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let read = async |manifest| daemon.config(&registry.push("app", &manifest), &anonymous()).await;
    let manifest_of = |bytes: usize| {
        let mut manifest = Manifest::image("/app");
        manifest.body["padding"] = "".into();
        manifest.body["padding"] = "x".repeat(bytes - manifest.bytes().len()).into();
        manifest
    };

    read(manifest_of(4 * MIB)).await.unwrap();
    read(manifest_of(4 * MIB + 1)).await.map(drop).is_too_large("the manifest");
    read(image_with_config_of(4 * MIB)).await.unwrap();
    registry.take_requests();
    read(image_with_config_of(4 * MIB + 1)).await.map(drop).is_too_large("the image config");
    assert_eq!(registry.count(|request| request.kind == Kind::Blob), 0);
}

#[tokio::test]
async fn a_token_reply_may_have_256_kibibytes() {
    let daemon = daemon(&[]).await;
    let read_with_reply_of = async |bytes: usize| {
        let (registry, image) = private_image(Auth::Bearer);
        let reply = json!({"token": registry.registry_token("alice", "app")}).to_string();
        let reply = " ".repeat(bytes - reply.len()) + &reply;
        registry.replace(move |request| (request.kind == Kind::Token).then(|| reply.clone()));
        daemon.config(&image, &registry.login("alice")).await
    };
    read_with_reply_of(256 * KIB).await.unwrap();
    read_with_reply_of(256 * KIB + 1).await.is_too_large("the token reply");
}

#[tokio::test]
async fn an_error_counts_by_its_status_however_long_or_slow_its_body() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    for body in [endless, stalled] {
        registry.replace(move |_| Some((status(403), body())));
        daemon.fresh_config(&image, &anonymous()).await.is_refused();
    }
    registry.replace(|_| Some(explained(403, &"long ".repeat(3000))));
    let said = daemon.fresh_config(&image, &anonymous()).await.is_refused();
    assert!(said.contains("long") && said.len() < KIB, "{said}");
}

#[tokio::test]
async fn ten_redirects_are_followed() {
    let daemon = daemon(&[]).await;
    let read_after = async |redirects: usize| {
        let (registry, image) = public_image();
        registry.replace(move |request| {
            let hop = request.params.get("hop").map_or(0, |hop| hop.parse().unwrap());
            (hop < redirects).then(|| Redirect::temporary(&format!("?hop={}", hop + 1)))
        });
        daemon.config(&image, &anonymous()).await
    };
    read_after(10).await.unwrap();
    read_after(11).await.is_too_large("redirects");
}

#[tokio::test]
async fn an_index_may_have_1024_entries_in_all_and_four_levels() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let read = async |manifest| daemon.config(&registry.push("app", &manifest), &anonymous()).await;
    let repeating = |child: Manifest, times| {
        let mut index = Manifest::index([child.clone()]);
        index.body["manifests"] = vec![child.descriptor(); times].into();
        index
    };
    let image = || Manifest::image("/app");
    let nested = |levels, width| (0..levels).fold(image(), |child, _| repeating(child, width));

    read(nested(1, 1024)).await.unwrap();
    read(nested(1, 1025)).await.is_too_large("1024 entries");
    read(nested(4, 1)).await.unwrap();
    read(nested(5, 1)).await.is_too_large("depth");
    // Four small documents that spell out a hundred million entries.
    read(nested(4, 100)).await.is_too_large("index entries");
}

#[tokio::test]
async fn one_look_up_reads_at_most_256_manifests_and_configs() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let platform = |n| Image::new("/app").platform(&format!("linux/cpu{n}")).build();
    let image = registry.push("app:v1", &Manifest::index(Vec::from_iter((0..200).map(platform))));
    let request = GetImageConfigRequest::new(&image, &anonymous());

    let all = GetImageConfigRequest { all_platforms: true, ..request.clone() };
    daemon.get(all).await.map(drop).is_too_large("manifests and configs");
    assert!(registry.requests().len() <= 257);

    let absent = GetImageConfigRequest { platform: "linux/amd64".into(), ..request };
    let said = daemon.get(absent).await.fails_with(Code::NotFound, "PLATFORM_NOT_FOUND");
    assert_eq!(said.matches("linux/cpu").count(), 32);
}

#[tokio::test]
async fn platforms_with_huge_names_still_give_an_error_that_clients_can_read() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let index_with_names_of = |length| {
        let platform = |n| Image::new("/app").platform(&format!("{n:o>length$}/{n:a>length$}"));
        let named = (0..40).map(|n| platform(n).build());
        Manifest::index(named.chain([Manifest::image("/app")]).collect::<Vec<_>>())
    };
    for length in [30, 60, 120, 1000] {
        let image = registry.push("app", &index_with_names_of(length));
        let request = GetImageConfigRequest::new(&image, &anonymous());
        let answer =
            daemon.get(GetImageConfigRequest { platform: "linux/s390x".into(), ..request });
        let said = answer.await.fails_with(Code::NotFound, "PLATFORM_NOT_FOUND");
        assert!(said.len() < 3000, "{length}: {} bytes", said.len());
    }
}

#[tokio::test]
async fn a_request_may_have_four_mebibytes_and_a_pod_1024_containers() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    let padded = |bytes| {
        let mut pod = pod_of(&[&image]);
        pod["metadata"] = json!({"annotations": {"padding": "x".repeat(bytes)}});
        pod
    };
    daemon.resolve_pod("team", &padded(4 * MIB - KIB)).await.unwrap();
    daemon.resolve_pod("team", &padded(4 * MIB)).await.is_too_large("the request");

    let containers = daemon.resolve_pod("team", &pod_of(&[image.as_str(); 1024])).await.unwrap();
    assert!(containers.iter().all(|container| container.failure.is_none()));
    let crowded = daemon.resolve_pod("team", &pod_of(&[image.as_str(); 1025])).await;
    crowded.is_too_large("1024 containers");

    let long = daemon.config(&registry.reference(&"x".repeat(MIB)), &anonymous()).await;
    assert!(long.fails_with(Code::InvalidArgument, "INVALID_REFERENCE").len() < KIB);
}

#[tokio::test]
async fn a_docker_config_is_limited_in_bytes_entries_and_matching_logins() {
    let ((registry, image), daemon) = (private_image(Auth::Basic), daemon(&[]).await);
    let read = async |config: String| daemon.config(&image, &inline(config)).await;
    let config_of = |count, key: &dyn Fn(usize) -> String| {
        let entry = |n| (key(n), json!({"username": format!("user{n}"), "password": "wrong"}));
        json!({"auths": (0..count).map(entry).collect::<Map<_, Value>>()}).to_string()
    };

    let login = registry.docker_config("alice");
    let padded = |bytes: usize| " ".repeat(bytes - login.len()) + &login;
    read(padded(MIB)).await.unwrap();
    read(padded(MIB + 1)).await.is_too_large("Docker config");

    let unrelated = |n| registry.reference(&format!("other{n}"));
    read(config_of(10_000, &unrelated)).await.is_refused();
    let crowded = read(config_of(10_001, &unrelated)).await;
    let said = crowded.fails_with(Code::FailedPrecondition, "MALFORMED_CREDENTIALS");
    assert_names(&said, "10000 entries");

    // The kubelet drops a key's query, so each of these names the registry.
    let matching = |n| format!("https://{}?{n}", registry.host);
    let said = read(config_of(128, &matching)).await.is_refused();
    assert!(said.len() < 3000 && said.contains("Explain lists all"), "{said}");
    read(config_of(129, &matching)).await.is_too_large("128 credentials");

    let near_misses = config_of(100, &unrelated);
    let request = ExplainRequest { image, identity: Some(inline(near_misses)), dry_run: true };
    assert_eq!(daemon.client().explain(request).await.unwrap().get_ref().warnings.len(), 16);
}

#[tokio::test]
async fn an_identity_may_list_64_pull_secrets() {
    let Some(team) = Team::new().await else { return };
    let (registry, image) = public_image();
    let daemon = team.daemon(&registry, &["--no-watch"]).await;
    let names = numbered(65);
    let names: Vec<_> = names.iter().map(String::as_str).collect();

    daemon.config(&image, &pod(&team.namespace, &names)).await.is_too_large("64 pull secrets");
    assert_eq!(team.cluster.count(&team.account, "get", "secrets"), 0);
    daemon.config(&image, &pod(&team.namespace, &names[..64])).await.unwrap();
}

#[tokio::test]
async fn a_page_of_bindings_has_at_most_a_thousand() {
    let Some(team) = Team::new().await else { return };
    let (registry, image) = public_image();
    for name in numbered(5) {
        let spec = cluster::objects::pod_spec(&[image.as_str(); 201], &[]);
        team.cluster.apply(&cluster::objects::workload("Pod", &team.namespace, &name, spec)).await;
    }
    let daemon = team.daemon(&registry, &["--no-warm"]).await;
    until("every binding", async || daemon.bindings("").await.is_ok_and(|all| all.len() == 1005))
        .await;

    let request = ListBindingsRequest { page_size: i32::MAX, ..Default::default() };
    let page = daemon.client().list_bindings(request).await.unwrap().into_inner();
    assert_eq!((page.bindings.len(), page.next_page_token.is_empty()), (1000, false));
}

#[tokio::test]
async fn the_number_of_hosts_in_metrics_is_bounded() {
    let daemon = daemon(&[]).await;
    let registries: Vec<_> = (0..66).map(|_| Registry::start(Auth::Anonymous)).collect();
    for registry in &registries {
        registry.replace(|_| Some((status(404), [("ratelimit-remaining", "9")]).into_response()));
        daemon.digest(&registry.reference("app"), &anonymous()).await.unwrap_err();
    }
    let metrics = daemon.metrics().await;
    let is_named = |registry: &&Registry| metrics.0.contains(&format!("\"{}\"", registry.host));
    assert_eq!(registries.iter().filter(is_named).count(), 64);
    assert!(metrics.sum("imgmeta_registry_requests_total", &[("host", "other")]) >= 2.);
}
