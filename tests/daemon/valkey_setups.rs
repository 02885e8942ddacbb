//! The ways in which Valkey is deployed: passwords, TLS, Sentinel and Cluster.

use crate::{
    shared_cache::PATIENT,
    support::{api::*, *},
};

struct Replicas {
    first: Daemon,
    second: Daemon,
    registry: Registry,
}

impl Replicas {
    async fn start(valkey: &Valkey, url: &str, flags: &[&str]) -> Self {
        let key_file = valkey.key_file();
        let flags = [&["--valkey-url", url, "--cache-key-file", &key_file], flags].concat();
        let (first, second) = (Daemon::start(&flags).await, Daemon::start(&flags).await);
        Self { first, second, registry: Registry::start(Auth::Anonymous) }
    }

    /// Whether a new image that the first replica reads is then a hit on the second.
    async fn share(&self) -> Option<String> {
        let name = format!("app:{}", fastrand::u64(..));
        let image = self.registry.push(&name, &Manifest::image(&name));
        self.first.config(&image, &anonymous()).await.unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        let answer = self.second.config(&image, &anonymous()).await.unwrap();
        (answer.cache() == CacheStatus::Hit).then_some(name)
    }

    async fn share_entries_and_invalidations(&self) {
        let name = eventually("a shared entry", async || self.share().await).await;
        let image = self.registry.push(&name, &Manifest::image("/new"));
        let request = InvalidateRequest { image: image.clone(), identity: None };
        self.first.client().invalidate(request).await.unwrap();
        until("the invalidation", async || {
            self.second.config(&image, &anonymous()).await.unwrap().entrypoint() == "/new"
        })
        .await;
    }
}

#[tokio::test]
async fn a_password_comes_from_the_url_or_a_file_and_is_never_logged() {
    let config = "requirepass hunter2\nuser imgmeta on >p@ss/word ~* &* +@all -@admin";
    let Some(valkey) = Valkey::start_with(config, &[]).await else { return };
    let (folder, host) = (Folder::new(), valkey.host());
    let file = ["--valkey-password-file", &folder.write("password", "hunter2\n")];

    for (url, flags) in [
        (format!("redis://:hunter2@{host}/3"), &[][..]),
        (format!("valkey://imgmeta:p%40ss%2Fword@{host}"), &[]),
        (format!("redis://{host}"), &file),
    ] {
        let replicas = Replicas::start(&valkey, &url, &[flags, &PATIENT].concat()).await;
        replicas.share_entries_and_invalidations().await;
        let log = replicas.first.process.output();
        assert!(!log.contains("hunter2") && !log.contains("word@"), "{log}");
    }
    assert!(valkey.query::<String>(&["INFO", "keyspace"]).contains("db3:"));

    let locked_out = Replicas::start(&valkey, &format!("redis://:guess2@{host}"), &[]).await;
    assert_eq!(locked_out.share().await, None);
    locked_out.first.logged("WARN").await;
    assert!(!locked_out.first.process.output().contains("guess2"));
}

#[tokio::test]
async fn tls_is_used_and_the_servers_certificate_is_checked() {
    let (ca, port) = (Ca::new(), free_port());
    let Certificate { file, key_file, .. } = ca.server();
    let config = format!(
        "tls-port {port}\ntls-cert-file {file}\ntls-key-file {key_file}\ntls-auth-clients no"
    );
    let Some(valkey) = Valkey::start_with(&config, &[]).await else { return };
    let url = format!("rediss://127.0.0.1:{port}");

    let distrustful = Replicas::start(&valkey, &url, &["--valkey-ca-file", &Ca::new().file]).await;
    assert_eq!(distrustful.share().await, None);
    assert_eq!(valkey.query::<u32>(&["DBSIZE"]), 0);

    let flags = [&["--valkey-ca-file", &ca.file][..], &PATIENT].concat();
    Replicas::start(&valkey, &url, &flags).await.share_entries_and_invalidations().await;
}

#[tokio::test]
async fn sentinel_leads_to_the_primary_also_after_a_failover() {
    let common = "requirepass hunter2\nmasterauth hunter2\nrepl-diskless-sync-delay 0";
    let Some(mut primary) = Valkey::start_with(common, &[]).await else { return };
    let standby = format!("{common}\nreplicaof 127.0.0.1 {}", primary.port);
    let standby = Valkey::start_with(&standby, &[]).await.unwrap();
    until("replication", async || {
        standby.query::<String>(&["INFO", "replication"]).contains("master_link_status:up")
    })
    .await;
    let sentinel = format!(
        "sentinel monitor cache 127.0.0.1 {} 1\nsentinel auth-pass cache hunter2\n\
         sentinel down-after-milliseconds cache 2000\nsentinel failover-timeout cache 5000",
        primary.port
    );
    let sentinel = Valkey::start_with(&sentinel, &["--sentinel"]).await.unwrap();

    // The first Sentinel in the list is down.
    let url =
        format!("redis+sentinel://:hunter2@127.0.0.1:{},{}/cache", free_port(), sentinel.host());
    let replicas = Replicas::start(&primary, &url, &PATIENT).await;
    replicas.share_entries_and_invalidations().await;

    primary.stop();
    until("the failover", async || {
        // Sentinel closes every connection to the server that it promotes.
        let role = standby.try_query::<String>(&["INFO", "replication"]);
        role.is_ok_and(|role| role.contains("role:master"))
    })
    .await;
    replicas.share_entries_and_invalidations().await;
}

#[tokio::test]
async fn a_cluster_holds_entries_on_every_shard() {
    let mut nodes = Vec::new();
    for slots in [["0", "5460"], ["5461", "10922"], ["10923", "16383"]] {
        let bus = free_port().to_string();
        let config = format!("cluster-enabled yes\ncluster-port {bus}");
        let Some(node) = Valkey::start_with(&config, &[]).await else { return };
        node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", slots[0], slots[1]]);
        nodes.push(node);
        let port = nodes.last().unwrap().port.to_string();
        nodes[0].query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus]);
    }
    let formed = |node: &Valkey| node.query::<String>(&["CLUSTER", "INFO"]).contains("state:ok");
    until("the cluster to form", async || nodes.iter().all(formed)).await;

    let url = format!("redis+cluster://{},{}", nodes[0].host(), nodes[1].host());
    let replicas = Replicas::start(&nodes[0], &url, &PATIENT).await;
    replicas.share_entries_and_invalidations().await;
    until("entries on every shard", async || {
        // Entries of one repository may be kept together.
        let name = format!("app{}:v1", fastrand::u64(..));
        let image = replicas.registry.push(&name, &Manifest::image("/app"));
        replicas.first.config(&image, &anonymous()).await.unwrap();
        nodes.iter().all(|node| node.query::<u32>(&["DBSIZE"]) > 2)
    })
    .await;
    let errors = [("result", "error")];
    assert_eq!(replicas.first.metric("imgmeta_shared_cache_operations_total", &errors).await, 0.);
}

#[tokio::test]
async fn a_self_signed_certificate_as_openssl_makes_it_is_accepted_once_trusted() {
    let (folder, port, key) = (Folder::new(), free_port(), rcgen::KeyPair::generate().unwrap());
    let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let file = folder.write("tls.crt", params.self_signed(&key).unwrap().pem());
    let key_file = folder.write("tls.key", key.serialize_pem());
    let config = format!(
        "tls-port {port}\ntls-cert-file {file}\ntls-key-file {key_file}\ntls-auth-clients no"
    );
    let Some(valkey) = Valkey::start_with(&config, &[]).await else { return };

    let (url, flags) = (
        format!("rediss://127.0.0.1:{port}"),
        [&["--valkey-ca-file", &file][..], &PATIENT].concat(),
    );
    Replicas::start(&valkey, &url, &flags).await.share_entries_and_invalidations().await;
}
