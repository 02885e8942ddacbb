//! Push events.
