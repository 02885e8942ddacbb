//! `ListBindings`, `WatchBindings` and `WatchDigests`.

mod details;
mod feed;
mod message;
mod pull_secrets;
mod stream;

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use details::Details;
use feed::DigestFeed;
use stream::Watcher;

use super::{Api, Call, call::observed, caller::Caller, convert::invalid, streams::Replies};
use crate::{
    cluster::{Binding, Permission},
    image::{Failure, Reason},
    inventory::InventoryFilter,
    proto,
    sync::budget::Tenant,
};

const DEFAULT_PAGE: usize = 500;
const MAX_PAGE: usize = 1000;
/// How many bindings are looked up at a time.
const CHUNK: usize = 32;
/// Ends the page token after an image volume, which may have a container's name.
const VOLUME_MARK: &str = "/volume";

/// Apart from the namespace's share for admission, and from every other reader's. The caller counts
/// too, since anyone may ask for all the namespaces that it can see.
fn reader_tenant(verb: &str, call: &Call, namespace: &str) -> Tenant {
    Tenant::of(("bindings", verb, call.tenant, namespace))
}

impl Api {
    pub async fn list_bindings(
        &self,
        call: &Call,
        message: proto::ListBindingsRequest,
    ) -> Result<proto::ListBindingsResponse, Failure> {
        observed("ListBindings", self.binding_page(call, message)).await
    }

    pub async fn watch_bindings(
        self: &Arc<Self>,
        call: &Call,
        message: proto::WatchBindingsRequest,
    ) -> Result<Replies<proto::WatchBindingsResponse>, Failure> {
        let open = async {
            self.visible(&call.caller, Permission::WATCH_BINDINGS, &message.namespace).await?;
            call.memory.charge_to(reader_tenant("watch", call, &message.namespace))?;
            let filter = self.filter_of(message.filter)?;
            let watcher = Watcher::new(self.clone(), call, message.namespace, filter)?;
            self.until_drain(call, Box::new(watcher), Watcher::next)
        };
        observed("WatchBindings", open).await
    }

    pub async fn watch_digests(
        self: &Arc<Self>,
        call: &Call,
        message: proto::WatchDigestsRequest,
    ) -> Result<Replies<proto::WatchDigestsResponse>, Failure> {
        let open = async {
            self.visible(&call.caller, Permission::WATCH_BINDINGS, &message.namespace).await?;
            call.memory.charge_to(reader_tenant("watch", call, &message.namespace))?;
            let feed = DigestFeed::open(self, call, message)?;
            self.until_drain(call, Box::new(feed), DigestFeed::next)
        };
        observed("WatchDigests", open).await
    }

    async fn binding_page(
        &self,
        call: &Call,
        message: proto::ListBindingsRequest,
    ) -> Result<proto::ListBindingsResponse, Failure> {
        let caller = &call.caller;
        let namespaces =
            self.visible(caller, Permission::LIST_BINDINGS, &message.namespace).await?;
        let workloads = self.workloads()?;
        call.memory.charge_to(reader_tenant("list", call, &message.namespace))?;
        let size = match usize::try_from(message.page_size)
            .map_err(|_| invalid("page_size must not be negative"))?
        {
            0 => DEFAULT_PAGE,
            size => size.min(MAX_PAGE),
        };
        let filter = self.filter_of(message.filter)?;
        let details = Details::try_from(message.details.unwrap_or_default())?;
        let ([first, kind, name, container], is_volume) = decode_token(&message.page_token)?;
        let after = (&*first, (&*kind, &*name, &*container, is_volume));

        // A namespace in which nothing could be listed is not among `namespaces`.
        let mut page = proto::ListBindingsResponse::default();
        let sees_all = message.namespace.is_empty()
            && caller.authorize(Permission::LIST_BINDINGS, None).await.is_ok();
        page.warnings = workloads.cluster.blind_spots(|namespace| {
            sees_all || namespaces.binary_search_by(|one| (**one).cmp(namespace)).is_ok()
        });
        if message.namespace.is_empty() && !sees_all {
            page.warnings.push("only the namespaces that the caller may see are listed".to_owned());
        }
        if !message.namespace.is_empty() && workloads.cluster.lacks_namespace(&message.namespace) {
            page.warnings.push(format!("namespace {} does not exist", message.namespace));
        }
        page.warnings.extend(self.unknown_nodes_warning());
        let mut last = String::new();
        let mut pulls = Vec::new();
        let mut memory = call.memory.account();
        'page: for namespace in namespaces.iter().filter(|namespace| ***namespace >= *after.0) {
            let version = workloads.inventory.version(namespace);
            let snapshot = workloads.inventory.snapshot(namespace, version, memory.tenant())?;
            let bindings = &snapshot.bindings;
            let start = bindings.partition_point(|one| (&**namespace, one.position()) <= after);
            for chunk in bindings[start..].chunks(CHUNK) {
                let wanted = chunk.iter().filter(|binding| filter.may_match(binding)).collect();
                let entries = workloads.inventory.entries(wanted).await;
                for entry in entries.into_iter().filter(|entry| filter.matches(entry)) {
                    if page.bindings.len() == size {
                        page.next_page_token = last;
                        break 'page;
                    }
                    if page.bindings.len() + 1 == size {
                        last = encode_token(entry.binding);
                    }
                    if details.has_pull_secrets {
                        pulls.push(pull_secrets::pull_of(entry.binding));
                    }
                    let binding = details.message(entry);
                    memory.try_grow(message::weight(&binding))?;
                    page.bindings.push(binding);
                }
            }
            tokio::task::consume_budget().await;
        }
        pull_secrets::fill(self, call, &mut page.bindings, &pulls, &mut memory).await?;
        Ok(page)
    }

    fn filter_of(&self, filter: Option<proto::BindingFilter>) -> Result<InventoryFilter, Failure> {
        let filter = filter.unwrap_or_default();
        if filter.unsigned && self.resolver.trust_policy().is_none() {
            return Err(invalid("only --trust-policy can say which images are unsigned"));
        }
        filter.try_into()
    }

    /// `namespace` if the caller may see it or, for an empty one, all that it may. In order.
    async fn visible(
        &self,
        caller: &Caller,
        permission: Permission,
        namespace: &str,
    ) -> Result<Vec<Arc<str>>, Failure> {
        match namespace {
            "" => caller.authorize_anywhere(permission).await?,
            named => self.checks.enter(caller, permission, named).await?,
        }
        let cluster = &self.workloads()?.cluster;
        cluster.check_listed().await?;
        if !namespace.is_empty() {
            return Ok(vec![namespace.into()]);
        }
        let is_allowed =
            async |namespace: Option<&str>| match caller.authorize(permission, namespace).await {
                Err(failure) if failure.reason == Reason::NamespaceNotAllowed => Ok(false),
                result => result.map(|()| true),
            };
        let (sees_all, mut visible) = (is_allowed(None).await?, Vec::new());
        for (namespace, _) in cluster.revisions() {
            if sees_all || is_allowed(Some(&namespace)).await? {
                visible.push(namespace);
            }
        }
        Ok(visible)
    }
}

fn encode_token(last: &Binding) -> String {
    let (namespace, (kind, name, container, is_volume)) =
        (&last.scope().namespace, last.position());
    let mark = if is_volume { VOLUME_MARK } else { "" };
    BASE64_URL_SAFE_NO_PAD.encode(format!("{namespace}/{kind}/{name}/{container}{mark}"))
}

/// The namespace, kind, workload and container to go on after, and whether that is a volume.
fn decode_token(token: &str) -> Result<([String; 4], bool), Failure> {
    if token.is_empty() {
        return Ok(Default::default());
    }
    let decode = || {
        let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
        let parts: Vec<_> = text.splitn(4, '/').map(str::to_owned).collect();
        let [namespace, kind, name, last] = parts.try_into().ok()?;
        let volume = last.strip_suffix(VOLUME_MARK);
        Some(([namespace, kind, name, volume.unwrap_or(&last).to_owned()], volume.is_some()))
    };
    decode().ok_or_else(|| invalid("page_token did not come from ListBindings"))
}
