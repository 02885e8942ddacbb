//! Single requests to the API server, and the reuse of its answers about Secrets, ServiceAccounts
//! and callers.

mod answer;
mod breaker;
mod cache;
mod objects;
mod queue;
mod quota;
mod renewal;
mod requests;
mod tokens;

pub use answer::{ApiRead, Payload, ReadSettings};
pub use breaker::Overdue;
pub use cache::Reader;
pub use objects::ObjectReader;
pub use quota::ReadQuota;
pub use requests::{RequestClass, Requests, outcome_label};
