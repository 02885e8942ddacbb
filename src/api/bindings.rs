//! `ListBindings` and `WatchBindings`.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use tokio::sync::watch;

use super::{Api, Call, call::observed, caller::Caller, convert::invalid, streams::Replies};
use crate::{
    cluster::{Binding, Permission},
    model::{
        Failure, Reason,
        proto::{self, watch_bindings_response::Event},
    },
    workloads::Status,
};

const DEFAULT_PAGE: usize = 500;
const MAX_PAGE: usize = 1000;
/// A stream looks again this long after a change, and after `LOOK_ANYWAY` without one: a deleted
/// Secret that is read by name announces nothing.
const SETTLE: Duration = Duration::from_millis(250);
/// Keeps a stream over a large cluster to a fraction of a core.
const SETTLE_PER_BINDING: Duration = Duration::from_micros(50);
const LOOK_ANYWAY: Duration = Duration::from_secs(5);

/// Namespace, kind, workload and container: the order of a list, and a page token.
type Position = [String; 4];

fn position(binding: &Binding) -> [&str; 4] {
    [&binding.scope.namespace, binding.kind.name(), &binding.name, &binding.container]
}

impl Api {
    pub async fn list_bindings(
        &self,
        call: &Call,
        message: proto::ListBindingsRequest,
    ) -> Result<proto::ListBindingsResponse, Failure> {
        observed("ListBindings", self.binding_page(&call.caller, message)).await
    }

    pub async fn watch_bindings(
        self: &Arc<Self>,
        call: &Call,
        message: proto::WatchBindingsRequest,
    ) -> Result<Replies<proto::WatchBindingsResponse>, Failure> {
        observed("WatchBindings", self.binding_stream(call.caller.clone(), message.namespace)).await
    }

    async fn binding_page(
        &self,
        caller: &Caller,
        message: proto::ListBindingsRequest,
    ) -> Result<proto::ListBindingsResponse, Failure> {
        let namespaces =
            self.visible(caller, Permission::LIST_BINDINGS, &message.namespace).await?;
        let workloads = self.workloads()?;
        let size = match usize::try_from(message.page_size)
            .map_err(|_| invalid("page_size must not be negative"))?
        {
            0 => DEFAULT_PAGE,
            size => size.min(MAX_PAGE),
        };
        let after = decode_token(&message.page_token)?;
        let after = after.each_ref().map(String::as_str);
        let mut page = Vec::new();
        for namespace in namespaces.iter().filter(|namespace| ***namespace >= *after[0]) {
            let mut bindings = workloads.cluster.bindings(namespace);
            bindings.retain(|binding| position(binding) > after);
            bindings.sort_by(|a, b| position(a).cmp(&position(b)));
            page.append(&mut bindings);
            if page.len() > size {
                break;
            }
        }
        let last = page.get(size - 1).filter(|_| page.len() > size);
        let next_page_token = last
            .map(|last| BASE64_URL_SAFE_NO_PAD.encode(position(last).join("/")))
            .unwrap_or_default();
        page.truncate(size);
        let bindings = workloads.warmer.statuses(page).await;
        let bindings =
            bindings.into_iter().map(|(binding, status)| self::message(&binding, status)).collect();
        Ok(proto::ListBindingsResponse { bindings, next_page_token, ..Default::default() })
    }

    async fn binding_stream(
        self: &Arc<Self>,
        caller: Caller,
        namespace: String,
    ) -> Result<Replies<proto::WatchBindingsResponse>, Failure> {
        self.visible(&caller, Permission::WATCH_BINDINGS, &namespace).await?;
        let workloads = self.workloads()?;
        let watcher = BindingWatcher {
            changes: [workloads.cluster.changes(), workloads.warmer.progress()],
            api: self.clone(),
            caller,
            namespace,
            is_synced: false,
            sent: BTreeMap::new(),
            digests: HashMap::new(),
            queue: VecDeque::new(),
        };
        self.until_drain(watcher, BindingWatcher::next)
    }

    /// `namespace` if the caller may see it or, for an empty one, all that it may. In order.
    async fn visible(
        &self,
        caller: &Caller,
        permission: Permission,
        namespace: &str,
    ) -> Result<Vec<Arc<str>>, Failure> {
        match namespace {
            "" => caller.authenticate().await?,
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

fn decode_token(token: &str) -> Result<Position, Failure> {
    if token.is_empty() {
        return Ok(Position::default());
    }
    let text =
        BASE64_URL_SAFE_NO_PAD.decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let parts = text.and_then(|text| {
        text.splitn(4, '/').map(str::to_owned).collect::<Vec<_>>().try_into().ok()
    });
    parts.ok_or_else(|| invalid("page_token did not come from ListBindings"))
}

struct BindingWatcher {
    api: Arc<Api>,
    caller: Caller,
    namespace: String,
    changes: [watch::Receiver<()>; 2],
    is_synced: bool,
    sent: BTreeMap<Position, Sent>,
    /// How many of `sent` have each digest.
    digests: HashMap<String, usize>,
    queue: VecDeque<proto::WatchBindingsResponse>,
}

/// The parts of a binding whose change is news.
#[derive(Clone, Default, PartialEq)]
struct Sent {
    image: String,
    /// Kept while the image cannot be read, so that its return is not taken for a new digest.
    last_digest: String,
    is_read: bool,
    credential: Option<proto::CredentialSource>,
    failure: Option<String>,
}

impl BindingWatcher {
    async fn next(mut self) -> Result<(proto::WatchBindingsResponse, Self), Failure> {
        loop {
            if let Some(event) = self.queue.pop_front() {
                return Ok((event, self));
            }
            if self.is_synced {
                let [workloads, warming] = &mut self.changes;
                tokio::select! {
                    _ = workloads.changed() => {}
                    _ = warming.changed() => {}
                    () = tokio::time::sleep(LOOK_ANYWAY) => {}
                }
                tokio::time::sleep(SETTLE.max(SETTLE_PER_BINDING * self.sent.len() as u32)).await;
            }
            match Box::pin(self.look()).await {
                Err(failure) if self.is_synced && failure.reason.is_transient() => {}
                result => result?,
            }
        }
    }

    async fn look(&mut self) -> Result<(), Failure> {
        self.changes.iter_mut().for_each(watch::Receiver::mark_unchanged);
        let api = self.api.clone();
        let namespaces =
            api.visible(&self.caller, Permission::WATCH_BINDINGS, &self.namespace).await?;
        let workloads = api.workloads()?;
        let mut before = std::mem::take(&mut self.sent);
        // Released last, so that a digest which only moves between workloads is not new.
        let mut released = Vec::new();
        for namespace in namespaces {
            for (binding, status) in
                workloads.warmer.statuses(workloads.cluster.bindings(&namespace)).await
            {
                let position = position(&binding).map(str::to_owned);
                let earlier = before.remove(&position);
                let sent = self.compare(earlier.as_ref(), self::message(&binding, status));
                released.extend(earlier.map(|earlier| earlier.last_digest));
                self.sent.insert(position, sent);
            }
        }
        for ([namespace, kind, name, container], sent) in before {
            let workload = Some(proto::WorkloadRef { namespace, kind, name });
            self.push(
                Event::Removed,
                Some(proto::Binding {
                    workload,
                    container,
                    image: sent.image,
                    ..Default::default()
                }),
                false,
            );
            released.push(sent.last_digest);
        }
        for digest in released {
            self.digests.entry(digest).and_modify(|count| *count -= 1);
        }
        self.digests.retain(|_, count| *count > 0);
        if !std::mem::replace(&mut self.is_synced, true) {
            self.push(Event::Synced, None, false);
        }
        Ok(())
    }

    /// Queues `binding` if it is news.
    fn compare(&mut self, earlier: Option<&Sent>, binding: proto::Binding) -> Sent {
        let is_read = !binding.digest.is_empty();
        let kept = earlier.filter(|_| !is_read).map(|earlier| &earlier.last_digest);
        let sent = Sent {
            image: binding.image.clone(),
            last_digest: kept.unwrap_or(&binding.digest).clone(),
            is_read,
            credential: binding
                .provenance
                .as_ref()
                .and_then(|provenance| provenance.credential.clone()),
            failure: binding.failure.as_ref().map(|failure| failure.reason.clone()),
        };
        let holders = self.digests.entry(sent.last_digest.clone()).or_default();
        *holders += 1;
        let new_digest = is_read && *holders == 1;
        if earlier != Some(&sent) {
            self.push(Event::Set, Some(binding), new_digest);
        }
        sent
    }

    fn push(&mut self, event: Event, binding: Option<proto::Binding>, new_digest: bool) {
        self.queue.push_back(proto::WatchBindingsResponse {
            event: event.into(),
            binding,
            new_digest,
            ..Default::default()
        });
    }
}

fn message(binding: &Binding, status: Status) -> proto::Binding {
    let mut message = proto::Binding {
        workload: Some(proto::WorkloadRef {
            namespace: binding.scope.namespace.clone(),
            kind: binding.kind.name().to_owned(),
            name: binding.name.to_string(),
        }),
        container: binding.container.to_string(),
        image: binding.image.to_string(),
        ..Default::default()
    };
    match status {
        Status::Pending => {}
        Status::Read(read) => {
            (message.digest, message.provenance) =
                (read.value.to_string(), Some(read.provenance.into()))
        }
        Status::Failing(failure) => message.failure = Some(Failure::clone(&failure).into()),
    }
    message
}
