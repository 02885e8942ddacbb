//! What real kustomize, Helm and Git make of the results.

use super::*;

#[tokio::test]
async fn kustomize_renders_the_new_images_and_nothing_else_differs() {
    // kubectl has kustomize built in.
    let Some(kubectl) = tools::find("kubectl") else { return };
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0"]);
    project.push("db", &["16.9", "16.10"]);
    project.push("proxy", &["v2.0", "v2.1"]);
    project.write("base/pod.yaml", &pod_of(&["placeholder", "HOST/db", "HOST/proxy:v2.0"]));
    project.write("base/kustomization.yaml", "resources: [pod.yaml]\n");
    let [old, new] = ["1.0.0", "1.1.0"].map(digest_of);
    let images = format!(
        "- name: placeholder\n  newName: HOST/app\n  newTag: 1.0.0\n  digest: {old}\n- {{name: 'HOST/db', newTag: '16.9'}}\n"
    );
    project.write("prod/kustomization.yaml", &format!("resources: [../base]\nimages:\n{images}"));
    let render =
        || Cli::program(&kubectl).args(&["kustomize", &project.folder.path("prod")]).stdout();

    let before = render().await;
    project.update(&[".", "--write"]).stdout().await;
    let moves =
        [(&*old, &*new), ("app:1.0.0", "app:1.1.0"), ("db:16.9", "db:16.10"), ("v2.0", "v2.1")];
    assert_eq!(
        render().await,
        moves.iter().fold(before, |text, (from, to)| text.replace(from, to))
    );

    project.update(&[".", "--write", "--pin"]).stdout().await;
    let pins =
        [format!("db:16.10@{}", digest_of("16.10")), format!("proxy:v2.1@{}", digest_of("v2.1"))];
    assert_has(&render().await, &[&pins[0], &pins[1]]);
}

#[tokio::test]
async fn helm_renders_the_new_tag_from_values_and_from_a_helm_release() {
    let Some(helm) = tools::find("helm") else { return };
    let project = Project::new();
    project.push("db", &["16.9", "16.10"]);
    project.write("chart/Chart.yaml", "apiVersion: v2\nname: db\nversion: 1.0.0\n");
    let image = "{{ .Values.image.repository }}:{{ .Values.image.tag }}{{ with .Values.image.digest }}@{{ . }}{{ end }}";
    project.write("chart/templates/pod.yaml", &pod_of(&[image]));
    project
        .write("chart/values.yaml", "image:\n  repository: HOST/db\n  tag: 16.9\n  digest: \"\"\n");
    let release = "apiVersion: helm.toolkit.fluxcd.io/v2\nkind: HelmRelease\nspec:\n  chart: {spec: {version: 16.9}}\n  values:\n    image: {repository: HOST/db, tag: 16.9}\n";
    project.write("release.yaml", release);
    let chart = project.folder.path("chart");
    let render =
        |flags: &[&str]| Cli::program(&helm).args(&["template", &chart]).args(flags).stdout();

    let before = render(&[]).await;
    project.update(&[".", "--write"]).stdout().await;
    assert_eq!(render(&[]).await, before.replace("db:16.9", "db:16.10"));
    assert_eq!(project.read("release.yaml"), release.replace("tag: 16.9", "tag: \"16.10\""));

    project.update(&[".", "--write", "--pin"]).stdout().await;
    let pinned = format!("db:16.10@{}\n", digest_of("16.10"));
    assert_has(&render(&[]).await, &[&pinned]);
    project.write("of-release", project.read("release.yaml").lines().last().unwrap());
    let values = project.folder.path("of-release");
    assert_has(&render(&["--values", &values, "--set", "image.digest="]).await, &[&pinned]);
}

#[tokio::test]
async fn git_applies_the_patch_to_the_same_effect_as_write() {
    let Some(git) = tools::find("git") else { return };
    let project = Project::new();
    project.push("app", &["1.0.0", "1.1.0"]);
    let files = [
        ("a b/é.yaml", "\u{feff}image: HOST/app:1.0.0\r\nlast: line\r\n".to_owned()),
        ("pod.yaml", pod_of(&["HOST/app:1.0.0"; 3])),
        ("values.yaml", "image: HOST/app:1.0.0".to_owned()),
    ];
    files.iter().for_each(|(name, text)| project.write(name, text));
    let patch = project.update(&["./", "--diff"]).stdout().await;
    Cli::program(git)
        .args(&["apply", "-"])
        .current_dir(&project.folder)
        .stdin(patch)
        .stdout()
        .await;
    for (name, text) in files {
        assert_eq!(project.read(name), text.replace("1.0.0", "1.1.0"));
    }
}
