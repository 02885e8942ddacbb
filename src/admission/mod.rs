//! What admission makes of a pod: which images to pin, where it may run, and whether it may at all.
//!
//! Only images that the request adds or changes are looked at, so that an edit of a label restarts
//! nothing. A second pass over a patched pod changes nothing. Nothing here does I/O.

mod affinity;
mod carrier;
mod change;
mod decision;
mod facts;
mod inherited;
mod outline;
mod owner;
mod patch;
mod review;
mod rules;
mod seal;
mod update;
mod webhook;

pub use change::{Change, ObjectKind};
pub use decision::{AdmissionResponse, Decision, MAX_REFUSALS, PodPart};
pub use facts::Facts;
pub use review::Review;
pub use rules::{GroupKind, Rules};
pub use seal::{Sealed, Sealer, reset};
pub use update::lost_affinity;
pub use webhook::Webhook;
