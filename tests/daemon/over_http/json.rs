//! The unary calls in Connect's JSON.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_NO_PAD},
};
use prost::Message;
use serde_json::{Value, json};

use super::client::*;
use crate::support::{api::*, cluster::objects, *};

async fn start() -> (Registry, Daemon, Http) {
    let (registry, daemon) = (Registry::start(Auth::Bearer), Daemon::start(&LISTEN).await);
    let http = Http::plain(&daemon);
    (registry, daemon, http)
}

#[tokio::test]
async fn an_answer_has_its_empty_fields_and_an_error_its_reason() {
    let (registry, daemon, http) = start().await;
    let label = "\"},\n\u{1b}é";
    let manifest = Image::new("/app").set("Labels", json!({"a": label})).build();
    let image = registry.push_for(&["alice"], "app:1", &manifest);
    let identity = json!({"dockerConfig": STANDARD.encode(registry.docker_config("alice"))});

    let (status, reply) =
        http.call("GetImageConfig", json!({"image": image, "identity": identity})).await;
    assert_eq!((status, &reply["digest"]), (200, &json!(manifest.digest())), "{reply}");
    let config = &reply["config"];
    assert_eq!([&config["user"], &config["cmd"]], [&json!(""), &json!([])]);
    assert_eq!(config["labels"]["a"], label);

    let (status, error) = http.call("GetImageConfig", json!({"image": image})).await;
    assert_eq!((status, &error["code"]), (403, &json!("permission_denied")));
    assert_eq!(error["reason"], "CREDENTIALS_REJECTED");
    assert_eq!(error["details"][0]["type"], "google.rpc.ErrorInfo");
    let detail = STANDARD_NO_PAD.decode(error["details"][0]["value"].as_str().unwrap()).unwrap();
    assert_eq!(
        tonic_types::pb::ErrorInfo::decode(&*detail).unwrap().reason,
        "CREDENTIALS_REJECTED"
    );

    assert_eq!(daemon.metric("imgmeta_lookups_total", &[("rpc", "GetImageConfig")]).await, 2.);
    let refused = [("route", "json"), ("code", "403")];
    assert_eq!(daemon.metric("imgmeta_http_requests_total", &refused).await, 1.);
}

#[tokio::test]
async fn every_method_of_the_service_is_routed() {
    let (_, _daemon, http) = start().await;
    let contract = include_str!("../../../proto/imgmeta/v1/imgmeta.proto");
    let methods: Vec<_> = contract.lines().filter_map(|line| line.strip_prefix("  rpc ")).collect();
    assert!(methods.len() >= 12);
    for method in methods {
        let (status, error) = http.call(method.split('(').next().unwrap(), json!({})).await;
        // Each operation has its own complaint about an empty request.
        assert_eq!(status, 400, "{method}: {error}");
        assert!(!error["message"].as_str().unwrap().contains("the body is not"), "{error}");
    }
}

#[tokio::test]
async fn resolve_pod_takes_a_plain_pod_or_workload_without_a_content_type() {
    let (registry, _daemon, http) = start().await;
    let image = publish(&registry, "app:1", &Manifest::multi_platform("/app"));
    for kind in ["Pod", "Deployment", "CronJob"] {
        let object = objects::workload(kind, "team", "web", objects::pod_spec(&[&image], &[]));
        let body = format!(
            "\u{feff}{:#}\r\n",
            json!({"allPlatforms": true, "pod": object, "namespace": "team"})
        );
        let (status, reply) = send(http.request(&format!("{SERVICE}/ResolvePod")).body(body)).await;
        assert_eq!(
            (status, &reply["containers"][0]["command"]),
            (200, &json!(["/app"])),
            "{reply}"
        );
        assert_eq!(reply["containers"][0]["allConfigs"][1]["platform"], "linux/arm64");
    }
}

#[tokio::test]
async fn a_connect_client_may_send_binary_and_set_a_deadline() {
    let (registry, _daemon, http) = start().await;
    let manifest = Manifest::image("/app");
    let (image, path) =
        (publish(&registry, "app:1", &manifest), format!("{SERVICE}/ResolveDigest"));

    let gate = registry.hold(|_| true);
    let hurried = http.request(&path).header("connect-timeout-ms", "200");
    let (status, error) = send(hurried.json(&json!({"image": image}))).await;
    assert_eq!((status, &error["reason"]), (503, &json!("REGISTRY_UNAVAILABLE")));
    gate.open();

    let body = ResolveDigestRequest { image, ..Default::default() }.encode_to_vec();
    let request = http.request(&path).header("content-type", "application/proto").body(body);
    let reply = request.send().await.unwrap().bytes().await.unwrap();
    assert_eq!(ResolveDigestResponse::decode(reply).unwrap().digest, manifest.digest());
}

#[tokio::test]
async fn a_bad_request_gets_a_4xx_that_names_the_cause_and_quotes_no_value() {
    let folder = Folder::new();
    let tokens = folder.write("tokens", TOKEN);
    let flags = [&LISTEN[..], &["--admit", "pin", "--push-token-file", &tokens]].concat();
    let daemon = Daemon::start(&flags).await;
    let http = Http::plain(&daemon).with_token(TOKEN);
    let (get, pod) = (format!("{SERVICE}/GetImageConfig"), format!("{SERVICE}/ResolvePod"));
    let refused = async |request: reqwest::RequestBuilder, status: u16, cause: &str| {
        let (got, error) = send(request).await;
        let text = error.to_string();
        assert!(got == status && text.contains(cause) && !text.contains("hunter2"), "{got} {text}");
    };
    let body = |path: &str, body: Value| http.request(path).json(&body);

    let huge = bytes::Bytes::from(vec![b' '; 8 << 20]);
    for path in [&get, &pod, "/admission", "/gatekeeper", "/push/harbor"] {
        refused(http.request(path).body("{hunter2"), 400, "invalid JSON at line 1").await;
        refused(http.request(path).body(""), 400, "invalid JSON").await;
        refused(body(path, json!("hunter2")), 400, "expected a JSON object").await;
        refused(http.request(path).body(huge.clone()), 413, "exceeds the limit").await;
        let chunks = futures::stream::iter([Ok::<_, std::io::Error>(huge.clone())]);
        refused(http.request(path).body(reqwest::Body::wrap_stream(chunks)), 413, "MiB").await;
        let from_a_page = body(path, json!({})).header("origin", "http://page.test");
        refused(from_a_page, 403, "web page").await;
    }
    refused(body(&get, json!({"imag": "x"})), 400, "imag").await;
    refused(body(&get, json!({"identity": {"pod": "hunter2"}})), 400, "identity.pod").await;
    refused(
        body(&get, json!({"identity": {"pod": {"pullSecrets": vec![""; 20_000]}}})),
        413,
        "values",
    )
    .await;
    refused(body(&pod, json!({"pod": {}, "podJson": "e30="})), 400, "not both").await;
    refused(body("/admission", json!({"apiVersion": "admission.k8s.io/v1"})), 400, "`request`")
        .await;
    refused(body("/push/harbor", json!({})), 400, "not an event").await;
    refused(body("/push/other", json!({})), 404, "distribution, harbor").await;
    refused(body(&format!("{SERVICE}/getImageConfig"), json!({})), 404, "unimplemented").await;
    refused(body("/", json!({})), 404, "/gatekeeper").await;
    refused(http.request(&get).form(&[("a", "b")]), 415, "application/json").await;
}

#[tokio::test]
async fn a_path_takes_only_post_whatever_slashes_are_around_it() {
    let (_, daemon, http) = start().await;
    let explain = format!("{SERVICE}/Explain");
    for (route, path) in [
        ("json", explain.as_str()),
        ("gatekeeper", "/gatekeeper/pin"),
        ("admission", "/admission"),
        ("push", "/push/quay"),
    ] {
        for path in [path.to_owned(), format!("/{path}/?timeout=1s")] {
            let reply = http.get(&path).await;
            assert_eq!(reply.status(), 405, "{path}");
            assert_eq!(reply.headers()["allow"], "POST", "{path}");
            let text = reply.text().await.unwrap();
            assert!(text.contains("use POST"), "{text}");
            assert_eq!(text.contains("systemError"), route == "gatekeeper", "{text}");
        }
        let labels = [("route", route), ("code", "405")];
        assert_eq!(daemon.metric("imgmeta_http_requests_total", &labels).await, 2.);
    }
    for path in ["/other", SERVICE, &format!("{explain}s"), &format!("{SERVICE}/%ff")] {
        let (status, error) = http.post(path, &json!({})).await;
        assert_eq!((status, &error["code"]), (404, &json!("unimplemented")), "{path}");
    }
    assert_eq!(daemon.metric("imgmeta_http_requests_total", &[("route", "other")]).await, 1.);
    let (_, error) = http.post("/gatekeeper/?timeout=soon", &json!({})).await;
    assert!(error.to_string().contains("timeout must be like 3s"), "{error}");
}

#[tokio::test]
async fn each_path_is_off_until_asked_for_and_none_is_open_beyond_loopback() {
    let (_, _daemon, http) = start().await;
    for (path, flag) in [("/admission", "--admit"), ("/push/quay", "--push-token-file")] {
        let (status, error) = http.post(path, &json!({})).await;
        assert!(status == 404 && error["message"].as_str().unwrap().ends_with(flag), "{error}");
    }

    let (ca, folder) = (Ca::new(), Folder::new());
    let (server, tokens) = (ca.server(), folder.write("tokens", TOKEN));
    for partial in [&[][..], &tls_flags(&server), &["--push-token-file", &tokens]] {
        let daemon = Daemon::builder().args(&["--http-listen", "0.0.0.0:0"]).args(partial);
        assert!(daemon.is_rejected().await.contains("beyond loopback"));
    }
    let weak = ["--push-token-file", &folder.write("weak", "secret")];
    assert!(Daemon::builder().args(&LISTEN).args(&weak).is_rejected().await.contains("line 1"));
}
