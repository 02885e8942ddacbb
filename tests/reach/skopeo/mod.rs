//! The daemon beside skopeo, which pulls with the same library as CRI-O.
//!
//! Both get the same `registries.conf`, logins and registries. skopeo stands for one pull by the
//! runtime, so the kubelet's part is played here: one pull with each login that matches the image.

mod generated;
mod table;

use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value, json};

use crate::{
    stand_ins::Internet,
    support::{api::*, *},
};

const ORIGIN: &str = "r.origin.test";
const FIRST: &str = "first.test";
const SECOND: &str = "second.test";
/// The users behind a pod's pull secret for the origin, and the node's own logins.
const POD: &str = "pod";
const NODE: &str = "node";
const POLICY_FILE: &str = ".config/containers/policy.json";

/// One pull, and the registries that it may reach.
struct Case {
    internet: Internet,
    origin: Registry,
    first: Registry,
    second: Registry,
    conf: String,
    drop_in: String,
    /// The node's `policy.json`.
    policy: Value,
    image: String,
    platform: &'static str,
    has_pod_login: bool,
    /// The hosts that the node's auth file has a login for.
    node_logins: Vec<&'static str>,
}

/// What one side made of a case.
#[derive(Debug)]
struct Pulled {
    /// The config's digest and the host that served it, or why there is none.
    image: Result<(String, String), String>,
    entrypoint: String,
    caveats: Vec<String>,
    /// `USER@HOST`, for each login that a host received.
    logins: Vec<String>,
}

impl Case {
    async fn new() -> Self {
        let internet = Internet::start().await;
        let [origin, first, second] = [ORIGIN, FIRST, SECOND].map(|host| internet.registry(host));
        for registry in [&origin, &first, &second] {
            for user in [POD, NODE] {
                registry.set_password(user, &password(user));
            }
        }
        Self {
            internet,
            origin,
            first,
            second,
            conf: String::new(),
            drop_in: String::new(),
            policy: json!({"default": [{"type": "insecureAcceptAnything"}]}),
            image: format!("{ORIGIN}/team/app:1"),
            platform: "linux/amd64",
            has_pod_login: false,
            node_logins: Vec::new(),
        }
    }

    /// What the node does, and what the daemon says.
    async fn run(&self, skopeo: &Path) -> (Pulled, Pulled) {
        let home = Folder::new();
        let conf = home.write(".config/containers/registries.conf", &self.conf);
        home.write(".config/containers/registries.conf.d/50.conf", &self.drop_in);
        home.write(POLICY_FILE, self.policy.to_string());
        let login = json!({"auth": STANDARD.encode(format!("{NODE}:{}", password(NODE)))});
        let auths: Map<_, _> =
            self.node_logins.iter().map(|host| (host.to_string(), login.clone())).collect();
        let auth_file = home.write("auth.json", json!({"auths": auths}).to_string());

        let node = self.on_node(skopeo, &home, &conf, &auth_file).await;
        let daemon = self.on_daemon(&conf, &auth_file).await;
        let unseen: Vec<_> = daemon.logins.iter().filter(|it| !node.logins.contains(it)).collect();
        // After a failure of its own, the daemon may get further than the node did.
        let is_pods_elsewhere =
            |login: &&String| login.starts_with(POD) && !login.ends_with(ORIGIN);
        assert!(!unseen.iter().any(is_pods_elsewhere), "{unseen:?} under\n{}", self.conf);
        (node, daemon)
    }

    async fn on_node(&self, skopeo: &Path, home: &Folder, conf: &str, auth_file: &str) -> Pulled {
        let mut users = Vec::new();
        users.extend(self.has_pod_login.then_some(Some(POD)));
        users.extend(self.node_logins.contains(&ORIGIN).then_some(Some(NODE)));
        users.resize(users.len().max(1), None);
        // CRI-O drops the tag from TAG@DIGEST.
        let source = format!("docker://{}", self.image.replace(":1@", "@"));
        let architecture = self.platform.trim_start_matches("linux/");
        // An arm64 node reads this from its CPU.
        let variant = if architecture == "arm64" { "v8" } else { "" };
        let mut error = String::new();
        for user in users {
            let mut pull = Cli::program(skopeo)
                .env("HOME", home.root())
                // Or root's blob cache would be the machine's own.
                .env("_CONTAINERS_ROOTLESS_UID", "1000")
                .env("SSL_CERT_FILE", &self.internet.ca.file)
                .env("HTTPS_PROXY", &format!("http://{}", self.internet.proxy))
                .env("HTTP_PROXY", &format!("http://{}", self.internet.proxy))
                .args(&["--policy", &home.path(POLICY_FILE), "--registries-conf", conf])
                .args(&["--override-os", "linux"])
                .args(&["--override-arch", architecture, "--override-variant", variant])
                .args(&["copy", "--quiet", "--src-authfile", auth_file]);
            if let Some(user) = user {
                pull = pull.args(&["--src-creds", &format!("{user}:{}", password(user))]);
            }
            let output = pull.args(&[&source, &format!("dir:{}", home.path("out"))]).run().await;
            if output.code != Some(0) {
                error = output.stderr;
                continue;
            }
            let read = |name: &str| -> Value {
                let bytes = std::fs::read(home.path(&format!("out/{name}"))).unwrap();
                serde_json::from_slice(&bytes).unwrap()
            };
            let digest = read("manifest.json")["config"]["digest"].as_str().unwrap().to_owned();
            let config = read(digest.trim_start_matches("sha256:"));
            let entrypoint = config["config"]["Entrypoint"][0].as_str().unwrap();
            return self.pulled(Ok(digest), entrypoint, Vec::new());
        }
        self.pulled(Err(error), "", Vec::new())
    }

    async fn on_daemon(&self, conf: &str, auth_file: &str) -> Pulled {
        let flags = ["--registries-conf", conf, "--docker-config", auth_file];
        let daemon = self.internet.daemon().args(&flags).args(&["--platforms", self.platform]);
        let daemon = daemon.start().await;
        let identity = if self.has_pod_login { self.origin.login(POD) } else { anonymous() };
        let request = GetImageConfigRequest {
            platform: self.platform.into(),
            ..GetImageConfigRequest::new(&self.image, &identity)
        };
        let summary = |answer: Result<GetImageConfigResponse, tonic::Status>| {
            let answer =
                answer.map_err(|status| format!("{}: {}", reason(&status), status.message()))?;
            let entrypoint = answer.entrypoint();
            let provenance = answer.provenance.unwrap();
            let host = if provenance.mirror.is_empty() { ORIGIN.into() } else { provenance.mirror };
            let caveats = Vec::from_iter(provenance.caveats.into_iter().map(|it| it.reason));
            Ok((answer.config.unwrap().config_digest, host, entrypoint, caveats))
        };
        let miss: Result<_, String> = summary(daemon.get(request.clone()).await);
        let again = summary(daemon.get(request).await);
        assert_eq!(
            miss.as_ref().ok(),
            again.as_ref().ok(),
            "{miss:?}, then {again:?}\n{}",
            self.conf
        );
        match miss {
            Ok((digest, host, entrypoint, caveats)) => {
                let pulled = self.pulled(Ok(digest.clone()), &entrypoint, caveats);
                Pulled { image: Ok((digest, host)), ..pulled }
            }
            Err(error) => self.pulled(Err(error), "", Vec::new()),
        }
    }

    /// Empties the registries' logs into the result.
    fn pulled(
        &self,
        config: Result<String, String>,
        entrypoint: &str,
        caveats: Vec<String>,
    ) -> Pulled {
        let (mut logins, mut served_by) = (Vec::new(), String::new());
        for registry in [&self.first, &self.second, &self.origin] {
            for request in registry.take_requests() {
                if config.as_ref() == Ok(&request.reference) && request.status == 200 {
                    served_by.clone_from(&registry.host);
                }
                logins.extend(request.user.map(|user| format!("{user}@{}", registry.host)));
            }
        }
        logins.sort();
        logins.dedup();
        let image = config.map(|digest| (digest, served_by));
        Pulled { image, entrypoint: entrypoint.into(), caveats, logins }
    }
}

/// Stores `manifest` as `repository:1`, for anyone to read.
fn publish(registry: &Registry, repository: &str, manifest: &Manifest) {
    registry.make_public(repository);
    registry.push_for(&[POD, NODE], &format!("{repository}:1"), manifest);
}

/// An image that an index lists under `platform`, spelled just so.
fn listed(entrypoint: &str, platform: &str) -> Manifest {
    Image::new(entrypoint).platform(platform).build()
}

fn zstd(mut image: Manifest) -> Manifest {
    image.body["annotations"] = json!({"copy": "zstd"});
    image.listing["annotations"] = json!({"io.github.containers.compression.zstd": "true"});
    image
}

fn unlisted(image: Manifest) -> Manifest {
    Manifest { listing: json!({}), ..image }
}

/// An index whose entries hold their manifests, which the registry then lacks.
fn with_inline_manifests(mut index: Manifest) -> Manifest {
    for (position, child) in std::mem::take(&mut index.children).into_iter().enumerate() {
        index.body["manifests"][position]["data"] = STANDARD.encode(child.bytes()).into();
        index.blobs.extend(child.blobs);
    }
    index
}

/// An image whose manifest holds its config, which the registry then lacks.
fn with_inline_config(mut image: Manifest) -> Manifest {
    image.body["config"]["data"] = STANDARD.encode(image.blobs.remove(0)).into();
    image
}

/// A `[[registry]]` table, with mirrors given as a location and further keys.
fn entry(keys: &str, mirrors: &[(&str, &str)]) -> String {
    let mirror = |(location, keys): &(&str, &str)| {
        format!("[[registry.mirror]]\nlocation = '{location}'\n{keys}\n")
    };
    format!("[[registry]]\n{keys}\n{}", mirrors.iter().map(mirror).collect::<String>())
}
