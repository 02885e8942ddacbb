//! `imgmeta bindings`, and the words for a binding in any table.

use std::time::{Duration, SystemTime};

use tonic_types::StatusExt;

use super::{
    Error, args,
    document::{self, Layout},
    follow::follow,
    in_process::Work,
    output, render,
    session::ApiClient,
    target::{Concern, Destination},
};
use crate::{
    image::{ImageRef, Reason},
    proto::{self, Binding, BindingStatus, identity::Source, watch_bindings_response::Event},
};

const SHORT_DIGEST: usize = "sha256:".len() + 12;
/// The start of 2013, before there were images. A reproducible build states 1970 or 1980.
const EARLIEST_BUILD: u64 = 1_356_998_400;
const COLUMNS: [&str; 7] =
    ["NAMESPACE", "WORKLOAD", "CONTAINER", "IMAGE", "DIGEST", "CREDENTIAL", "STATUS"];

pub async fn run(args: args::BindingsArgs) -> Result<(), Error> {
    let (format, target) = (args.common.output, Destination::of(&args.common, Concern::Daemon));
    let namespace = target.listed_namespace(args.namespace.as_deref(), args.all_namespaces)?;
    let session = ApiClient::open(args.common, &target, Work::Inventory(&namespace)).await?;
    if args.watch {
        return watch(&session, namespace, format).await;
    }
    let all = session.bindings(&namespace, None).await?;
    if !format.is_text() {
        return document::print(&all, format, Layout::Alone);
    }
    output::warnings(&all.warnings);
    output::table(&COLUMNS, all.bindings.iter().map(row))
}

async fn watch(session: &ApiClient, namespace: String, format: args::Format) -> Result<(), Error> {
    let message = proto::WatchBindingsRequest { namespace, filter: None };
    let mut initial = Some(Vec::new());
    let open = async || {
        let request = session.request(message.clone())?;
        Ok(session.client.clone().watch_bindings(request).await?.into_inner())
    };
    follow(session, open, |change: proto::WatchBindingsResponse| {
        if !format.is_text() {
            return document::print(&change, format, Layout::Stream);
        }
        let Some(mut row) = change.binding.as_ref().map(row) else {
            return initial.take().map_or(Ok(()), |rows| output::table(&COLUMNS, rows));
        };
        if let (Event::Removed, [.., status]) = (change.event(), &mut row) {
            "Removed".clone_into(status);
        }
        match &mut initial {
            Some(rows) => rows.push(row),
            None => output::line(&row.map(|text| output::cell(&text)).join("   "))?,
        }
        Ok(())
    })
    .await
}

fn row(binding: &Binding) -> [String; 7] {
    [
        namespace(binding),
        workload(binding),
        container(binding),
        binding.image.clone(),
        short(&binding.digest),
        credential(binding),
        status(binding),
    ]
}

pub fn namespace(binding: &Binding) -> String {
    binding.workload.as_ref().map(|own| own.namespace.clone()).unwrap_or_default()
}

pub fn workload(binding: &Binding) -> String {
    binding.workload.as_ref().map(|own| format!("{}/{}", own.kind, own.name)).unwrap_or_default()
}

pub fn container(binding: &Binding) -> String {
    format!("{}{}", if binding.volume { "volume/" } else { "" }, binding.container)
}

pub fn short(digest: &str) -> String {
    digest.chars().take(SHORT_DIGEST).collect()
}

pub fn credential(binding: &Binding) -> String {
    let source = binding.provenance.as_ref().and_then(|provenance| provenance.credential.as_ref());
    let name = source.map(|own| if own.secret.is_empty() { &own.kind } else { &own.secret });
    name.cloned().unwrap_or_default()
}

pub fn status(binding: &Binding) -> String {
    let word = match (&binding.failure, binding.status()) {
        (Some(failure), _) => &failure.reason,
        (None, BindingStatus::Ready) => "Ready",
        (None, BindingStatus::Stale) => "Stale",
        (None, _) => "Pending",
    };
    word.to_owned()
}

/// For a look-up as the binding's workload.
pub fn identity(binding: &Binding) -> Option<proto::Identity> {
    Some(proto::Identity { source: binding.workload.clone().map(Source::Workload) })
}

/// `None` unless its image states a time at which it can have been built.
pub fn age(binding: &Binding) -> Option<Duration> {
    let seconds =
        u64::try_from(binding.created?.seconds).ok().filter(|at| *at >= EARLIEST_BUILD)?;
    Some(SystemTime::UNIX_EPOCH.elapsed().ok()?.saturating_sub(Duration::from_secs(seconds)))
}

/// Why nothing is known of its image's config, if nothing is.
pub fn why_unread(binding: &Binding) -> Option<String> {
    match &binding.failure {
        _ if !binding.platforms.is_empty() || binding.provenance.is_some() => None,
        Some(failure) => Some(render::describe(failure)),
        None if binding.never_pulled => {
            Some("it is never pulled, so only its nodes know it".into())
        }
        None => Some("it has not been read yet".to_owned()),
    }
}

pub fn reason_of(status: &tonic::Status) -> Option<Reason> {
    Reason::named(&status.get_details_error_info()?.reason)
}

/// For a page that is passed around. What is no reference may hold a password.
pub fn image_to_share(binding: &Binding) -> &str {
    let is_suspect = binding.image.contains('@') && binding.image.parse::<ImageRef>().is_err();
    if is_suspect { "(not a valid reference)" } else { &binding.image }
}

/// Its repository as written, with the digest that its reference names.
pub fn by_digest(binding: &Binding) -> Option<String> {
    let image: ImageRef = binding.image.parse().ok().filter(|_| !binding.digest.is_empty())?;
    let repository = image.repository();
    Some(format!("{}@{}", repository.short_name().unwrap_or(repository.as_str()), binding.digest))
}
