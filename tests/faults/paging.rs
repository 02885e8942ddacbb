//! Tag lists through each registry's way of paging: complete, or an error.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::{
    Json,
    response::{IntoResponse, Redirect, Response},
};
use serde_json::json;
use tonic::{Status, Streaming};

use crate::shorthand::*;

/// How a registry pages. The default follows the specification.
#[derive(Clone, Copy, Debug)]
struct Paging {
    /// The page size without `n`.
    default_size: usize,
    /// A larger `n` is lowered to this.
    max_size: usize,
    /// A larger `n` is answered with 400.
    max_n: usize,
    reads_n: bool,
    last: Last,
    /// The `Link` header, in which `QUERY` and `HOST` are filled in.
    link: Option<&'static str>,
}

/// What becomes of a `last` that names a tag. Links carry a cursor of the registry's own.
#[derive(Clone, Copy, Debug)]
enum Last {
    Honoured,
    Included,
    Ignored,
    Rejected,
}

const SPEC: Paging = Paging {
    default_size: usize::MAX,
    max_size: usize::MAX,
    max_n: usize::MAX,
    reads_n: true,
    last: Last::Honoured,
    link: Some(r#"</v2/app/tags/list?QUERY>; rel="next""#),
};

impl Paging {
    fn respond(self, tags: &[String], request: &Request) -> Response {
        let number = |name| request.params.get(name).map(|n| n.parse::<usize>().unwrap());
        if number("n").is_some_and(|n| n > self.max_n) {
            return explained(400, "invalid page size");
        }
        let after = |last| tags.iter().position(|tag| tag == last).unwrap() + 1;
        let start = match (request.params.get("last"), self.last) {
            (None, _) | (_, Last::Ignored) => number("cursor").unwrap_or(0),
            (Some(last), Last::Honoured) => after(last),
            (Some(last), Last::Included) => after(last) - 1,
            (Some(_), Last::Rejected) => return explained(400, "invalid pagination token"),
        };
        let size = number("n").filter(|_| self.reads_n).unwrap_or(self.default_size);
        let end = start + size.min(self.max_size).min(tags.len() - start);
        let link = self.link.filter(|_| end < tags.len()).map(|link| {
            let link = link.replace("HOST", request.header("host").unwrap());
            [("link", link.replace("QUERY", &format!("n={size}&cursor={end}")))]
        });
        // ECR serves the list as text/plain, and GCR adds the last two fields.
        let page = json!({"name": "app", "tags": tags[start..end], "child": [], "manifest": {}});
        (link, page.to_string()).into_response()
    }

    /// Lists `count` tags, which the registry keeps in no useful order.
    async fn list(self, daemon: &Daemon, count: usize) -> Result<Vec<String>, Status> {
        let mut tags = numbered(count);
        fastrand::Rng::with_seed(1).shuffle(&mut tags);
        list(daemon, move |request| self.respond(&tags, request)).await
    }

    async fn lists_everything(self, daemon: &Daemon, counts: &[usize]) {
        for &count in counts {
            let listed = self.list(daemon, count).await;
            let listed = listed.unwrap_or_else(|error| panic!("{count} tags, {self:?}: {error}"));
            assert!(listed == numbered(count), "{} of {count} tags, {self:?}", listed.len());
        }
    }
}

async fn list(
    daemon: &Daemon,
    page: impl Fn(&Request) -> Response + Send + Sync + 'static,
) -> Result<Vec<String>, Status> {
    let registry = Registry::start(Auth::Anonymous);
    registry.replace(move |request| (request.kind == Kind::Tags).then(|| page(request)));
    // Progress reports keep ten thousand pages from looking like a hang.
    all_tags(start_with_progress(daemon, &registry).await).await
}

async fn start_with_progress(daemon: &Daemon, registry: &Registry) -> Streaming<ListTagsResponse> {
    let repository = registry.reference("app");
    let request = ListTagsRequest { repository, report_progress: true, ..Default::default() };
    daemon.client().list_tags(request).await.unwrap().into_inner()
}

async fn all_tags(mut stream: Streaming<ListTagsResponse>) -> Result<Vec<String>, Status> {
    let mut tags = Vec::new();
    while let Some(message) = next(&mut stream).await? {
        tags.extend(message.tags);
    }
    Ok(tags)
}

fn page_number(request: &Request) -> usize {
    request.params.get("page").map_or(0, |page| page.parse().unwrap())
}

fn page_before(next: usize, tags: impl serde::Serialize) -> Response {
    ([("link", format!(r#"<?page={next}>; rel="next""#))], Json(json!({"tags": tags})))
        .into_response()
}

/// Around the page sizes, where a full last page looks like one that was cut short.
const COUNTS: &[usize] = &[0, 1, 50, 100, 101, 1000, 1088, 2000];

#[tokio::test]
async fn each_registrys_way_of_paging_gives_every_tag() {
    let daemon = daemon(&[]).await;
    let harbor = SPEC;
    let distribution = Paging { max_size: 1000, ..SPEC };
    let ecr = Paging { default_size: 100, max_n: 1000, last: Last::Rejected, ..SPEC };
    let quay = Paging { default_size: 100, max_size: 100, ..SPEC };
    let old_quay = Paging { default_size: 50, reads_n: false, last: Last::Ignored, ..SPEC };
    let gcr = Paging { reads_n: false, last: Last::Ignored, link: None, ..SPEC };
    for paging in [harbor, distribution, ecr, quay, old_quay, gcr] {
        paging.lists_everything(&daemon, COUNTS).await;
    }
}

#[tokio::test]
async fn a_full_last_page_is_the_end_where_only_links_lead_on() {
    Paging { last: Last::Ignored, ..SPEC }.lists_everything(&daemon(&[]).await, COUNTS).await;
}

#[tokio::test]
async fn a_full_page_without_a_link_is_followed_with_last() {
    let daemon = daemon(&[]).await;
    for (max_size, last) in [(1000, Last::Honoured), (100, Last::Honoured), (1000, Last::Included)]
    {
        Paging { max_size, last, link: None, ..SPEC }.lists_everything(&daemon, COUNTS).await;
    }
}

#[tokio::test]
async fn short_pages_without_a_link_are_followed_with_last() {
    Paging { max_size: 50, link: None, ..SPEC }.lists_everything(&daemon(&[]).await, &[120]).await;
}

#[tokio::test]
async fn a_refused_page_size_is_lowered_and_then_left_out() {
    let daemon = daemon(&[]).await;
    Paging { max_n: 100, ..SPEC }.lists_everything(&daemon, &[1088]).await;
    Paging { max_n: 0, link: None, ..SPEC }.lists_everything(&daemon, &[100, 1088]).await;
}

#[tokio::test]
async fn links_are_followed_in_every_form_and_after_short_pages() {
    let daemon = daemon(&[]).await;
    for link in [
        r#"<http://HOST/v2/app/tags/list?QUERY>; rel="next""#,
        r#"<https://HOST/v2/app/tags/list?QUERY>; rel="next""#,
        r#"<list?QUERY&opaque=a%2Fb%2B,c;d>;rel=next"#,
        r#"<?cursor=0>; rel="first"; title="a, b", <?QUERY>; REL="next last""#,
    ] {
        Paging { max_size: 7, link: Some(link), ..SPEC }.lists_everything(&daemon, &[20]).await;
    }

    let with_a_gap = list(&daemon, |request| match page_number(request) {
        0 => page_before(1, ["b", "a"]),
        1 => page_before(2, ()),
        _ => Json(json!({"tags": ["c", "a", "no tag\n"]})).into_response(),
    });
    assert_eq!(with_a_gap.await.unwrap(), ["a", "b", "c"]);
}

#[tokio::test]
async fn a_registry_that_redirects_to_its_backend_is_listed_past_the_first_page() {
    let (backend, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    push_many(&backend, "project/app", 1088);
    let target = format!("{}/v2/project/app/tags/list", backend.server.url());
    let listed = list(&daemon, move |request| {
        let url = url::Url::parse_with_params(&target, &request.params).unwrap();
        Redirect::temporary(url.as_str()).into_response()
    });
    assert_eq!(listed.await.unwrap(), numbered(1088));
}

#[tokio::test]
async fn a_list_cut_short_with_no_way_on_is_an_error() {
    let daemon = daemon(&[]).await;
    for last in [Last::Ignored, Last::Rejected] {
        let listed = Paging { last, link: None, ..SPEC }.list(&daemon, 1088).await;
        assert_names(&listed.map(|tags| (last, tags.len())).is_unavailable(), "short");
    }
}

#[tokio::test]
async fn a_failure_on_a_later_page_fails_the_list_and_leaves_nothing_cached() {
    let daemon = daemon(&["--negative-ttl", "0s"]).await;
    let faults: [fn() -> Response; 8] = [
        || status(400).into_response(),
        || status(401).into_response(),
        || status(404).into_response(),
        || status(503).into_response(),
        || too_many_requests("600"),
        || "<html>Please sign in</html>".into_response(),
        || r#"{"tags": ["t000002", "#.into_response(),
        || explained(200, "try again"),
    ];
    for fault in faults {
        let registry = Registry::start(Auth::Anonymous);
        push_many(&registry, "app", 5);
        registry.set_page_size(2);
        let list = async || daemon.tags(&registry.reference("app"), &anonymous()).await;

        registry.replace(move |request| request.params.contains_key("last").then(fault));
        list().await.unwrap_err();
        registry.clear_hook();
        if fault().status() != 429 {
            assert_eq!(list().await.unwrap(), numbered(5));
        }
    }
}

#[tokio::test]
async fn a_token_that_lapses_between_pages_is_renewed() {
    let (registry, daemon) = (Registry::start(Auth::Bearer), daemon(&[]).await);
    push_many(&registry, "app", 5);
    registry.allow("alice", "app");
    registry.set_page_size(2);
    let gate = registry.hold(|request| request.kind == Kind::Tags && request.status == 200);

    let (repository, alice) = (registry.reference("app"), registry.login("alice"));
    let (listed, ()) = tokio::join!(daemon.tags(&repository, &alice), async {
        gate.reached_by(1).await;
        registry.expire_tokens();
        gate.open();
    });
    assert_eq!(listed.unwrap(), numbered(5));
    assert_eq!(registry.count(|request| request.kind == Kind::Token), 2);
}

#[tokio::test]
async fn page_loops_are_detected() {
    let daemon = daemon(&[]).await;
    let loops: [fn(usize) -> Response; 4] = [
        |page| page_before(page, [format!("t{page}")]),
        |page| page_before((page + 1) % 3, [format!("t{page}")]),
        |page| page_before(page + 1, ["the", "same"]),
        |page| page_before(page + 1, [""; 0]),
    ];
    for page in loops {
        let listed = list(&daemon, move |request| page(page_number(request))).await;
        assert_names(&listed.is_unavailable(), "loop");
    }
}

/// Pages of `size` tags of `length` characters each, without end.
async fn list_without_end(size: usize, length: usize) -> Result<Vec<String>, Status> {
    let rest = format!(r#","{}""#, "x".repeat(length)).repeat(size - 1);
    let pages = AtomicUsize::new(0);
    list(&daemon(&[]).await, move |_| {
        let page = pages.fetch_add(1, Ordering::Relaxed);
        let link = [("link", format!(r#"<?page={page}>; rel="next""#))];
        (link, format!(r#"{{"tags":["t{page}"{rest}]}}"#)).into_response()
    })
    .await
}

#[tokio::test]
async fn a_list_without_end_meets_the_limit_on_tags_or_bytes() {
    list_without_end(50_000, 1).await.is_too_large("the number of tags");
    list_without_end(10_000, 128).await.is_too_large("the tag list exceeds");
}

#[tokio::test]
async fn a_list_without_end_meets_the_limit_on_pages() {
    list_without_end(1, 1).await.is_too_large("the number of pages");
}

#[tokio::test]
async fn progress_is_reported_while_a_page_is_awaited_and_holds_no_tag() {
    let (registry, daemon) = (Registry::start(Auth::Anonymous), daemon(&[]).await);
    push_many(&registry, "app", 1088);
    let gate = registry.hold(|request| request.params.contains_key("last"));
    let mut stream = start_with_progress(&daemon, &registry).await;

    until("a report of the first page", async || {
        let report = next(&mut stream).await.unwrap().unwrap();
        assert_eq!((report.tags.len(), report.provenance), (0, None));
        report.listed == 1000
    })
    .await;
    gate.open();
    assert_eq!(all_tags(stream).await.unwrap(), numbered(1088));
}
