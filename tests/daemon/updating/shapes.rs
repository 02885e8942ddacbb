//! The ways in which people and popular charts write an image, and a comment beside it.

use super::*;

/// Checks what comes of the images in each text, where `app` has the tags 1.4.0, 1.4.2 and 1.5.0.
async fn check(cases: &[(&str, &[&str])]) -> Output {
    let project = Project::new();
    project.push("app", &["1.4.0", "1.4.2", "1.5.0"]);
    for (n, (text, _)) in cases.iter().enumerate() {
        project.write(&format!("{n:02}.yaml"), &text.replace("OLD", &digest_of("1.4.0")));
    }
    // A name whose registry was missed would be Docker Hub's, which a test must not ask.
    let proxy = format!("http://{}", project.registry.host);
    let output = project.update(&[".", "-o", "json"]).env("HTTPS_PROXY", &proxy).run().await;
    let expected: Vec<&str> =
        cases.iter().flat_map(|(_, expected)| expected.iter().copied()).collect();
    assert_eq!(outcomes(&output.stdout), expected, "{output:?}");
    assert_eq!(output.code, Some(0));
    output
}

#[tokio::test]
async fn a_comment_counts_wherever_it_is_beside_its_image_and_a_stray_one_is_named() {
    let output = check(&[
        ("a: 1 # imgmeta: patch\nimage: HOST/app:1.4.0 # like imgmeta:0.2\n", &["1.5.0"]),
        ("# imgmeta: ignore\nimage:\n  repository: HOST/app\n  tag: 1.4.0\n", &["IGNORED"]),
        ("image: # imgmeta: ignore\n  repository: HOST/app\n  tag: 1.4.0\n", &["IGNORED"]),
        ("image:\n  repository: HOST/app # imgmeta: patch\n  tag: 1.4.0\n", &["1.4.2"]),
        ("# imgmeta: ignore\n# because of a bug\nimage: HOST/app:1.4.0\n", &["IGNORED"]),
        ("containers:\n# imgmeta: patch\n- name: a\n  image: HOST/app:1.4.0\n", &["1.4.2"]),
        ("image: HOST/app:1.4.0 # for bug 12, imgmeta: ignore\n", &["IGNORED"]),
        (
            "b:\n  image: &i HOST/app:1.4.0\na:\n  image: *i # imgmeta: ignore\n",
            &["IGNORED", "HELD"],
        ),
        ("image: HOST/app:1.4.0 # {\"$imagepolicy\": \"a:b\"} # imgmeta: patch\n", &["1.4.2"]),
    ])
    .await;
    assert_has(&output.stderr, &["00.yaml:1: this imgmeta comment is beside no image"]);
    assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
}

#[tokio::test]
async fn the_usual_keys_of_charts_and_operators_are_read() {
    check(&[
        ("image: {registry: ~, defaultRegistry: HOST, repository: app, tag: 1.4.0}", &["1.5.0"]),
        ("pilot: {hub: HOST, image: app, tag: 1.4.0}", &["1.5.0"]),
        ("global: {image: {registry: HOST}}\nweb: {image: {image: app, tag: 1.4.0}}", &["1.5.0"]),
        ("imageRegistry: HOST\nimage: {repository: app, release: 1.4.0}", &["1.5.0"]),
        ("spec: {imageName: HOST/app:1.4.0}", &["1.5.0"]),
        ("kustomize: {images: [api=HOST/app:1.4.0, HOST/app:1.4.2]}", &["1.5.0", "1.5.0"]),
        ("- {op: replace, path: /spec/containers/0/image, value: HOST/app:1.4.0}", &["1.5.0"]),
        ("images: {tags: {api: HOST/app:1.4.0}}", &["1.5.0"]),
        ("pattern: {containers: [{image: '!*:latest'}]}", &["IGNORED"]),
    ])
    .await;
}

#[tokio::test]
async fn a_tag_does_not_move_away_from_a_digest_or_version_beside_it() {
    let output = check(&[
        ("image: {repository: HOST/app, tag: 1.4.0, genericDigest: OLD}", &["HELD"]),
        ("image: {repository: HOST/app, tag: 1.4.0, digest: OLD, digestChroot: OLD}", &["HELD"]),
        ("spec: {image: HOST/app:1.4.0, version: 1.4.0}", &["HELD"]),
        ("image: HOST/app\nimageTag: 1.4.0\nimageDigest: OLD", &["1.5.0"]),
    ])
    .await;
    assert_has(&output.stdout, &["genericDigest", &digest_of("1.5.0")]);
}
