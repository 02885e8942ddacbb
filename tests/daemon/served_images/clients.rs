//! Unchanged registry clients, logged in with a ServiceAccount's token, over CNCF distribution.

use std::{fs, path::Path};

use serde_json::Value;

use super::{GET_LAYERS, Service, image_of, path, token_with};
use crate::{scene::Scene, support::*};

const PACKAGES: &str = "C:Q1AAAAAAAAAAAAAAAAAAAAAAAAAAA=\nP:musl\nV:1.2.4-r2\nA:x86_64\nL:MIT\n\n";

/// An image in which a scanner finds Alpine's package `musl`.
pub async fn alpine() -> Manifest {
    let root = Folder::new();
    root.write("etc/os-release", "ID=alpine\nVERSION_ID=3.19.0\n");
    root.write("etc/alpine-release", "3.19.0\n");
    root.write("lib/apk/db/installed", PACKAGES);
    root.write("data", super::noise(400_000));
    let tar = Cli::program("tar").args(&["-cf", "layer.tar", "etc", "lib", "data"]);
    tar.current_dir(&root).stdout().await;
    image_of(&fs::read(root.path("layer.tar")).unwrap())
}

/// Turns off whatever a scanner would ask of the internet. The rest meets a closed port.
pub fn offline(cli: Cli) -> Cli {
    cli.env("HTTPS_PROXY", &format!("http://127.0.0.1:{}", free_port()))
        .env("NO_PROXY", "127.0.0.1")
        .env("SYFT_CHECK_FOR_APP_UPDATE", "false")
        .env("TRIVY_SKIP_VERSION_CHECK", "true")
        .env("TRIVY_DISABLE_TELEMETRY", "true")
        .env("TRIVY_OFFLINE_SCAN", "true")
        .env("TRIVY_IMAGE_SRC", "remote")
}

struct Site {
    origin: Distribution,
    service: Service,
    index: Manifest,
    token: String,
    /// The endpoint's `HOST:PORT`.
    host: String,
    proxy_path: String,
    _scene: Scene,
}

impl Site {
    async fn start() -> Option<Self> {
        let (scene, origin) = (Scene::new().await?, Distribution::start().await?);
        let index = Manifest::index([alpine().await]);
        origin.push("shop/app:v1", &index).await;
        scene.cluster.pull_secret(&scene.team, "pull", &origin.docker_config("alice")).await;
        let service = Service::start(&scene, &origin.flags()).await;
        Some(Self {
            token: token_with(&scene, &[GET_LAYERS]).await,
            host: service.puller(None).host,
            proxy_path: path(&scene.team, &origin.host, "shop/app"),
            origin,
            service,
            index,
            _scene: scene,
        })
    }

    fn reference(&self) -> String {
        format!("{}/{}@{}", self.host, self.proxy_path, self.index.digest())
    }

    /// It neither trusts the origin nor has a login for it.
    fn client(&self, program: &Path) -> Cli {
        let cli = offline(Cli::program(program)).env("SSL_CERT_FILE", &self.service.ca.file);
        cli.logged_in(&docker_config(&self.host, "scanner", &self.token))
    }
}

#[tokio::test]
async fn crane_and_skopeo_copy_the_image_and_cannot_write() {
    let Some((crane, skopeo)) = tools::find("crane").zip(tools::find("skopeo")) else { return };
    let Some(site) = Site::start().await else { return };
    let (reference, folder) = (site.reference(), Folder::new());
    let layer = sha256(&site.index.children[0].blobs[1]).replace("sha256:", "");

    let pull = ["pull", "--format", "oci", &reference, &folder.path("crane")];
    site.client(&crane).args(&pull).stdout().await;
    let (from, to) = (format!("docker://{reference}"), format!("dir:{}", folder.path("skopeo")));
    let copy = ["--insecure-policy", "copy", "--override-arch", "amd64", &from, &to];
    site.client(&skopeo).args(&copy).stdout().await;
    for copied in [format!("crane/blobs/sha256/{layer}"), format!("skopeo/{layer}")] {
        assert!(fs::read(folder.path(&copied)).unwrap() == site.index.children[0].blobs[1]);
    }
    let inspect = ["inspect", "--override-arch", "amd64", &from];
    let inspected: Value =
        serde_json::from_str(&site.client(&skopeo).args(&inspect).stdout().await).unwrap();
    assert_eq!(inspected["RepoTags"][0], "v1");

    let refusal = site.client(&crane).args(&["tag", &reference, "mine"]).exits_with(1).await;
    assert!(refusal.contains("read-only"), "{refusal}");
}

#[tokio::test]
async fn syft_and_trivy_find_the_packages() {
    let Some((syft, trivy)) = tools::find("syft").zip(tools::find("trivy")) else { return };
    let Some(site) = Site::start().await else { return };
    let reference = site.reference();
    let by_syft = site.client(&syft).args(&[&format!("registry:{reference}"), "-o", "spdx-json"]);
    let by_trivy = site.client(&trivy).args(&["image", "--format", "cyclonedx", &reference]);
    for sbom in [by_syft.stdout().await, by_trivy.stdout().await] {
        assert!(sbom.contains("pkg:apk/alpine/musl@1.2.4-r2"), "{sbom}");
    }
}

#[tokio::test]
async fn cosign_verifies_a_bundle_and_a_signature_tag() {
    let Some(cosign) = tools::find("cosign") else { return };
    let Some(site) = Site::start().await else { return };
    let keys = Folder::new();
    let signer =
        || offline(site.origin.tool(&cosign)).env("COSIGN_PASSWORD", "").current_dir(&keys);
    let pairs = ["true", "false"];
    for is_bundle in pairs {
        signer().args(&["generate-key-pair", "--output-key-prefix", is_bundle]).stdout().await;
        let sign = ["sign", "--yes", "--use-signing-config=false", "--tlog-upload=false"];
        let at_origin = format!("{}@{}", site.origin.reference("shop/app"), site.index.digest());
        let form = format!("--new-bundle-format={is_bundle}");
        let key = format!("{is_bundle}.key");
        signer().args(&sign).args(&[&form, "--key", &key, &at_origin]).stdout().await;
    }
    for (is_bundle, other) in [("true", "false"), ("false", "true")] {
        let verify = |key: &str| {
            let form = format!("--new-bundle-format={is_bundle}");
            let verify = site.client(&cosign).args(&["verify", "--insecure-ignore-tlog", &form]);
            verify.args(&["--key", &keys.path(&format!("{key}.pub")), &site.reference()])
        };
        assert!(verify(is_bundle).stdout().await.contains(&site.index.digest()));
        assert_ne!(verify(other).run().await.code, Some(0));
    }
}

#[tokio::test]
#[ignore = "scripts/release-check runs it, since its program must be built"]
async fn the_conformance_program_passes_in_read_only_mode() {
    let Some(conformance) = tools::find("oci-conformance") else { return };
    let Some(site) = Site::start().await else { return };
    let sbom = Manifest::artifact("application/spdx+json", "{}").attached_to(&site.index);
    site.origin.push("shop/app:sbom", &sbom).await;
    let manifests = [&site.index, &site.index.children[0], &sbom];
    let blobs = manifests.iter().flat_map(|manifest| &manifest.blobs).map(sha256);
    let folder = Folder::new();
    let mut run = site.client(&conformance).current_dir(&folder);
    for (name, value) in [
        ("OCI_REGISTRY", &*site.host),
        ("OCI_REPO1", &site.proxy_path),
        ("OCI_REPO2", &site.proxy_path),
        ("OCI_USERNAME", "scanner"),
        ("OCI_PASSWORD", &site.token),
        ("OCI_API_PUSH", "false"),
        ("OCI_API_BLOBS_DELETE", "false"),
        ("OCI_API_MANIFESTS_DELETE", "false"),
        ("OCI_API_TAGS_DELETE", "false"),
        ("OCI_API_BLOBS_DIGEST_HEADER", "true"),
        ("OCI_RO_DATA_TAGS", "v1 sbom"),
        ("OCI_RO_DATA_MANIFESTS", &manifests.map(Manifest::digest).join(" ")),
        ("OCI_RO_DATA_BLOBS", &Vec::from_iter(blobs).join(" ")),
        ("OCI_RO_DATA_REFERRERS", &site.index.digest()),
    ] {
        run = run.env(name, value);
    }
    let output = run.run().await;
    println!("{}", output.stdout);
    // In read-only mode it crashes while it writes its result files, after it has printed its
    // verdict. So its exit code says nothing.
    assert!(output.stdout.contains("OCI Conformance Result: Pass"), "{}", output.stderr);
}
