//! Indexes with several entries for one node.

use serde_json::json;

use super::{caveats, on, pod_of, request, resolve};
use crate::support::{api::*, *};

#[tokio::test]
async fn a_zstd_twin_or_a_soci_table_is_ordinary_and_another_image_is_not() {
    let registry = Registry::start(Auth::Anonymous);
    let daemon = Daemon::start(&["--platforms", "linux/amd64"]).await;
    let image = on("linux/amd64").build();
    let mut twin = image.clone();
    twin.body["layers"][0]["mediaType"] = "application/vnd.oci.image.layer.v1.tar+zstd".into();
    twin.listing["annotations"] = json!({"io.github.containers.compression.zstd": "true"});
    let mut soci = Manifest::artifact("application/vnd.amazon.soci.index.v2+json", "table");
    soci.listing["platform"] = image.listing["platform"].clone();
    let mut broken = twin.clone();
    broken.body["layers"] = json!([]);

    for (tag, rival, expected) in [
        ("zstd", twin, &[][..]),
        ("soci", soci, &[]),
        ("broken", broken, &["AMBIGUOUS_IMAGE"]),
        ("other", Manifest::image("/other"), &["AMBIGUOUS_IMAGE"]),
    ] {
        let name = registry.push(&format!("app:{tag}"), &Manifest::index([image.clone(), rival]));
        for cache in [CacheStatus::Miss, CacheStatus::Hit] {
            let answer = daemon.config(&name, &anonymous()).await.unwrap();
            assert_eq!((answer.cache(), &*caveats(&answer.provenance)), (cache, expected), "{tag}");
            assert_eq!(answer.config.unwrap().manifest_digest, image.digest());
        }
    }
}

#[tokio::test]
async fn the_newest_windows_build_that_suits_is_taken_and_an_unknown_build_is_a_caveat() {
    let registry = Registry::start(Auth::Anonymous);
    let index = Manifest::index(["10.0.20348.1", "10.0.26100.1"].map(|version| {
        let mut image = Image::new(version).platform("windows/amd64").build();
        image.listing["platform"]["os.version"] = version.into();
        image
    }));
    let mut pod = pod_of(&[&registry.push("app:1", &index)]);
    pod["spec"]["containers"][0]["command"] = json!(["cmd"]);
    for (platform, runtime, runs, expected) in [
        ("windows(10.0.26100)/amd64", "containerd", "10.0.26100.1", &[][..]),
        ("windows(10.0.26100)/amd64", "containerd://1.7.28", "10.0.20348.1", &[]),
        ("windows/amd64", "containerd", "10.0.20348.1", &["NODE_CONFIG_UNKNOWN"]),
    ] {
        let daemon = Daemon::start(&["--platforms", platform, "--runtime", runtime]).await;
        let answer = resolve(&daemon, request(&pod)).await.containers.remove(0);
        assert_eq!(caveats(&answer.provenance), expected, "{platform}");
        assert_eq!(answer.config.unwrap().entrypoint, [runs]);
    }
}
