//! Each workload's own identity.
