//! Connections, and whatever the daemon turns away.

use metrics::{counter, gauge};

declare! {
    describe_gauge OPEN = "imgmeta_connections" "Open connections.";
    describe_counter TURNED_AWAY = "imgmeta_turned_away_total" "Calls refused and connections closed for overload.";
}

/// What the daemon had no room for.
#[derive(Clone, Copy)]
pub enum TurnedAway {
    Call,
    Connection,
    /// A connection that had made no authorised call.
    Stranger,
}

impl TurnedAway {
    pub fn label(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Connection => "connection",
            Self::Stranger => "unproven_connection",
        }
    }
}

pub(super) fn start() {
    describe();
    for what in [TurnedAway::Call, TurnedAway::Connection, TurnedAway::Stranger] {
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
