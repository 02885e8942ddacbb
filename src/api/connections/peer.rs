//! One connection's part of its pool, and one request's part of that.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::Waker,
};

use futures::task::AtomicWaker;
use http::Request;

use super::table::{ConnectionHandle, ConnectionTable, Port, Pressure};
use crate::{metrics::connections::TurnedAway, sync::budget::Tenant};

/// A request that has not been begun: its HTTP/2 stream and its task.
const REQUEST_BYTES: usize = 4 << 10;
/// What a header takes besides its text. HTTP/2 can send one in a byte.
const HEADER_BYTES: usize = 100;
/// How much of a request and its head a call's reservation covers.
const COVERED_BYTES: usize = 12 << 10;
/// What a connection may hold for a caller that has yet to be authorised: about a hundred small calls.
const UNPROVEN_CALLS_BYTES: usize = 512 << 10;
/// Some hundreds of the smallest requests.
const BYTES_AT_A_TIME: usize = 16 << 10;
const BYTES_AT_A_TIME_UNDER_PRESSURE: usize = 1 << 10;

/// The other end of one connection. It leaves its pool once it and all its requests are dropped.
#[derive(Clone)]
pub struct Peer(Arc<PeerState>);

struct PeerState {
    table: Arc<ConnectionTable>,
    handle: Arc<ConnectionHandle>,
    pauses: AtomicUsize,
    reader: AtomicWaker,
}

/// One request, from its head until its reply is sent. What the budget does not count for it, its
/// connection does.
#[derive(Clone)]
pub struct Arrival(Arc<ArrivalState>);

struct ArrivalState {
    peer: Peer,
    bytes: AtomicUsize,
}

/// While one is held, its connection is read no further than it was already allowed.
pub struct ReadPause(Peer);

impl Peer {
    pub(super) fn new(table: Arc<ConnectionTable>, handle: Arc<ConnectionHandle>) -> Self {
        let pauses = AtomicUsize::new(0);
        Self(Arc::new(PeerState { table, handle, pauses, reader: AtomicWaker::new() }))
    }

    /// Completes when the connection must give way. It is then to be dropped at once.
    pub async fn evicted(&self) {
        self.0.handle.evicted.cancelled().await;
    }

    /// Says that the connection is being closed, having taken too long to make its first call.
    pub fn report_timeout(&self, why: &str) {
        self.0.handle.report_closed(TurnedAway::Silent, why);
    }

    /// Comes as soon as a request's head has been read.
    pub fn arrive<B>(&self, request: &Request<B>) -> Arrival {
        let headers = request.headers().iter();
        let headers = headers.map(|(name, value)| HEADER_BYTES + name.as_str().len() + value.len());
        let uri = request.uri();
        let target = uri.path_and_query().map_or(0, |target| target.as_str().len())
            + uri.authority().map_or(0, |authority| authority.as_str().len());
        self.0.handle.requests.fetch_add(1, Ordering::Relaxed);
        let arrival =
            Arrival(Arc::new(ArrivalState { peer: self.clone(), bytes: AtomicUsize::new(0) }));
        arrival.hold(REQUEST_BYTES + target + headers.sum::<usize>());
        arrival
    }

    /// How much may be read before the requests in it must have been started.
    pub fn bytes_at_a_time(&self) -> usize {
        let PeerState { table, handle, .. } = &*self.0;
        match table.pressure(handle) {
            Pressure::Low if handle.is_proven.load(Ordering::Relaxed) => BYTES_AT_A_TIME,
            Pressure::Low | Pressure::High => BYTES_AT_A_TIME_UNDER_PRESSURE,
            Pressure::Over => 0,
        }
    }

    pub fn pause(&self) -> ReadPause {
        self.0.pauses.fetch_add(1, Ordering::SeqCst);
        ReadPause(self.clone())
    }

    pub fn is_paused(&self) -> bool {
        self.0.pauses.load(Ordering::SeqCst) > 0
    }

    /// Wakes `reader` once no pause is held, which may be now.
    pub fn wake_when_unpaused(&self, reader: &Waker) {
        self.0.reader.register(reader);
        if !self.is_paused() {
            self.0.reader.wake();
        }
    }
}

impl Arrival {
    /// Counts `bytes` more against the connection. If its pool is full, some connection gives way.
    pub fn hold(&self, bytes: usize) {
        self.hold_within(bytes, usize::MAX);
    }

    /// The same for a call whose caller may have no role. `false` if that has had its fill.
    pub(in crate::api) fn try_hold(&self, bytes: usize) -> bool {
        self.hold_within(bytes, UNPROVEN_CALLS_BYTES)
    }

    fn hold_within(&self, bytes: usize, limit: usize) -> bool {
        let PeerState { table, handle, .. } = &*self.0.peer.0;
        let fits = table.grow(handle, bytes, limit);
        if fits {
            self.0.bytes.fetch_add(bytes, Ordering::Relaxed);
        }
        fits
    }

    /// Whether the connection still answers for any of this request.
    pub fn holds_memory(&self) -> bool {
        self.0.bytes.load(Ordering::Relaxed) > 0
    }

    pub(in crate::api) fn sender(&self) -> Tenant {
        Tenant::of(self.0.peer.0.handle.source)
    }

    pub fn pause(&self) -> ReadPause {
        self.0.peer.pause()
    }

    /// The request is from `owner`, which has a right to be here.
    pub(in crate::api) fn prove(&self, owner: Tenant) {
        let PeerState { table, handle, .. } = &*self.0.peer.0;
        if !handle.is_proven.load(Ordering::Relaxed) {
            table.prove(handle, owner);
        }
    }

    /// The same for a scraper. They all count as one caller.
    pub fn prove_scraper(&self) {
        self.prove(Tenant::of(Port::Admin));
    }

    /// The budget answers for the request from now on, but for an outsize head.
    pub(in crate::api) fn hand_to_budget(&self) {
        let held = self.0.bytes.swap(0, Ordering::Relaxed);
        let kept = held.saturating_sub(COVERED_BYTES);
        self.0.bytes.fetch_add(kept, Ordering::Relaxed);
        let PeerState { table, handle, .. } = &*self.0.peer.0;
        table.shrink(handle, held - kept);
    }
}

impl Drop for PeerState {
    fn drop(&mut self) {
        self.table.remove(&self.handle);
    }
}

impl Drop for ArrivalState {
    fn drop(&mut self) {
        let PeerState { table, handle, .. } = &*self.peer.0;
        handle.has_been_answered.store(true, Ordering::Relaxed);
        handle.requests.fetch_sub(1, Ordering::Relaxed);
        let bytes = *self.bytes.get_mut();
        if bytes > 0 {
            table.shrink(handle, bytes);
        }
    }
}

impl Drop for ReadPause {
    fn drop(&mut self) {
        let PeerState { pauses, reader, .. } = &*self.0.0;
        if pauses.fetch_sub(1, Ordering::SeqCst) == 1 {
            reader.wake();
        }
    }
}
