//! `imgmeta update`, with no cluster.

use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

#[tokio::test]
async fn files_change_only_under_write_and_each_repository_is_listed_once() {
    let project = Project::new();
    project.push("app", &["1.4.0", "1.4.2", "1.5.0", "2.0.0"]);
    project.push("db", &["16.9", "16.10", "17.0"]);
    let pod = format!(
        "\u{feff}# é\n{}",
        pod_of(&["'HOST/app:1.4.0'  # ours", "HOST/app:1.4.2", "HOST/app:latest"])
    );
    let pod = pod.replace('\n', "\r\n");
    project.write("base/pod.yaml", &pod);
    project.write(
        "values.yaml",
        "db:\n  image:\n    registry: HOST\n    repository: db\n    tag: 16.9",
    );
    fs::set_permissions(project.folder.path("values.yaml"), fs::Permissions::from_mode(0o640))
        .unwrap();

    let table = project.update(&["."]).stdout().await;
    assert_has(&table, &["base/pod.yaml:7", "1.4.0     1.5.0", "values.yaml:5", "16.10"]);
    assert_eq!(project.registry.count(|request| request.kind == Kind::Tags), 2);
    project.update(&[".", "--check"]).exits_with(6).await;
    assert_eq!(project.read("base/pod.yaml"), pod);

    project.update(&[".", "--write"]).stdout().await;
    assert_eq!(
        project.read("base/pod.yaml"),
        pod.replace("1.4.0", "1.5.0").replace("1.4.2", "1.5.0")
    );
    assert!(project.read("values.yaml").ends_with("tag: \"16.10\""));
    let mode = fs::metadata(project.folder.path("values.yaml")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    assert_eq!(project.update(&[".", "--check"]).stdout().await, "");
}

#[tokio::test]
async fn a_comment_comes_before_an_annotation_and_that_before_the_flag() {
    let project = Project::new();
    project.push("app", &["1.4.0", "1.4.2", "1.5.0", "1.6.0", "2.0.0"]);
    let comments = [
        "",
        "",
        "",
        "# imgmeta: semver:>=1.4 <1.6",
        "# imgmeta: ignore",
        r"# imgmeta: minor; exclude=^1\.6; exclude=^1\.5",
        r#"# {"$imagepolicy": "flux-system:app"}"#,
        "# imgmeta: newest",
    ];
    let images = comments.map(|comment| format!("HOST/app:1.4.0 {comment}"));
    let annotations = "  annotations:\n    imgmeta/policy.c1: patch\n    imgmeta/policy.c2: ''\n    imgmeta/policy.c3: patch\n";
    project.write("pod.yaml", &(pod_of(&images.each_ref().map(String::as_str)) + annotations));
    project.write("values.yaml", "image:\n  # imgmeta: repository=HOST/app\n  tag: 1.4.0\n");

    let output = project.update(&[".", "--level", "major", "-o", "json"]).run().await;
    let expected =
        ["2.0.0", "1.4.2", "IGNORED", "1.5.0", "IGNORED", "1.4.2", "IGNORED", "UNCHECKED", "2.0.0"];
    assert_eq!(outcomes(&output.stdout), expected);
    assert_eq!(output.code, Some(5));
    assert_has(&output.stderr, &["pod.yaml:20 could not be checked", "\"newest\""]);
}

#[tokio::test]
async fn a_pinned_tag_moves_with_its_digest_and_pin_adds_one() {
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0", "latest"]);
    let [old, new, latest] = ["1.0.0", "1.1.0", "latest"].map(digest_of);
    let images = |images: [String; 4]| pod_of(&images.each_ref().map(String::as_str));
    let untouched = format!("HOST/app@{old}");
    project.write(
        "pod.yaml",
        &images([
            format!("HOST/app:1.0.0@{old}"),
            format!("HOST/app:latest@{old}"),
            "HOST/app".into(),
            untouched.clone(),
        ]),
    );
    let values = |tag: &str, digest: &str| {
        format!(
            "image: {{repository: HOST/app, tag: {tag}, sha: {}}}\n",
            &digest["sha256:".len()..]
        )
    };
    project.write("values.yaml", &values("1.0.0", &old));

    project.update(&[".", "--write", "--pin"]).stdout().await;
    let latest = format!("HOST/app:latest@{latest}");
    assert_eq!(
        project.read("pod.yaml"),
        images([format!("HOST/app:1.1.0@{new}"), latest.clone(), latest, untouched])
    );
    assert_eq!(project.read("values.yaml"), values("1.1.0", &new));
    project.update(&[".", "--check", "--pin"]).stdout().await;
}

#[tokio::test]
async fn what_cannot_be_read_or_checked_is_named_and_the_rest_is_written() {
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0"]);
    project.write(
        "pod.yaml",
        &pod_of(&["HOST/app:1.0.0", "HOST/absent:1.0.0", "me:hunter2@HOST/app:1"]),
    );
    project.write("chart/Chart.yaml", "name: web\n");
    project.write("chart/templates/pod.yaml", &pod_of(&["HOST/app:1.0.0 # {{ .Chart.Name }}"]));
    project.write("loose.yaml", "image: {{ .Values.image }}\n");
    project.write("broken.yaml", "password: 'hunter2\n");
    project.write("sealed.yaml", "image: HOST/app:1.0.0\nsops: {mac: abc}\n");
    project.write("map.yaml", "apiVersion: v1\nkind: ConfigMap\ndata: {image: 'HOST/app:1.0.0'}\n");
    project.folder.write("wide.yaml", b"\xff\xfea\0");

    let output = project.update(&[".", "--write"]).run().await;
    assert_eq!(output.code, Some(5), "{output:?}");
    assert_has(&output.stdout, &["absent", "(not checked)"]);
    let skipped = [
        "chart/templates/pod.yaml is skipped: it is a template",
        "loose.yaml is skipped: it is a template",
        "broken.yaml is skipped: line",
        "SOPS",
        "UTF-16",
    ];
    assert_has(&output.stderr, &skipped);
    assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
    assert_has(&project.read("pod.yaml"), &["app:1.1.0"]);
    for name in ["chart/templates/pod.yaml", "sealed.yaml", "map.yaml"] {
        assert_has(&project.read(name), &["app:1.0.0"]);
    }
    assert_has(&project.update(&["nowhere"]).exits_with(2).await, &["nowhere"]);
    assert_has(&project.update(&[".", "--exclude", "("]).exits_with(2).await, &["--exclude"]);
}

#[tokio::test]
async fn a_link_is_followed_only_within_the_tree_and_stays_a_link() {
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0"]);
    let pod = pod_of(&["HOST/app:1.0.0"]);
    project.write("outside/pod.yaml", &pod);
    project.write("tree/real.yaml", &pod);
    for (link, target) in [
        ("file.yaml", "../outside/pod.yaml"),
        ("folder", "../outside"),
        ("alias.yaml", "real.yaml"),
        ("loop", "."),
    ] {
        symlink(target, project.folder.path(&format!("tree/{link}"))).unwrap();
    }
    for paths in [&["tree"][..], &["tree/file.yaml", "tree/folder"]] {
        let notes = project.update(paths).args(&["--write"]).exits_with(0).await;
        assert_has(&notes, &["tree/file.yaml is skipped", "tree/folder is skipped"]);
    }
    assert_eq!(project.read("outside/pod.yaml"), pod);
    assert_has(&project.read("tree/real.yaml"), &["app:1.1.0"]);
    assert!(fs::symlink_metadata(project.folder.path("tree/alias.yaml")).unwrap().is_symlink());
}

#[tokio::test]
async fn a_file_that_changes_meanwhile_is_not_overwritten() {
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0"]);
    project.write("pod.yaml", &pod_of(&["HOST/app:1.0.0"]));
    let gate = project.registry.hold(|request| request.kind == Kind::Tags);
    let edit = async {
        gate.reached_by(1).await;
        project.write("pod.yaml", "edited: true\n");
        gate.open();
    };
    let (said, ()) = tokio::join!(project.update(&[".", "--write"]).exits_with(1), edit);
    assert_has(&said, &["changed since it was read"]);
    assert_eq!(project.read("pod.yaml"), "edited: true\n");
}

#[tokio::test]
async fn images_that_share_an_anchored_tag_move_together_or_not_at_all() {
    let project = Project::new();
    project.push("api", &["1.0.0", "1.1.0"]);
    project.push("worker", &["1.0.0"]);
    let values = "apiImage: {repository: HOST/api, tag: &v 1.0.0}\nworkerImage: {repository: HOST/worker, tag: *v}\n";
    project.write("values.yaml", values);
    assert_has(
        &project.update(&[".", "--write"]).exits_with(0).await,
        &["api:1.0.0: it could move", "anchor"],
    );
    assert_eq!(project.read("values.yaml"), values);

    project.push("worker", &["1.1.0"]);
    project.update(&[".", "--write"]).stdout().await;
    assert_eq!(project.read("values.yaml"), values.replace("1.0.0", "1.1.0"));
}

#[tokio::test]
async fn the_users_own_login_reads_a_private_registry() {
    let project = Project { registry: Registry::start(Auth::Bearer), folder: Folder::new() };
    project.push("app", &["1.0.0", "1.1.0"]);
    project.registry.allow("alice", "app");
    project.write("pod.yaml", &pod_of(&["HOST/app:1.0.0"]));
    assert_has(&project.update(&["."]).exits_with(5).await, &["CREDENTIALS_REJECTED"]);
    let as_alice =
        project.update(&[".", "-o", "json"]).logged_in(&project.registry.docker_config("alice"));
    assert_eq!(outcomes(&as_alice.stdout().await), ["1.1.0"]);
}

#[tokio::test]
async fn markdown_has_one_row_for_a_change_and_says_what_was_passed_over() {
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0"]);
    project.registry.push("app:1.2.0", &Manifest::image("amd64 alone"));
    for name in ["a.yaml", "b|`c.yaml"] {
        project.write(name, &pod_of(&["HOST/app:1.0.0"]));
    }
    let text = project.update(&[".", "-o", "markdown"]).stdout().await;
    assert_has(
        &text,
        &[
            "/app` | `1.0.0` | `1.1.0` | `a.yaml:6`, `b\\|'c.yaml:6` |\n",
            "passed over 1.2.0: it lacks linux/arm64",
        ],
    );
    Cli::new(&["tags", "app", "-o", "markdown"]).exits_with(2).await;
}

#[tokio::test]
async fn an_image_whose_newer_tags_all_fail_a_gate_is_held_and_passes_the_check() {
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0"]);
    project.write("prod.json", r#"{"image": "HOST/app:1.0.0"}"#);
    let report = project.update(&["prod.json", "--check", "--min-age", "3d", "-o", "json"]);
    assert_eq!(outcomes(&report.stdout().await), ["HELD"]);
    assert!(outcomes(&project.update(&[".", "-o", "json"]).stdout().await).is_empty());
}
