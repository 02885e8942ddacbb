//! The daemon as a service for the whole cluster: TLS, and callers checked against RBAC.

mod certificates;
mod scrapers;
mod shares;

use std::time::Duration;

use tokio::time::sleep;
use tonic::{Code, Status};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{
    calls::{Call, Subject},
    scene::Scene,
    support::{
        api::*,
        cluster::{Account, objects, rbac},
        *,
    },
};

const AUDIENCE: &str = "imgmeta";
const EVERYTHING: [rbac::Rule; 3] =
    [rbac::GET_IMAGES, rbac::INVALIDATE_IMAGES, rbac::READ_BINDINGS];

/// Both namespaces run a private image, and hold a Secret called `pull` that reads it.
struct Service {
    scene: Scene,
    daemon: Daemon,
    ca: Ca,
    subject: Subject,
}

impl Service {
    async fn start(flags: &[&str]) -> Option<Self> {
        Some(Self::on(Scene::new().await?, flags).await)
    }

    async fn on(scene: Scene, flags: &[&str]) -> Self {
        Self::warming_on(scene, &[&["--no-warm"], flags].concat()).await
    }

    async fn warming_on(scene: Scene, flags: &[&str]) -> Self {
        let note = Manifest::artifact("application/x.note", "note");
        let subject = Subject {
            repository: scene.registry.reference("app"),
            image: scene.push("alice", "app:1.0.0"),
            artifact: scene.registry.push("app:note", &note),
        };
        for namespace in [&scene.team, &scene.other] {
            scene.login(namespace, "pull", "alice").await;
            scene.deploy(namespace, "web", &[&subject.image], &["pull"]).await;
        }
        scene.cluster.grant(&scene.account.user(), "", &rbac::REVIEW_CALLERS).await;

        let (ca, audience) = (Ca::new(), ["--token-audience", AUDIENCE]);
        let tls = ca.server();
        let tls = ["--tls-cert-file", &tls.file, "--tls-key-file", &tls.key_file];
        let flags = [&tls[..], &audience, &["--client-ca-file", &ca.file], flags];
        let daemon = scene.daemon(&flags.concat()).await;
        let up = async || daemon.metric("imgmeta_watch_up", &[("kind", "Deployment")]).await == 1.;
        until("the watch", up).await;
        Self { scene, daemon, ca, subject }
    }

    /// A caller with `rules` in the `team` namespace, and its token.
    async fn caller(&self, rules: &[rbac::Rule]) -> (Account, String) {
        let account = self.scene.cluster.account(&[&self.scene.team], rules).await;
        let token = self.scene.cluster.token(&account.namespace, &account.name, &[AUDIENCE]).await;
        (account, token)
    }

    fn with_token(&self, token: Option<&str>) -> Client {
        client(self.daemon.tls_channel(&self.ca, None), token)
    }

    fn with_certificate(&self, certificate: &Certificate) -> Client {
        client(self.daemon.tls_channel(&self.ca, Some(certificate)), None)
    }

    async fn call(&self, call: Call, client: &Client, namespace: &str) -> Result<String, Status> {
        call.make(client.clone(), &self.subject, &pod(namespace, &["pull"])).await
    }

    async fn get(&self, client: &Client, namespace: &str) -> Result<String, Status> {
        self.call(Call::GetImageConfig, client, namespace).await
    }
}

#[track_caller]
fn assert_denied(answer: Result<impl std::fmt::Debug, Status>) {
    answer.fails_with(Code::PermissionDenied, "NAMESPACE_NOT_ALLOWED");
}

#[tokio::test]
async fn a_token_allowed_in_one_namespace_gets_nothing_of_another_through_any_call() {
    let Some(service) = Service::start(&[]).await else { return };
    let Scene { cluster, registry, team, other, account } = &service.scene;
    let client = service.with_token(Some(&service.caller(&EVERYTHING).await.1));

    for call in Call::all() {
        assert_denied(service.call(call, &client, other).await);
    }
    for call in Call::WITH_AN_IDENTITY {
        // The same answer whether or not the workload exists.
        for name in ["web", "absent"] {
            let identity = workload(other, "Deployment", name);
            assert_denied(call.make(client.clone(), &service.subject, &identity).await);
        }
    }
    assert_eq!((registry.requests().len(), cluster.count(account, "get", "secrets")), (0, 0));

    for call in Call::all() {
        service.call(call, &client, team).await.unwrap_or_else(|e| panic!("{call:?}: {e}"));
    }

    let listed = service.call(Call::ListBindings, &client, "").await.unwrap();
    assert!(listed.contains(team) && !listed.contains(other), "{listed}");
    let stream = client.clone().watch_bindings(WatchBindingsRequest::default()).await;
    let (mut stream, mut seen) = (stream.unwrap().into_inner(), vec![]);
    while let Some(binding) = next(&mut stream).await.unwrap().unwrap().binding {
        seen.push(binding.workload.unwrap().namespace);
    }
    assert_eq!(seen, [team.as_str()]);

    let feed = client.clone().watch_digests(WatchDigestsRequest::default()).await;
    let mut feed = feed.unwrap().into_inner();
    let mut short_images = Vec::new();
    for namespace in [other, team] {
        let name = format!("short-{namespace}");
        service.scene.registry.make_public(&name);
        let image = service.scene.registry.push(&format!("{name}:1"), &Manifest::image(&name));
        let spec = objects::pod_spec(&[&image], &[]);
        cluster.apply(&objects::workload("Pod", namespace, "short", spec)).await;
        cluster.delete("Pod", namespace, "short").await;
        short_images.push(image);
    }
    loop {
        let Some(binding) = next(&mut feed).await.unwrap().unwrap().binding else { continue };
        assert_eq!(&binding.workload.unwrap().namespace, team);
        if binding.image == short_images[1] {
            break;
        }
    }
}

#[tokio::test]
async fn no_token_a_wrong_audience_and_a_made_up_token_are_refused() {
    let Some(service) = Service::start(&[]).await else { return };
    let (caller, _) = service.caller(&EVERYTHING).await;
    let cluster = &service.scene.cluster;
    let for_another = cluster.token(&caller.namespace, &caller.name, &["vault"]).await;

    // `caller.token` is for the API server, and "admin-token" is a static one without an audience.
    for token in [None, Some(&*for_another), Some(&caller.token), Some("admin-token"), Some("x")] {
        let client = service.with_token(token);
        for call in Call::all() {
            let answer = service.call(call, &client, &service.scene.team).await;
            answer.fails_with(Code::Unauthenticated, "CALLER_UNKNOWN");
        }
    }
    assert_eq!(service.scene.registry.requests().len(), 0);
    assert!(!service.daemon.process.output().contains(&for_another));

    let mut health = HealthClient::new(service.daemon.tls_channel(&service.ca, None));
    health.check(HealthCheckRequest::default()).await.unwrap();
    service.daemon.config(&service.subject.image, &anonymous()).await.expect_err("no TLS");
}

#[tokio::test]
async fn each_verb_opens_only_its_own_calls() {
    let Some(service) = Service::start(&[]).await else { return };
    let list = rbac::Rule { verbs: &["list"], ..rbac::READ_BINDINGS };
    let watch = rbac::Rule { verbs: &["watch"], ..rbac::READ_BINDINGS };
    for rule in [rbac::GET_IMAGES, rbac::INVALIDATE_IMAGES, list, watch] {
        let client = service.with_token(Some(&service.caller(&[rule]).await.1));
        for call in Call::all() {
            let needs = match call {
                Call::Invalidate => "invalidate",
                Call::ListBindings => "list",
                Call::WatchBindings | Call::WatchDigests => "watch",
                _ => "get",
            };
            let answer = service.call(call, &client, &service.scene.team).await;
            assert_eq!(answer.is_ok(), rule.verbs == [needs], "{call:?} with {:?}", rule.verbs);
        }
    }
}

#[tokio::test]
async fn a_caller_that_names_no_namespace_needs_a_role_somewhere_and_is_lent_nothing() {
    let Some(scene) = Scene::new().await else { return };
    let folder = Folder::new();
    let own = folder.write("config.json", scene.registry.docker_config("alice"));
    let service = Service::on(scene, &["--docker-config", &own, "--auth-ttl", "0s"]).await;
    let Scene { cluster, registry, team, .. } = &service.scene;
    let (caller, token) = service.caller(&EVERYTHING).await;
    let make = async |call: Call, token: &str, identity: &Identity| {
        call.make(service.with_token(Some(token)), &service.subject, identity).await
    };

    assert!(
        make(Call::GetImageConfig, &token, &pod(team, &[]))
            .await
            .unwrap()
            .contains("docker-config")
    );
    for identity in [anonymous(), inline("{\"auths\": {}}")] {
        make(Call::GetImageConfig, &token, &identity).await.is_refused();
    }
    make(Call::GetImageConfig, &token, &registry.login("alice")).await.unwrap();
    let (newcomer, new_token) = service.caller(&[]).await;
    assert_denied(make(Call::GetImageConfig, &new_token, &registry.login("alice")).await);
    cluster.grant(&newcomer.user(), &newcomer.namespace, &[rbac::GET_IMAGES]).await;
    make(Call::GetImageConfig, &new_token, &registry.login("alice")).await.unwrap();

    assert_denied(make(Call::Invalidate, &token, &registry.login("alice")).await);
    cluster.grant(&caller.user(), "", &[rbac::INVALIDATE_IMAGES]).await;
    make(Call::Invalidate, &token, &registry.login("alice")).await.unwrap();
}

#[tokio::test]
async fn a_client_certificate_names_a_user_and_groups() {
    let Some(service) = Service::start(&[]).await else { return };
    let Scene { cluster, team, other, .. } = &service.scene;
    cluster.grant("scanner", team, &[rbac::GET_IMAGES]).await;
    cluster.grant_group("auditors", other, &[rbac::GET_IMAGES]).await;

    let scanner = service.with_certificate(&service.ca.client("scanner", None));
    service.get(&scanner, team).await.unwrap();
    assert_denied(service.get(&scanner, other).await);

    let auditor = service.with_certificate(&service.ca.client("carol", Some("auditors")));
    service.get(&auditor, other).await.unwrap();
    assert_denied(service.get(&auditor, team).await);

    let from_another_ca = service.with_certificate(&Ca::new().client("scanner", None));
    service.get(&from_another_ca, team).await.fails_with(Code::Unauthenticated, "CALLER_UNKNOWN");
}

#[tokio::test]
async fn reviews_are_reused_for_the_auth_ttl() {
    let Some(service) = Service::start(&["--auth-ttl", "5m"]).await else { return };
    let Scene { cluster, team, account, .. } = &service.scene;
    let client = service.with_token(Some(&service.caller(&EVERYTHING).await.1));
    for _ in 0..2 {
        futures::future::try_join_all((0..20).map(|_| service.get(&client, team))).await.unwrap();
    }
    let reviews = ["tokenreviews", "subjectaccessreviews"];
    // Across the cluster, and then in the namespace.
    assert_eq!(reviews.map(|review| cluster.count(account, "create", review)), [1, 2]);
}

#[tokio::test]
async fn a_role_across_the_cluster_takes_one_review_for_every_namespace() {
    let Some(service) = Service::start(&["--auth-ttl", "5m"]).await else { return };
    let Scene { cluster, team, other, account, .. } = &service.scene;
    let (caller, token) = service.caller(&[]).await;
    cluster.grant(&caller.user(), "", &[rbac::GET_IMAGES]).await;
    let client = service.with_token(Some(&token));
    for namespace in [team, other] {
        service.get(&client, namespace).await.unwrap();
    }
    assert_eq!(cluster.count(account, "create", "subjectaccessreviews"), 1);
}

#[tokio::test]
async fn losing_a_role_across_the_cluster_leaves_only_the_role_in_a_namespace() {
    let Some(service) = Service::start(&["--auth-ttl", "500ms"]).await else { return };
    let Scene { cluster, team, other, .. } = &service.scene;
    let (caller, token) = service.caller(&[rbac::GET_IMAGES]).await;
    let role = cluster.grant(&caller.user(), "", &[rbac::GET_IMAGES]).await;
    let client = service.with_token(Some(&token));
    service.get(&client, other).await.unwrap();

    cluster.delete("ClusterRoleBinding", "", &role).await;
    assert_denied(Err::<(), _>(
        eventually("the refusal", async || service.get(&client, other).await.err()).await,
    ));
    service.get(&client, team).await.unwrap();
}

#[tokio::test]
async fn taking_a_role_away_ends_calls_and_open_streams() {
    let Some(service) = Service::start(&["--auth-ttl", "500ms"]).await else { return };
    let Scene { cluster, team, .. } = &service.scene;
    let (caller, token) = service.caller(&[]).await;
    let role = cluster.grant(&caller.user(), team, &EVERYTHING).await;
    let mut client = service.with_token(Some(&token));
    let (image, identity) = (service.subject.image.clone(), Some(pod(team, &["pull"])));
    let request = WatchImageRequest { image, identity, policy: None, interval: seconds(1) };
    let mut images = client.watch_image(request).await.unwrap().into_inner();
    let request = WatchBindingsRequest { namespace: team.clone(), ..Default::default() };
    let mut bindings = client.watch_bindings(request).await.unwrap().into_inner();
    let request = WatchDigestsRequest { namespace: team.clone(), ..Default::default() };
    let mut digests = client.watch_digests(request).await.unwrap().into_inner();
    next(&mut images).await.unwrap().unwrap();

    cluster.delete("RoleBinding", team, &role).await;
    assert_denied(next(&mut images).await);
    assert_denied(Err::<(), _>(
        eventually("the end", async || next(&mut bindings).await.err()).await,
    ));
    assert_denied(Err::<(), _>(
        eventually("the end", async || next(&mut digests).await.err()).await,
    ));
    assert_denied(service.get(&client, team).await);
}

#[tokio::test]
async fn while_the_api_server_is_down_only_its_last_yes_stands() {
    let Some(cluster) = Cluster::start().await else { return };
    let mut service = Service::on(Scene::on(cluster).await, &["--auth-ttl", "500ms"]).await;
    let team = service.scene.team.clone();
    service.scene.cluster.grant("scanner", &team, &[rbac::GET_IMAGES]).await;
    let clients = [
        service.with_token(Some(&service.caller(&EVERYTHING).await.1)),
        service.with_certificate(&service.ca.client("scanner", None)),
    ];
    for client in &clients {
        service.get(client, &team).await.unwrap();
    }

    let (_, unused) = service.caller(&EVERYTHING).await;
    service.scene.cluster.stop();
    sleep(Duration::from_millis(500)).await;
    for client in &clients {
        service.get(client, &team).await.unwrap();
        let unreviewed = service.get(client, &service.scene.other).await;
        unreviewed.fails_with(Code::Unavailable, "CLUSTER_UNAVAILABLE");
    }
    let unknown = service.get(&service.with_token(Some(&unused)), &team).await;
    unknown.fails_with(Code::Unavailable, "CLUSTER_UNAVAILABLE");
}

#[tokio::test]
async fn the_cli_authenticates_with_a_certificate_or_a_rotating_token_file() {
    let Some(service) = Service::start(&["--auth-ttl", "500ms"]).await else { return };
    let (Scene { cluster, registry, team, .. }, image) = (&service.scene, &service.subject.image);
    let address = format!("https://{}", service.daemon.address());
    let cli = |verb: &str, login: &[&str]| {
        let server = ["--addr", &address, "--server-ca-file", &service.ca.file];
        Cli::new(&[verb, image, "-n", team, "--pull-secret", "pull"]).args(&server).args(login)
    };
    let digest = Manifest::multi_platform("/app:1.0.0").digest();

    cli("digest", &[]).exits_with(4).await;
    cluster.grant("scanner", team, &[rbac::GET_IMAGES]).await;
    let own = service.ca.client("scanner", None);
    let login = ["--client-cert-file", &own.file, "--client-key-file", &own.key_file];
    assert_eq!(cli("digest", &login).json().await["digest"], digest);

    let (folder, (first, old_token)) = (Folder::new(), service.caller(&EVERYTHING).await);
    let file = folder.write("token", format!("{old_token}\n"));
    let mut watch = cli("watch", &["--token-file", &file, "--interval", "1s"]).spawn();
    watch.wait_for(async |watch| watch.output().contains(&digest).then_some(())).await;

    let (_, token) = service.caller(&EVERYTHING).await;
    folder.write("token", token);
    cluster.delete("ServiceAccount", &first.namespace, &first.name).await;
    let old = service.with_token(Some(&old_token));
    until("the old token to be void", async || service.get(&old, team).await.is_err()).await;
    let new = Manifest::image("/new");
    registry.push("app:1.0.0", &new);
    watch.wait_for(async |watch| watch.output().contains(&new.digest()).then_some(())).await;
}

#[tokio::test]
async fn a_rotated_certificate_is_served_without_a_restart() {
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let install =
        |tls: Certificate| [folder.write("crt", tls.pem), folder.write("key", tls.key_pem)];
    let (old, new) = (Ca::new(), Ca::new());
    let [certificate, key] = install(old.server());
    let daemon = Daemon::start(&["--tls-cert-file", &certificate, "--tls-key-file", &key]).await;
    let works = async |channel| {
        let request = GetImageConfigRequest::new(&image, &anonymous());
        client(channel, None).get_image_config(request).await.is_ok()
    };
    let established = daemon.tls_channel(&old, None);
    assert!(works(established.clone()).await && !works(daemon.tls_channel(&new, None)).await);

    // Half of a rotation: a certificate that does not match the key.
    folder.write("crt", new.server().pem);
    sleep(Duration::from_millis(2500)).await;
    assert!(works(daemon.tls_channel(&old, None)).await);

    install(new.server());
    until("the new certificate", async || works(daemon.tls_channel(&new, None)).await).await;
    assert!(works(established).await && !works(daemon.tls_channel(&old, None)).await);
}

#[tokio::test]
async fn a_unix_socket_asks_for_no_proof_while_loopback_does() {
    let (registry, folder, ca) = (Registry::start(Auth::Anonymous), Folder::new(), Ca::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    let (tls, socket) = (ca.server(), format!("unix:{}", folder.path("socket")));
    let mut daemon = Daemon::builder()
        .args(&["--listen", "127.0.0.1:0", "--listen", &socket, "--client-ca-file", &ca.file])
        .args(&["--tls-cert-file", &tls.file, "--tls-key-file", &tls.key_file])
        .start()
        .await;
    daemon.addresses.retain(|address| *address != socket);

    let request = GetImageConfigRequest::new(&image, &anonymous());
    daemon.connect(&socket).get_image_config(request.clone()).await.unwrap();
    let answer = client(daemon.tls_channel(&ca, None), None).get_image_config(request).await;
    answer.fails_with(Code::Unauthenticated, "CALLER_UNKNOWN");
}

#[tokio::test]
async fn listening_beyond_loopback_without_authentication_is_refused_at_start() {
    let ca = Ca::new();
    let tls = ca.server();
    let tls = ["--tls-cert-file", &tls.file, "--tls-key-file", &tls.key_file];
    let everywhere = ["--listen", "0.0.0.0:0"];
    for (flags, named) in [
        (everywhere.to_vec(), "--token-audience"),
        ([&everywhere[..], &tls].concat(), "--token-audience"),
        (vec!["--client-ca-file", &ca.file], "--tls-cert-file"),
        ([&["--token-audience", AUDIENCE][..], &tls].concat(), "cluster"),
    ] {
        let said = Daemon::builder().args(&flags).is_rejected().await;
        assert!(said.contains(named), "{flags:?}: {said}");
    }
}

#[tokio::test]
async fn a_list_of_all_namespaces_says_when_it_covers_only_the_callers_own() {
    let Some(service) = Service::start(&["--platforms", "linux/amd64"]).await else { return };
    let mut client = service.with_token(Some(&service.caller(&[rbac::READ_BINDINGS]).await.1));
    for (namespace, warnings) in [("", 1), (&*service.scene.team, 0)] {
        let request = ListBindingsRequest { namespace: namespace.into(), ..Default::default() };
        let page = client.list_bindings(request).await.unwrap().into_inner();
        assert_eq!((page.bindings.len(), page.warnings.len()), (1, warnings), "{page:?}");
    }
}
