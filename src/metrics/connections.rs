//! Connections, and whatever the daemon turns away.

use metrics::{counter, gauge};

declare! {
    describe_gauge OPEN = "imgmeta_connections" "Open connections.";
    describe_counter TURNED_AWAY = "imgmeta_turned_away_total" "Calls refused and connections closed.";
}

/// What the daemon refused or closed. It had no room for the first three.
#[derive(Clone, Copy)]
pub enum TurnedAway {
    Call,
    Connection,
    /// A connection that had made no authorised call.
    Stranger,
    /// A connection that did not get as far as a call in time.
    Silent,
    /// A call whose caller is unknown, or may not use its namespace.
    Unauthorized,
}

impl TurnedAway {
    pub const ALL: [Self; 5] =
        [Self::Call, Self::Connection, Self::Stranger, Self::Silent, Self::Unauthorized];

    pub fn label(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Connection => "connection",
            Self::Stranger => "unproven_connection",
            Self::Silent => "silent_connection",
            Self::Unauthorized => "unauthorized_call",
        }
    }
}

pub(super) fn start() {
    describe();
    for what in TurnedAway::ALL {
        counter!(TURNED_AWAY, "what" => what.label()).increment(0);
    }
}

pub fn open(unproven: usize, proven: usize) {
    gauge!(OPEN, "state" => "unproven").set(unproven as f64);
    gauge!(OPEN, "state" => "proven").set(proven as f64);
}

pub fn turned_away(what: TurnedAway) {
    counter!(TURNED_AWAY, "what" => what.label()).increment(1);
}
