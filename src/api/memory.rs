//! What calls and connections reserve from the memory budget.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::{
    image::Failure,
    sync::budget::{Budget, Reservation, Tenant},
};

/// A stream's state, its task and its buffers.
const CALL_BYTES: usize = 32 << 10;
const CONNECTION_BYTES: usize = 128 << 10;
/// The bytes as they came, the message, and what is parsed out of it.
const REQUEST_COPIES: usize = 4;
/// The message and its encoding.
const REPLY_COPIES: usize = 2;
const LARGE_REQUEST_BYTES: usize = 64 << 10;
const LARGE_REPLY_BYTES: usize = 256 << 10;

/// Shares for work that no namespace answers for, or none yet.
#[derive(Clone, Copy, Hash)]
pub enum Overhead {
    Connections,
    HealthChecks,
    /// Health watches and reflection.
    SideStreams,
    /// Calls whose request has not been read.
    NewCalls,
    /// Apart from the rest, so that a flood of them keeps no ordinary pod out.
    LargeRequests,
    /// Calls that never name an identity.
    OtherCalls,
}

impl Overhead {
    fn of(self, caller: Option<Tenant>) -> Tenant {
        Tenant::of((self, caller))
    }
}

/// What one call has reserved.
pub(super) struct CallMemory {
    /// Each caller has overhead shares of its own, so that its unread requests keep no other out.
    caller: Option<Tenant>,
    held: Mutex<Reservation>,
}

impl CallMemory {
    pub async fn reserve(budget: &Arc<Budget>, caller: Option<Tenant>) -> Result<Self, Failure> {
        let reserved = budget.reserve(Overhead::NewCalls.of(caller), CALL_BYTES).await;
        Ok(Self { caller, held: Mutex::new(reserved?) })
    }

    /// For part of a stream, whose memory is reserved with the stream's.
    pub fn none() -> Self {
        static UNLIMITED: LazyLock<Arc<Budget>> = LazyLock::new(|| Budget::new(None));
        Self { caller: None, held: Mutex::new(UNLIMITED.account(Overhead::OtherCalls.of(None))) }
    }

    pub fn charge_to(&self, tenant: Tenant) -> Result<(), Failure> {
        Ok(self.held.lock().charge_to(tenant)?)
    }

    /// An empty reservation for the same tenant.
    pub fn account(&self) -> Reservation {
        self.held.lock().split_off(0)
    }

    fn take(&self) -> Reservation {
        self.held.lock().split_off(usize::MAX)
    }

    pub async fn reserve_request(&self, length: usize) -> Result<(), Failure> {
        let mut held = self.take();
        let bytes = length.saturating_mul(REQUEST_COPIES);
        if length > LARGE_REQUEST_BYTES {
            // Waiting unread, it would fill the window of a connection that other tenants share.
            held.charge_to(Overhead::LargeRequests.of(self.caller))?;
            held.try_grow(bytes)?;
        } else {
            held.grow(bytes).await?;
        }
        *self.held.lock() = held;
        Ok(())
    }

    pub async fn reserve_reply(&self, length: usize) -> Result<Reservation, Failure> {
        let mut held = self.take();
        if held.tenant() == Overhead::NewCalls.of(self.caller) {
            held.charge_to(Overhead::OtherCalls.of(self.caller))?;
        }
        let bytes = length.saturating_mul(REPLY_COPIES);
        match length > LARGE_REPLY_BYTES {
            // While it waited, nothing would count the content that it holds.
            true => held.try_grow(bytes)?,
            false => held.grow(bytes).await?,
        }
        Ok(held)
    }
}

pub(super) fn reserve_now(budget: &Arc<Budget>, share: Overhead) -> Result<Reservation, Failure> {
    let mut held = budget.account(share.of(None));
    let bytes = if matches!(share, Overhead::Connections) { CONNECTION_BYTES } else { CALL_BYTES };
    held.try_grow(bytes)?;
    Ok(held)
}
