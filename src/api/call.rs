//! What every call begins and ends with: its caller and its permit, then its span and metrics.

use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    Api, Caller,
    convert::duration,
    limit::CallPermit,
    memory::{CallMemory, ReplyMemory},
    turned_away,
};
use crate::{
    cluster::Permission,
    credentials::{Authorized, Scope},
    image::{CacheStatus, Failure, Reason},
    metrics::{self, Rpc, connections::TurnedAway},
    proto,
    resolver::{Answered, Request},
    support::printable,
    sync::budget::Tenant,
};

/// One call, from the authentication of its caller until its reply is ready.
pub struct Call {
    pub(super) caller: Caller,
    /// Whose share of the limits it takes. `None` for a local caller.
    pub(super) tenant: Option<Tenant>,
    began: Instant,
    deadline: Option<Instant>,
    /// Its part of `--max-calls`.
    _permit: Option<CallPermit>,
    pub(super) memory: CallMemory,
}

impl Call {
    /// Comes before the transport waits for the request, and again if it turns out longer.
    /// `length` is that of the whole body, as far as it is known.
    pub async fn reserve_request(&self, length: usize) -> Result<(), Failure> {
        // The message, and what is parsed out of it.
        if self.caller.is_carried(2 * length).await.inspect_err(report)? {
            return Ok(());
        }
        self.memory.reserve_request(length).await.inspect_err(report)
    }

    /// Comes before a reply of `length` bytes is encoded. It is all that the call holds, and is to
    /// be kept until the reply has been sent.
    pub async fn reserve_reply(&self, length: usize) -> Result<ReplyMemory, Failure> {
        self.memory.reserve_reply(length).await.inspect_err(report)
    }

    /// The same call for a stream to keep, which counts among `--max-streams` instead.
    pub(super) fn detached(&self) -> Self {
        Self { caller: self.caller.clone(), _permit: None, memory: CallMemory::none(), ..*self }
    }

    /// One poll of a stream.
    pub(super) fn poll_by(caller: &Caller) -> Self {
        Self {
            caller: caller.clone(),
            tenant: None,
            began: Instant::now(),
            deadline: None,
            _permit: None,
            memory: CallMemory::none(),
        }
    }

    /// Counts a look-up that has ended. `None` is a failure.
    pub(super) fn count(&self, rpc: Rpc, status: Option<CacheStatus>) {
        metrics::lookup(rpc, status, self.began.elapsed());
    }

    pub(super) fn count_error(&self, rpc: Rpc) {
        self.count(rpc, None);
    }

    /// Counts a look-up. As an `async fn`, this would hold the large future twice.
    pub(super) fn counted<T>(
        &self,
        rpc: Rpc,
        lookup: impl Future<Output = Result<Answered<T>, Failure>>,
    ) -> impl Future<Output = Result<Answered<T>, Failure>> {
        lookup.inspect(move |result| {
            let status = result.as_ref().ok().map(|answered| answered.provenance.status);
            self.count(rpc, status);
        })
    }

    /// Runs an operation that is one look-up.
    pub(super) fn look_up<T>(
        &self,
        rpc: Rpc,
        lookup: impl Future<Output = Result<Answered<T>, Failure>>,
    ) -> impl Future<Output = Result<Answered<T>, Failure>> {
        observed(rpc.name(), self.counted(rpc, lookup))
    }
}

/// Runs an operation in its span, and reports its failure.
pub(super) fn observed<T>(
    rpc: &'static str,
    operation: impl Future<Output = Result<T, Failure>>,
) -> impl Future<Output = Result<T, Failure>> {
    operation.inspect_err(report).instrument(tracing::debug_span!("call", rpc))
}

/// Operations report their own failures. A transport calls this for a request that it cannot read.
pub fn report(failure: &Failure) {
    metrics::error(failure.reason);
    match failure.reason {
        Reason::Overloaded => turned_away(TurnedAway::Call, failure),
        Reason::CallerUnknown | Reason::NamespaceNotAllowed => {
            turned_away(TurnedAway::Unauthorized, failure);
        }
        _ => {}
    }
    tracing::debug!(reason = failure.reason.as_str(), error = %printable(&failure.message), "call failed");
}

impl Api {
    /// Comes before the request is read, so that a stranger holds neither memory nor a permit.
    /// `timeout` is how long the caller will wait.
    pub async fn begin(
        &self,
        mut caller: Caller,
        timeout: Option<Duration>,
    ) -> Result<Call, Failure> {
        let began = Instant::now();
        let tenant = caller.authenticate_once().await.inspect_err(report)?;
        let permit = self.calls.acquire(tenant).inspect_err(report)?;
        let memory = CallMemory::new(&self.budget, tenant);
        // Early enough for the answer still to reach the caller.
        let deadline = timeout.and_then(|timeout| {
            began.checked_add(timeout - (timeout / 10).min(Duration::from_secs(1)))
        });
        Ok(Call { caller, tenant, began, deadline, _permit: Some(permit), memory })
    }

    /// Checks that the caller may read images as `identity`.
    pub(super) async fn admit(
        &self,
        call: &Call,
        identity: Option<proto::Identity>,
        freshness: Option<proto::Freshness>,
    ) -> Result<Request, Failure> {
        let scope = self.checks.authorize(&call.caller, Permission::GET_IMAGES, identity).await?;
        self.request(call, scope, freshness)
    }

    pub(super) fn request(
        &self,
        call: &Call,
        scope: Authorized<Scope>,
        freshness: Option<proto::Freshness>,
    ) -> Result<Request, Failure> {
        call.memory.charge_to(scope.tenant())?;
        let freshness = freshness.unwrap_or_default();
        let mut request = self.resolver.request(scope);
        request.deadline = call.deadline;
        Ok(request
            .with_max_age(duration("max_age", freshness.max_age)?.unwrap_or(Duration::MAX))
            .with_max_stale(duration("max_stale", freshness.max_stale)?.unwrap_or(Duration::MAX)))
    }
}
