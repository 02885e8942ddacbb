//! Finding what is attached to an image, and reading it within its caps.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::{
    Json,
    response::{IntoResponse, Redirect, Response},
};
use referrer::Discovery;
use serde_json::json;
use tonic::Code;

use crate::shorthand::*;

const SBOM: &str = "application/spdx+json";

/// The one image of [`public_image`].
fn subject() -> Manifest {
    Manifest::image("/app")
}

fn sbom(content: &str) -> Manifest {
    Manifest::artifact(SBOM, content).attached_to(&subject())
}

/// The tag under which `suffix` is attached to the subject. Empty gives the fallback index's.
fn attachment_tag(suffix: &str) -> String {
    subject().digest().replace(':', "-") + suffix
}

fn found(answer: &ListReferrersResponse) -> Vec<(String, Discovery)> {
    let digest = |referrer: &Referrer| referrer.manifest.as_ref().unwrap().digest.clone();
    answer.referrers.iter().map(|referrer| (digest(referrer), referrer.discovery())).collect()
}

/// Serves the referrers API from `page`, which is given the page's number.
fn paged(registry: &Registry, page: impl Fn(usize) -> Response + Send + Sync + 'static) {
    registry.replace(move |request| {
        let number = request.params.get("page").map_or(0, |page| page.parse().unwrap());
        (request.kind == Kind::Referrers).then(|| page(number))
    });
}

fn page_of(referrer: &Manifest, next: Option<usize>) -> Response {
    let link = next.map(|next| [("link", format!(r#"<?page={next}>; rel="next""#))]);
    (link, Json(json!({"manifests": [referrer.descriptor()]}))).into_response()
}

#[tokio::test]
async fn every_page_of_the_api_is_read_and_filtered_by_type() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    let attached = [sbom("1"), Manifest::artifact("application/x.signature", "2"), sbom("3")];
    let [first, second, third] = attached.each_ref().map(|each| (each.digest(), Discovery::Api));
    paged(&registry, move |n| page_of(&attached[n], (n < 2).then_some(n + 1)));

    let answer = daemon.referrers(&image).await.unwrap();
    assert_eq!(found(&answer), [first.clone(), second, third.clone()]);
    assert_eq!(answer.digest, subject().digest());
    let request = ListReferrersRequest { image, artifact_type: SBOM.into(), ..Default::default() };
    let answer = daemon.client().list_referrers(request).await.unwrap();
    assert_eq!(found(answer.get_ref()), [first, third]);
}

#[tokio::test]
async fn a_registry_without_the_api_is_asked_for_the_fallback_tag() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    let tag = format!("app:{}", attachment_tag(""));
    registry.disable_referrers_api();
    assert_eq!(found(&daemon.referrers(&image).await.unwrap()), []);
    registry.push(&tag, &Manifest::image("/no-index"));
    assert_eq!(found(&daemon.referrers(&image).await.unwrap()), []);

    registry.push(&tag, &Manifest::index([sbom("1")]));
    for code in [404, 400, 405, 406, 200] {
        paged(&registry, move |_| (status(code), "<html>Welcome</html>").into_response());
        let answer = daemon.referrers(&image).await.unwrap();
        assert_eq!(found(&answer), [(sbom("1").digest(), Discovery::FallbackTag)], "{code}");
    }
}

#[tokio::test]
async fn cosigns_tags_are_found_beside_the_api_and_can_be_read() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    registry.push("app", &sbom("1"));
    for kind in ["sig", "att", "sbom"] {
        // Cosign gives its artifacts an image's config, and keeps the signature in an annotation.
        let mut manifest = Manifest::artifact("application/vnd.dsse.envelope.v1+json", kind);
        manifest.body.as_object_mut().unwrap().remove("artifactType");
        manifest.body["config"]["mediaType"] = "application/vnd.oci.image.config.v1+json".into();
        manifest.body["layers"][0]["annotations"] = json!({"signature": kind});
        registry.push(&format!("app:{}", attachment_tag(&format!(".{kind}"))), &manifest);
    }

    let referrers = daemon.referrers(&image).await.unwrap().referrers;
    assert_eq!((referrers.len(), referrers[0].discovery()), (4, Discovery::Api));
    for (referrer, kind) in referrers[1..].iter().zip(["sig", "att", "sbom"]) {
        let artifact_type = format!("application/vnd.dev.cosign.artifact.{kind}.v1+json");
        assert_eq!(referrer.artifact_type, artifact_type);
        assert_eq!(referrer.discovery(), Discovery::CosignTag);
        let blob = daemon.artifact(&referrer.reference, 0).await.unwrap().blobs.remove(0);
        assert_eq!(blob.data, kind.as_bytes());
        assert_eq!(blob.layer.unwrap().annotations["signature"], kind);
    }
}

#[tokio::test]
async fn a_failure_at_any_step_never_reads_as_no_signatures() {
    let daemon = daemon(&[]).await;
    let tags =
        ["", ".sig", ".att", ".sbom"].map(|end| format!("manifests/{}", attachment_tag(end)));
    for step in tags.into_iter().chain([format!("referrers/{}", subject().digest())]) {
        for (code, expected) in
            [(429, "RATE_LIMITED"), (503, "REGISTRY_UNAVAILABLE"), (403, "CREDENTIALS_REJECTED")]
        {
            let ((registry, image), path) = (public_image(), step.clone());
            registry.disable_referrers_api();
            registry.replace(move |request| {
                let pause = (code == 429).then_some([("retry-after", "600")]);
                request.path.ends_with(&path).then(|| (status(code), pause, ()))
            });
            let failure = daemon.referrers(&image).await.expect_err(&step);
            assert_eq!(reason(&failure), expected, "{step}");
        }
    }
}

#[tokio::test]
async fn an_api_that_is_redirected_to_a_404_gives_way_to_the_fallback_tag() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    registry.push(&format!("app:{}", attachment_tag("")), &Manifest::index([sbom("1")]));
    paged(&registry, |_| Redirect::temporary("/nowhere").into_response());
    let answer = daemon.referrers(&image).await.unwrap();
    assert_eq!(found(&answer), [(sbom("1").digest(), Discovery::FallbackTag)]);
}

#[tokio::test]
async fn an_images_platforms_are_not_its_referrers() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let index = Manifest::multi_platform("/app");
    let (image, tag) = (registry.push("app:v1", &index), index.digest().replace(':', "-"));
    registry.disable_referrers_api();
    registry.push(&format!("app:{tag}.sig"), &index);
    for under_the_tag in [index, Manifest::multi_platform("/other")] {
        registry.push(&format!("app:{tag}"), &under_the_tag);
        assert_eq!(found(&daemon.referrers(&image).await.unwrap()), []);
    }
}

#[tokio::test]
async fn a_bundle_listed_under_its_configs_type_is_found_by_its_own() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    let mut bundle = sbom("1");
    bundle.listing["artifactType"] = "application/vnd.oci.empty.v1+json".into();
    registry.push(&format!("app:{}", attachment_tag("")), &Manifest::index([bundle.clone()]));
    let (artifact_type, freshness) = (SBOM.into(), ask_again());
    let request = ListReferrersRequest { image, artifact_type, freshness, ..Default::default() };
    for discovery in [Discovery::Api, Discovery::FallbackTag] {
        let answer = daemon.client().list_referrers(request.clone()).await.unwrap();
        assert_eq!(found(answer.get_ref()), [(bundle.digest(), discovery)]);
        registry.disable_referrers_api();
    }
}

#[tokio::test]
async fn a_place_that_refuses_is_a_warning_beside_what_another_holds() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    registry.push(&format!("app:{}", attachment_tag("")), &Manifest::index([sbom("1")]));
    type Place = fn(&Request) -> bool;
    let places: [(Place, Discovery); 2] = [
        (|request| request.reference.starts_with("sha256-"), Discovery::Api),
        (|request| request.kind == Kind::Referrers, Discovery::FallbackTag),
    ];
    for (refuses, discovery) in places {
        registry.replace(move |request| refuses(request).then(|| status(403)));
        let answer = daemon.referrers(&image).await.unwrap();
        assert_eq!(found(&answer), [(sbom("1").digest(), discovery)]);
        let cached = ListReferrersRequest { image: image.clone(), ..Default::default() };
        let cached = daemon.client().list_referrers(cached).await.unwrap().into_inner();
        assert_eq!(cached.cache(), CacheStatus::Hit);
        assert_names(&cached.warnings(), "403");
    }
}

#[tokio::test]
async fn an_sbom_does_not_make_a_refused_signature_read_as_none() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    registry.push(&format!("app:{}", attachment_tag("")), &Manifest::index([sbom("1")]));
    registry.replace(|request| request.reference.ends_with(".sig").then(|| status(403)));
    let artifact_type = "application/vnd.dev.cosign.artifact.sig.v1+json".to_owned();
    let request = ListReferrersRequest { image, artifact_type, ..Default::default() };
    daemon.client().list_referrers(request).await.is_refused();
}

#[tokio::test]
async fn a_mirror_hides_nothing_that_the_origin_holds() {
    let ((mut origin, image), (mirror, _), folder) =
        (public_image(), public_image(), Folder::new());
    folder
        .write(&format!("{}/hosts.toml", origin.host), format!("[host.'{}']", mirror.server.url()));
    let daemon = daemon(&["--hosts-dir", folder.root(), "--max-stale", "0s"]).await;
    mirror.disable_referrers_api();
    origin.push("app", &sbom("1"));
    let (bundle, signature) =
        ((sbom("1").digest(), Discovery::Api), (sbom("2").digest(), Discovery::CosignTag));
    assert_eq!(found(&daemon.referrers(&image).await.unwrap()), std::slice::from_ref(&bundle));
    origin.server.stop();
    daemon.referrers(&image).await.is_unavailable();

    mirror.push(&format!("app:{}", attachment_tag(".sig")), &sbom("2"));
    let answer = daemon.referrers(&image).await.unwrap();
    assert_eq!(found(&answer), std::slice::from_ref(&signature));
    assert_names(&answer.warnings(), &origin.host);
    origin.server.restart();
    assert_eq!(found(&daemon.referrers(&image).await.unwrap()), [signature, bundle]);
}

#[tokio::test]
async fn a_registry_that_hides_behind_404_does_not_make_an_image_look_unsigned() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let image = registry.push("app", &subject());
    registry.fail_with(404);
    daemon.referrers(&image).await.fails_with(Code::NotFound, "IMAGE_NOT_FOUND");

    let is_revoked = AtomicBool::new(false);
    registry.replace(move |_| is_revoked.swap(true, Ordering::Relaxed).then(|| status(404)));
    daemon.referrers(&image).await.fails_with(Code::NotFound, "IMAGE_NOT_FOUND");
}

#[tokio::test]
async fn a_list_of_referrers_is_whole_or_an_error() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    for code in [404, 400, 200, 503] {
        paged(&registry, move |page| match page {
            0 => page_of(&sbom("1"), Some(1)),
            _ => (status(code), "<html>Welcome</html>").into_response(),
        });
        daemon.referrers(&image).await.unwrap_err();
    }
    paged(&registry, |_| page_of(&sbom("1"), Some(1)));
    assert_names(&daemon.referrers(&image).await.is_unavailable(), "loop");

    let mut heavy = sbom("1");
    heavy.listing["annotations"] = json!({"padding": "x".repeat(MIB)});
    paged(&registry, move |page| page_of(&heavy, Some(page + 1)));
    daemon.referrers(&image).await.is_too_large("the list of referrers");
}

#[tokio::test]
async fn an_artifact_over_its_cap_is_refused_before_any_of_it_is_read() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let stating = |size: usize, layers| {
        let mut manifest = sbom("ten bytes.");
        manifest.body["layers"][0]["size"] = size.into();
        manifest.body["layers"] = vec![manifest.body["layers"][0].clone(); layers].into();
        registry.push("app", &manifest)
    };

    daemon.artifact(&stating(10, 1), 9).await.is_too_large("max_bytes");
    daemon.artifact(&stating(10, 2), 19).await.is_too_large("max_bytes");
    daemon.artifact(&stating(3 * MIB + 1, 1), 0).await.is_too_large(&(3 * MIB).to_string());
    daemon
        .artifact(&stating(16 * MIB + 1, 1), 99 * MIB)
        .await
        .is_too_large(&(16 * MIB).to_string());
    daemon.artifact(&stating(i64::MAX as usize, 3), 0).await.is_too_large("max_bytes");
    daemon.artifact(&stating(10, 129), 0).await.is_too_large("layers");
    let runnable = daemon.artifact(&registry.push("app", &subject()), 0).await;
    runnable.fails_with(Code::InvalidArgument, "INVALID_REQUEST");
    assert_eq!(registry.count(|request| request.kind == Kind::Blob), 0);

    assert_eq!(daemon.artifact(&stating(10, 128), 1280).await.unwrap().blobs.len(), 128);
    // The blob is cached by now, and still cannot pass for a smaller one.
    daemon.artifact(&stating(1, 1), 1).await.fails_with(Code::DataLoss, "DIGEST_MISMATCH");
}

#[tokio::test]
async fn an_artifact_of_sixteen_mebibytes_is_read_and_a_forged_one_is_not() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let largest = registry.push("app", &sbom(&"x".repeat(16 * MIB)));
    assert_eq!(daemon.artifact(&largest, 16 * MIB).await.unwrap().blobs[0].data.len(), 16 * MIB);

    registry.replace(|request| (request.kind == Kind::Blob).then_some("fake"));
    let forged = daemon.artifact(&registry.push("app", &sbom("real")), 0).await;
    forged.fails_with(Code::DataLoss, "DIGEST_MISMATCH");
}
