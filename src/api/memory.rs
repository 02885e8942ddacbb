//! What the way in and out reserves from the memory budget.
//!
//! A call has one reservation. It is made before the request is read, and grows, if it must, before
//! the reply is encoded. A small call thus goes to the budget three times: to reserve, to move to
//! the tenant that it names, and to give back.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::{
    image::{Failure, Reason},
    sync::budget::{Budget, Reservation, Tenant},
};

/// An HTTP/2 stream's state and its task.
const STREAM_BYTES: usize = 24 << 10;
/// The smallest buffer that a transport has for a message.
const BUFFER_BYTES: usize = 8 << 10;
/// The bytes as they came, the message, and what is parsed out of it.
const REQUEST_COPIES: usize = 4;
/// The message and its encoding.
const REPLY_COPIES: usize = 2;
/// A larger reservation is refused at once if it does not fit. While it waited, an unread request
/// would fill the window of a connection that other tenants share, and a reply would go uncounted.
const LARGE_BYTES: usize = STREAM_BYTES + (256 << 10);
/// A daemon that is not overloaded at all may have no room for more than this.
const OUTSIZE_BYTES: usize = 8 << 20;

/// Shares of the budget for work that no namespace answers for, or none yet.
#[derive(Clone, Copy, Hash)]
enum Overhead {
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

/// What a call takes while it holds `copies` of a message of `length` bytes.
fn call_bytes(length: usize, copies: usize) -> usize {
    length.saturating_mul(copies).max(BUFFER_BYTES).saturating_add(STREAM_BYTES)
}

async fn grow_to(held: &mut Reservation, total: usize) -> Result<(), Failure> {
    let more = total.saturating_sub(held.bytes());
    if total > LARGE_BYTES {
        held.try_grow(more)?;
    } else {
        held.grow(more).await?;
    }
    Ok(())
}

/// A call's reservation, until its reply takes it over.
pub(super) struct CallMemory {
    /// Each caller has overhead shares of its own, so that its unread requests keep no other out.
    caller: Option<Tenant>,
    held: Mutex<Reservation>,
}

impl CallMemory {
    /// Holds nothing until the request is reserved.
    pub fn new(budget: &Arc<Budget>, caller: Option<Tenant>) -> Self {
        Self { caller, held: Mutex::new(budget.account_for(Overhead::NewCalls.of(caller), caller)) }
    }

    /// For part of a stream, whose memory is reserved with the stream's.
    pub fn none() -> Self {
        static UNLIMITED: LazyLock<Arc<Budget>> = LazyLock::new(|| Budget::new(None));
        Self::new(&UNLIMITED, None)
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
        let total = call_bytes(length, REQUEST_COPIES);
        if total > LARGE_BYTES {
            held.charge_to(Overhead::LargeRequests.of(self.caller))?;
        }
        grow_to(&mut held, total).await?;
        *self.held.lock() = held;
        Ok(())
    }

    /// For what is parsed out of an unusual request, on top of the request itself.
    pub fn reserve_more(&self, bytes: usize) -> Result<(), Failure> {
        let mut held = self.held.lock();
        let is_new = held.tenant() == Overhead::NewCalls.of(self.caller);
        if is_new && held.bytes() + bytes > LARGE_BYTES {
            held.charge_to(Overhead::LargeRequests.of(self.caller))?;
        }
        match held.try_grow(bytes) {
            // Or a tenant could pad a pod until it passed unchecked, as in an outage.
            Err(_) if bytes > OUTSIZE_BYTES => Err(Reason::TooLarge.because(
                "the request has too many values for the memory that is free (--memory-limit)",
            )),
            result => Ok(result?),
        }
    }

    /// The operation has consumed the request, so the reply uses what was reserved for that.
    pub async fn reserve_reply(&self, length: usize) -> Result<ReplyMemory, Failure> {
        let mut held = self.take();
        if held.tenant() == Overhead::NewCalls.of(self.caller) {
            held.charge_to(Overhead::OtherCalls.of(self.caller))?;
        }
        grow_to(&mut held, call_bytes(length, REPLY_COPIES)).await?;
        Ok(ReplyMemory { held, is_stream: false })
    }
}

/// A reply's reservation, which must last until the peer has been sent the last byte.
pub struct ReplyMemory {
    held: Reservation,
    is_stream: bool,
}

impl ReplyMemory {
    /// For a reply of many messages. This lasts as long as the stream, and each message counts on top.
    pub fn into_stream(self) -> Self {
        Self { is_stream: true, ..self }
    }

    /// For a reply that is encoded piece by piece, into a buffer that doubles.
    pub fn grow_by(&mut self, length: usize) -> Result<(), Failure> {
        Ok(self.held.try_grow(REPLY_COPIES * length)?)
    }

    /// Makes `encoded` carry its memory along, since what a peer does not read outlasts the reply.
    pub fn attach(&mut self, encoded: Bytes) -> Bytes {
        let mut carried = self.held.split_off(if self.is_stream { 0 } else { usize::MAX });
        // Only the encoding is left. For a small reply, the difference is not worth a lock.
        if carried.bytes() > LARGE_BYTES {
            carried.shrink_to(call_bytes(encoded.len(), 1));
        }
        carried.record((encoded.len() + BUFFER_BYTES).saturating_sub(carried.bytes()));
        carried.attach(encoded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    async fn call_with_request(length: usize) -> (Arc<Budget>, CallMemory) {
        let budget = Budget::measured_by(Some(256 << 20), || None);
        let call = CallMemory::new(&budget, None);
        call.reserve_request(length).await.unwrap();
        (budget, call)
    }

    fn reserved(budget: &Budget) -> usize {
        budget.usage().in_flight as usize
    }

    #[tokio::test]
    async fn a_small_reply_takes_over_the_requests_memory_until_it_is_sent() {
        let (budget, call) = call_with_request(300).await;
        let for_request = reserved(&budget);
        let encoded = call.reserve_reply(3000).await.unwrap().attach(vec![0; 3000].into());
        drop(call);
        assert_eq!(reserved(&budget), for_request);
        drop(encoded);
        assert_eq!(reserved(&budget), 0);
    }

    #[tokio::test]
    async fn a_large_reply_counts_twice_until_it_is_encoded_and_once_after() {
        let (budget, call) = call_with_request(300).await;
        let mut reply = call.reserve_reply(3 * MIB).await.unwrap();
        assert_eq!(reserved(&budget) / MIB, 6);
        let _encoded = reply.attach(vec![0; 3 * MIB].into());
        assert_eq!(reserved(&budget) / MIB, 3);
    }

    #[tokio::test]
    async fn only_a_request_that_could_fit_later_is_refused_as_overload() {
        let (budget, call) = call_with_request(300).await;
        budget.set_long_lived("cache", 256 << 20);
        assert_eq!(call.reserve_more(40 * MIB).unwrap_err().reason, Reason::TooLarge);
        call.reserve_more(8 * MIB).unwrap();
        assert_eq!(call.reserve_more(8 * MIB).unwrap_err().reason, Reason::Overloaded);
    }

    #[tokio::test]
    async fn a_stream_counts_each_unsent_message_on_top_of_itself() {
        let (budget, call) = call_with_request(300).await;
        let mut reply = call.reserve_reply(0).await.unwrap().into_stream();
        let idle = reserved(&budget);
        let unsent = [(); 2].map(|()| reply.attach(vec![0; MIB].into()));
        assert_eq!(reserved(&budget) / MIB, 2);
        drop(unsent);
        assert!(idle > 0 && reserved(&budget) == idle);
    }
}
