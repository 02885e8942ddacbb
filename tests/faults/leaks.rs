//! Credentials stay out of everything that the daemon says, and outside text cannot pose as its own.

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::json;
use tonic::transport::Endpoint;
use url::form_urlencoded::byte_serialize;

use crate::{shorthand::*, support::cluster::objects};

/// Part of every password and signature here, in a form that no encoding changes.
const MARKER: &str = "hunter2marker";
/// Clears the screen, sets the title, reverses the text and begins a line of its own.
const HOSTILE: &str = "text\x1b[2J\x1b]0;title\x07\u{9b}1m\u{202e}\r\nFORGED INFO line";

fn marked_password() -> String {
    format!("{MARKER}+/\"&=")
}

/// Reads an image under `fault` and checks the error, the explanation, the log and the metrics.
async fn nothing_leaks_under(
    auth: Auth,
    fault: impl Fn(&Request) -> Option<Response> + Send + Sync + 'static,
) {
    let ((registry, image), daemon) =
        (private_image(auth), daemon(&["--log-level", "trace"]).await);
    registry.set_password("alice", &marked_password());
    let alice = registry.login("alice");
    registry.replace(fault);

    let failure = daemon.config(&image, &alice).await.unwrap_err();
    let request = ExplainRequest { image, identity: Some(alice), dry_run: false };
    let explanation = daemon.client().explain(request).await.unwrap();
    daemon.logged("call failed").await;
    let (log, metrics) = (daemon.process.output(), daemon.metrics().await.0);
    let said = format!("{failure:?}\n{explanation:?}\n{log}\n{metrics}");

    let requests = registry.requests();
    let presented: Vec<_> = requests.iter().filter_map(presented).collect();
    assert!(!presented.is_empty(), "{requests:?}");
    for secret in presented.into_iter().chain([MARKER]) {
        let leaks: Vec<_> = said.lines().filter(|line| line.contains(secret)).collect();
        assert!(leaks.is_empty(), "{secret} is in {leaks:#?}");
    }
}

fn presented(request: &Request) -> Option<&str> {
    if let Some(password) = request.params.get("password") {
        return Some(password);
    }
    Some(request.header("authorization")?.split_once(' ')?.1.trim_end_matches('='))
}

#[tokio::test]
async fn a_registry_that_echoes_the_authorization_header_leaks_nothing() {
    for (auth, kind, code) in [
        (Auth::Basic, Kind::Manifest, 403),
        (Auth::Bearer, Kind::Token, 400),
        (Auth::Bearer, Kind::Manifest, 403),
        (Auth::Bearer, Kind::Blob, 500),
    ] {
        nothing_leaks_under(auth, move |request| {
            let message = format!("cannot use {}", presented(request)?);
            (request.kind == kind).then(|| explained(code, &message))
        })
        .await;
    }
}

#[tokio::test]
async fn a_registry_that_echoes_the_password_plainly_or_encoded_leaks_nothing() {
    let password = marked_password();
    for echo in
        [password.clone(), format!("{password:?}"), byte_serialize(password.as_bytes()).collect()]
    {
        nothing_leaks_under(Auth::Bearer, move |request| {
            (request.kind == Kind::Token).then(|| explained(403, &format!("{echo} has expired")))
        })
        .await;
    }
}

#[tokio::test]
async fn an_unreadable_reply_is_never_quoted() {
    for (kind, body) in [
        (Kind::Token, json!({"token": {"value": MARKER}})),
        (Kind::Token, json!({"token": format!("{MARKER}\n")})),
        (Kind::Manifest, json!({"config": MARKER})),
    ] {
        nothing_leaks_under(Auth::Bearer, move |request| {
            (request.kind == kind && request.status == 200)
                .then(|| body.to_string().into_response())
        })
        .await;
    }
}

#[tokio::test]
async fn a_signed_url_leaks_through_no_failure_of_its_storage() {
    let failures: [fn(&mut Registry); 4] = [
        |storage| storage.server.stop(),
        |storage| storage.replace(|_| Some(Redirect::temporary(&format!("?sig={MARKER}")))),
        |storage| {
            storage.replace(|_| Some(explained(403, &format!("/b?sig={MARKER} has expired"))))
        },
        |storage| {
            storage.replace(|_| Some((status(403), format!("<Signature>{MARKER}</Signature>"))))
        },
    ];
    for failure in failures {
        let mut storage = Registry::start(Auth::Anonymous);
        failure(&mut storage);
        let signed = format!("http://user:{MARKER}@{}/{MARKER}?sig={MARKER}", storage.host);
        nothing_leaks_under(Auth::Bearer, move |request| {
            (request.kind == Kind::Blob).then(|| Redirect::temporary(&signed).into_response())
        })
        .await;
    }
}

#[tokio::test]
async fn a_password_in_the_wrong_place_of_a_request_is_not_quoted() {
    let ((registry, image), daemon) = (public_image(), daemon(&["--log-level", "trace"]).await);
    let host = &registry.host;
    let entry = |entry| inline(json!({"auths": {host: entry}}).to_string());
    let mut said = String::new();
    for (image, identity) in [
        (format!("alice:{MARKER}@{image}"), anonymous()),
        (format!("https://alice:{MARKER}@{image}"), anonymous()),
        (image.clone(), inline(MARKER)),
        (image.clone(), entry(json!({"auth": format!("{MARKER}!")}))),
        (image.clone(), entry(json!({"username": "alice", "password": [MARKER]}))),
        (image.clone(), inline(docker_config(&format!("https://a:{MARKER}@{host}"), "a", "b"))),
    ] {
        said += &format!("{:?}\n", daemon.config(&image, &identity).await);
    }
    let pod = json!({"spec": {"containers": [{"name": "c", "image": image, "args": MARKER}]}});
    let failure = daemon.resolve_pod("team", &pod).await.unwrap_err();
    daemon.logged(failure.message()).await;
    said += failure.message();
    said += &daemon.process.output();
    assert!(!said.contains(MARKER), "{said}");
}

#[track_caller]
fn assert_harmless(output: &str) {
    assert_names(output, "FORGED");
    let is_harmful = |c: char| (c.is_control() && !matches!(c, '\n' | '\t')) || c == '\u{202e}';
    assert!(!output.contains(is_harmful), "{output:?}");
    assert!(!output.lines().any(|line| line.starts_with("FORGED")), "{output}");
}

#[tokio::test]
async fn neither_a_registry_nor_a_tenant_can_forge_a_log_line() {
    let Some(team) = Team::new().await else { return };
    let (registry, image) = public_image();
    registry.replace(|_| Some(explained(403, HOSTILE)));
    let key = format!("{}/{HOSTILE}", registry.host);
    team.cluster.pull_secret(&team.namespace, "pull", &docker_config(&key, "alice", "x")).await;
    let spec = objects::pod_spec(&[&image, HOSTILE], &["pull", HOSTILE]);
    // Posted as JSON, since an apply is read as YAML, which takes no control characters.
    let pods = format!("/api/v1/namespaces/{}/pods", team.namespace);
    team.cluster.post(&pods, &objects::workload("Pod", &team.namespace, "web", spec)).await;

    let folder = Folder::new();
    let socket = format!("unix:{}", folder.path("socket"));
    let flags = ["--log-format=text", "--log-level=trace", "--listen", &socket];
    let builder = patient(team.account.daemon()).args(&["--plain-http", &registry.host]);
    let daemon = builder.args(&flags).spawn();
    until("the listener", async || daemon.output().contains("listening")).await;
    until("the warmer's failure", async || daemon.output().contains("cannot warm an image")).await;

    let mut client = client(Endpoint::from_shared(socket).unwrap().connect_lazy(), None);
    let calls = [
        (image.as_str(), pod(&team.namespace, &["pull", HOSTILE])),
        (&image, pod(HOSTILE, &[])),
        (&image, workload(&team.namespace, "Deployment", HOSTILE)),
        (HOSTILE, anonymous()),
    ];
    for (image, identity) in &calls {
        client.get_image_config(GetImageConfigRequest::new(image, identity)).await.unwrap_err();
    }
    until("the log", async || daemon.output().matches("call failed").count() >= calls.len()).await;
    assert_harmless(&daemon.output());
}

#[tokio::test]
async fn no_command_passes_escapes_on_to_the_terminal() {
    let registry = Registry::start(Auth::Anonymous);
    let text = ["User", "WorkingDir", "StopSignal"].map(|field| (field, json!(HOSTILE)));
    let lists = ["Cmd", "Env"].map(|field| (field, json!([HOSTILE])));
    let sets = ["Volumes", "ExposedPorts"].map(|field| (field, json!({HOSTILE: {}})));
    let labels = ("Labels", json!({HOSTILE: HOSTILE}));
    let fields = text.into_iter().chain(lists).chain(sets).chain([labels]);
    let mut manifest =
        fields.fold(Image::new(HOSTILE), |image, (field, value)| image.set(field, value)).build();
    manifest.body["annotations"] = json!({HOSTILE: HOSTILE});
    let foreign = Image::new("/app").platform(&format!("linux/{HOSTILE}")).build();
    let index = Manifest::index([manifest, foreign]);
    let (image, refused) = (registry.push("app:v1", &index), registry.reference("refused"));
    registry.push("app", &Manifest::artifact(HOSTILE, "{}").attached_to(&index));
    let artifact = registry.push("app:chart", &Manifest::artifact(HOSTILE, "{}"));
    registry.replace(|request| (request.repository == "refused").then(|| explained(403, HOSTILE)));
    let folder = Folder::new();
    let mut pod = pod_of(&[&image, &refused]);
    (pod["kind"], pod["apiVersion"]) = ("Pod".into(), "v1".into());
    let pod = folder.write("pod.json", pod.to_string());

    for args in [
        &["get", &image, "--all-platforms"][..],
        &["get", &image, "-o", "json"],
        &["get", &artifact],
        &["get", &refused],
        &["explain", &refused],
        &["referrers", &image],
        &["pod", "-f", &pod],
    ] {
        println!("imgmeta {}", args.join(" "));
        let output = Cli::new(args).run().await;
        assert_harmless(&(output.stdout + &output.stderr));
    }
}
