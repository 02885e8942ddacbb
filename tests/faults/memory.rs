//! Peak memory under replies and images that are built to exhaust it.

use std::io::Write;

use axum::response::{IntoResponse, Response};
use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::shorthand::*;

/// A debug build maps over 40 MiB of its own code, of which only 16 count here.
#[track_caller]
fn assert_peak_under(daemon: &Daemon, mebibytes: usize) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.process.id())).unwrap();
    let read = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() / KIB
    };
    let (peak, code) = (read("VmHWM:"), read("RssFile:"));
    println!("peak resident memory: {peak} MiB, with {code} MiB of code");
    assert!(peak - code.saturating_sub(16) < mebibytes);
}

/// About 256 KiB that inflate to 256 MiB.
fn gzip_bomb() -> Response {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    let mut compress_more = || {
        encoder.write_all(&[b' '; 256 * KIB]).and_then(|()| encoder.flush()).unwrap();
        std::mem::take(encoder.get_mut())
    };
    let body = [compress_more(), compress_more().repeat(1023)].concat();
    ([("content-encoding", "gzip")], body).into_response()
}

/// Puts `reply` in the place of each kind of body in turn.
async fn is_refused_in_every_role(reply: fn() -> Response) {
    let ((registry, image), daemon) = (private_image(Auth::Bearer), daemon(&[]).await);
    registry.make_public("app");
    let in_place_of = |kind| {
        registry.replace(move |r| (r.kind == kind && r.status == 200).then(reply));
    };

    for (kind, name) in [(Kind::Token, "the token reply"), (Kind::Manifest, "the manifest")] {
        in_place_of(kind);
        daemon.config(&image, &anonymous()).await.is_too_large(name);
    }
    in_place_of(Kind::Tags);
    daemon.tags(&registry.reference("app"), &anonymous()).await.is_too_large("a page of tags");
    in_place_of(Kind::Referrers);
    daemon.referrers(&image).await.is_too_large("a page of referrers");

    // A blob has a stated size too, so either reason is right.
    in_place_of(Kind::Blob);
    let sbom = registry.push("app", &Manifest::artifact("application/spdx+json", "{}"));
    for failure in [
        daemon.config(&image, &anonymous()).await.unwrap_err(),
        daemon.artifact(&sbom, 0).await.unwrap_err(),
    ] {
        assert!(matches!(&*reason(&failure), "TOO_LARGE" | "DIGEST_MISMATCH"), "{failure}");
    }

    registry.replace(move |_| Some((status(403), reply())));
    daemon.fresh_config(&image, &anonymous()).await.is_refused();
    assert_peak_under(&daemon, 64);
}

#[tokio::test]
async fn a_reply_of_256_mebibytes_leaves_the_peak_under_64() {
    is_refused_in_every_role(|| ([("content-length", 256 * MIB)], spaces(4096)).into_response())
        .await;
}

#[tokio::test]
async fn an_endless_reply_leaves_the_peak_under_64_mebibytes() {
    is_refused_in_every_role(|| endless().into_response()).await;
}

#[tokio::test]
async fn a_gzip_bomb_leaves_the_peak_under_64_mebibytes() {
    is_refused_in_every_role(gzip_bomb).await;
}

#[tokio::test]
async fn a_config_of_countless_tiny_values_leaves_the_peak_under_64_mebibytes() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let labels: String = (0..370_000).map(|n| format!(r#","{n:x}":"""#)).collect();
    let words = r#","""#.repeat(1_390_000);
    for field in [format!(r#""Labels":{{"":""{labels}}}"#), format!(r#""Cmd":[""{words}]"#)] {
        let config = format!(r#"{{"architecture":"amd64","config":{{{field}}}}}"#);
        let image = registry.push("app", &Image::new("").raw_config(config).build());
        daemon.config(&image, &anonymous()).await.map(drop).is_too_large("limit");
    }
    assert_peak_under(&daemon, 64);
}

#[tokio::test]
async fn an_index_of_many_large_configs_is_not_held_whole() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let large = image_with_config_of(2 * MIB);
    registry.push("app", &large);
    // Without a platform in the index, each entry's config has to be read to learn it.
    let entry = |n| {
        let mut entry = Manifest { blobs: Vec::new(), listing: json!({}), ..large.clone() };
        entry.body["annotations"] = json!({"copy": format!("{n}")});
        entry
    };
    let image = registry.push("app:v1", &Manifest::index(Vec::from_iter((0..100).map(entry))));

    daemon.config(&image, &anonymous()).await.map(drop).is_too_large("limit");
    assert_peak_under(&daemon, 128);
}

#[tokio::test]
async fn a_pod_of_many_containers_does_not_multiply_a_large_config() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let image = registry.push("app:v1", &image_with_config_of(MIB));

    match daemon.resolve_pod("team", &pod_of(&[image.as_str(); 256])).await {
        Ok(containers) => assert_eq!(containers[255].failure.as_ref().unwrap().reason, "TOO_LARGE"),
        failure => failure.map(drop).is_too_large("limit"),
    }
    assert_peak_under(&daemon, 128);
}

#[tokio::test]
async fn a_hundred_thousand_tags_are_streamed_in_small_messages_and_little_memory() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    let tags = numbered(100_000);
    registry.push_tags("app", &tags, &Manifest::image("/app"));

    let request = ListTagsRequest { repository: registry.reference("app"), ..Default::default() };
    let mut client = daemon.client().max_decoding_message_size(64 * KIB);
    let mut stream = client.list_tags(request).await.unwrap().into_inner();
    let mut listed = Vec::new();
    while let Some(batch) = next(&mut stream).await.unwrap() {
        assert_eq!(batch.listed, 100_000);
        listed.extend(batch.tags);
    }
    assert!(listed == tags, "{} tags were listed", listed.len());
    assert!(registry.requests().len() <= 101);
    assert_peak_under(&daemon, 64);
}
