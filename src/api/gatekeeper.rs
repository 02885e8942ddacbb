//! Gatekeeper's external data.
