//! The built binary against registries that fail, throttle, hang, lie or send too much.

#[path = "../support/mod.rs"]
mod support;

mod address_guard;
mod challenges;
mod known_faults;
mod leaks;
mod limits;
mod links;
mod memory;
mod outages;
mod overload;
mod paging;
mod policies;
mod recovery;
mod referrers;
mod replies;
mod sharing;
mod shorthand;
mod throttling;
mod watches;
