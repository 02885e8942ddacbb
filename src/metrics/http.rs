//! Admission and push events.

pub(super) fn start() {}
