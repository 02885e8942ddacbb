//! Files that are deployed together: a base under its kustomizations, and layers of Helm values.

use super::*;

impl Project {
    async fn outcomes(&self, flags: &[&str]) -> Vec<String> {
        outcomes(&self.update(&[".", "-o", "json"]).args(flags).stdout().await)
    }
}

#[tokio::test]
async fn a_tag_moves_only_if_each_repository_that_an_overlay_uses_has_it() {
    let project = Project::new();
    project.push("api", &["1.4.0", "1.5.0"]);
    project.push("fork", &["1.4.0", "1.7.0"]);
    project.write("base/pod.yaml", &pod_of(&["HOST/api:1.4.0"]));
    project.write("base/kustomization.yaml", "resources: [pod.yaml]\n");
    project.write("chart/values.yaml", "image: {repository: HOST/api, tag: 1.4.0}\n");
    project.write("chart/values-fork.yaml", "image: {repository: HOST/fork}\n");
    project.write("elsewhere/pod.yaml", &pod_of(&["HOST/api:1.4.0"]));
    project.write(
        "prod/kustomization.yaml",
        "resources: [../base]\nimages:\n- {name: HOST/api, newName: HOST/fork}\n",
    );
    assert_eq!(project.outcomes(&[]).await, ["HELD", "HELD", "1.5.0"]);
    assert_eq!(project.outcomes(&["--skip", "prod", "--skip", "chart"]).await, ["1.5.0"; 2]);

    project.registry.push("fork:1.5.0", &Manifest::multi_platform("rebuilt"));
    assert_eq!(project.outcomes(&[]).await, ["1.5.0"; 3]);
    assert_eq!(project.outcomes(&["--pin"]).await, ["HELD", "HELD", "1.5.0"]);
}

#[tokio::test]
async fn a_kustomizations_entry_takes_the_policy_of_the_workload_beneath_it() {
    let project = Project::new();
    project.push("api", &["1.4.0", "1.4.2", "1.5.0", "latest"]);
    project.write(
        "base/pod.yaml",
        &(pod_of(&["HOST/api"]) + "  annotations: {imgmeta/policy: patch}\n"),
    );
    project.write("base/kustomization.yaml", "resources: [pod.yaml]\n");
    project.write("other/pod.yaml", &pod_of(&["HOST/api:latest"]));
    let overlay = "resources: [../base]\nimages:\n- name: HOST/api\n  newTag: 1.4.0";
    project.write("prod/kustomization.yaml", overlay);
    project.write("staging/kustomization.yaml", &format!("{overlay} # imgmeta: minor"));
    assert_eq!(project.outcomes(&["--pin"]).await, ["IGNORED", "latest", "1.4.2", "1.5.0"]);
}

#[tokio::test]
async fn a_layer_of_values_takes_its_repository_from_the_base_and_their_pins_do_not_mix() {
    let project = Project::new();
    project.push("api", &["1.4.0", "1.4.2", "1.5.0"]);
    let base = "image: {repository: HOST/api, tag: 1.4.0, digest: ''}\n";
    let layer = "image:\n  tag: 1.4.0 # imgmeta: patch\n";
    project.write("values.yaml", base);
    project.write("values-prod.yaml", layer);
    assert_has(&project.update(&[".", "--write", "--pin"]).exits_with(0).await, &["not pinned"]);
    assert_eq!(project.read("values.yaml"), base.replace("1.4.0", "1.5.0"));
    assert_eq!(project.read("values-prod.yaml"), layer.replace("1.4.0", "1.4.2"));
}
