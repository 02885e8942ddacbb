//! `imgmeta bindings`, and the words for a binding in any table.

use super::{
    Error, args,
    document::{self, Layout},
    follow::follow,
    in_process::Work,
    output,
    session::ApiClient,
    target::{Concern, Destination},
};
use crate::proto::{self, Binding, BindingStatus, watch_bindings_response::Event};

const SHORT_DIGEST: usize = "sha256:".len() + 12;
const COLUMNS: [&str; 7] =
    ["NAMESPACE", "WORKLOAD", "CONTAINER", "IMAGE", "DIGEST", "CREDENTIAL", "STATUS"];

pub async fn run(args: args::BindingsArgs) -> Result<(), Error> {
    let (format, target) = (args.common.output, Destination::of(&args.common, Concern::Daemon));
    let namespace = target.listed_namespace(args.namespace.as_deref(), args.all_namespaces)?;
    let mut session = ApiClient::open(args.common, &target, Work::Inventory(&namespace)).await?;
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
