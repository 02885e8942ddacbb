//! Replies that mislead: a HEAD that disagrees with GET, and web pages.

use axum::response::{IntoResponse, Response};
use tonic::Code;

use crate::shorthand::*;

#[tokio::test]
async fn only_a_get_can_say_that_an_image_is_missing() {
    let daemon = daemon(&[]).await;
    for code in [404, 400, 403, 405, 500, 501] {
        let ((registry, image), subject) = (public_image(), Manifest::image("/app"));
        let signature = format!("app:{}.sig", subject.digest().replace(':', "-"));
        registry.push(&signature, &Manifest::artifact("application/x.signature", "signed"));
        registry.replace(move |request| request.is_head().then(|| status(code)));

        assert_eq!(daemon.digest(&image, &anonymous()).await.unwrap().digest, subject.digest());
        daemon.config(&image, &anonymous()).await.unwrap();
        assert_eq!(
            daemon.fresh_config(&image, &anonymous()).await.unwrap().cache(),
            CacheStatus::Revalidated
        );
        assert_eq!(daemon.referrers(&image).await.unwrap().referrers.len(), 1, "{code}");
        let absent = daemon.digest(&registry.reference("app:v2"), &anonymous()).await;
        absent.fails_with(Code::NotFound, "IMAGE_NOT_FOUND");
    }
}

#[tokio::test]
async fn a_web_page_gives_known_images_their_stale_answer_and_other_logins_nothing() {
    let pages: [fn() -> Response; 4] = [
        || web_page(200),
        || "\n<html>No type</html>".into_response(),
        || web_page(403),
        || web_page(404),
    ];
    let daemon = daemon(&[]).await;
    for page in pages {
        let (registry, _) = private_image(Auth::Bearer);
        let (images, alice) = (push_many(&registry, "app", 10), registry.login("alice"));
        all_succeed(look_up_all(&daemon, &images, &alice)).await;
        registry.replace(move |_| Some(page()));
        for image in &images {
            let answer = daemon.fresh_config(image, &alice).await.unwrap();
            assert_eq!((answer.cache(), &*answer.entrypoint()), (CacheStatus::Stale, "/app"));
            assert_names(&answer.warnings(), "web page");
        }
        daemon.config(&images[0], &registry.login("bob")).await.is_unavailable();
    }
}

#[tokio::test]
async fn a_web_page_is_named_and_not_blamed_on_the_image_whichever_request_it_answers() {
    let daemon = daemon(&[]).await;
    for kind in [Kind::Token, Kind::Manifest, Kind::Blob, Kind::Tags] {
        let (registry, image) = private_image(Auth::Bearer);
        registry.make_public("app");
        let (repository, nobody) = (registry.reference("app"), anonymous());
        let pinned = format!("{repository}@{}", Manifest::image("/app").digest());
        let artifact = registry.push("app:sbom", &Manifest::artifact("text/html", "<p>"));
        registry.replace(move |request| (request.kind == kind).then(|| web_page(200)));
        let answers = match kind {
            Kind::Tags => vec![daemon.tags(&repository, &nobody).await.map(drop)],
            _ => vec![
                daemon.config(&image, &nobody).await.map(drop),
                daemon.config(&pinned, &nobody).await.map(drop),
                daemon.artifact(&artifact, 0).await.map(drop),
            ],
        };
        answers.into_iter().for_each(|answer| assert_names(&answer.is_unavailable(), "web page"));
    }
}

#[tokio::test]
async fn a_page_that_refuses_one_path_of_a_working_registry_ends_access() {
    let daemon = daemon(&[]).await;
    for (code, expected) in
        [(401, "CREDENTIALS_REJECTED"), (403, "CREDENTIALS_REJECTED"), (404, "IMAGE_NOT_FOUND")]
    {
        let (registry, image) = public_image();
        daemon.config(&image, &anonymous()).await.unwrap();
        registry.replace(move |request| (request.kind == Kind::Manifest).then(|| web_page(code)));
        assert_eq!(reason(&daemon.fresh_config(&image, &anonymous()).await.unwrap_err()), expected);
    }
}

#[tokio::test]
async fn content_that_is_only_labelled_as_a_web_page_is_read() {
    let ((registry, image), daemon) = (public_image(), daemon(&[]).await);
    let report = registry.push("app", &Manifest::artifact("text/html", "<html>A report</html>"));
    registry.hook(|request, response| async move {
        ((request.kind != Kind::Manifest).then_some([("content-type", "text/html")]), response)
            .into_response()
    });
    daemon.config(&image, &anonymous()).await.unwrap();
    assert_eq!(daemon.tags(&registry.reference("app"), &anonymous()).await.unwrap(), ["v1"]);
    assert_eq!(daemon.artifact(&report, 0).await.unwrap().blobs[0].data, b"<html>A report</html>");
}
