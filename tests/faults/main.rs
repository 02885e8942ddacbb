//! The built binary against registries that fail, throttle, hang, lie or send too much.

#[path = "../support/mod.rs"]
mod support;

mod address_guard;
mod known_faults;
mod leaks;
mod limits;
mod memory;
mod outages;
mod overload;
mod paging;
mod policies;
mod referrers;
mod shorthand;
mod throttling;
mod watches;
