//! The gRPC transport.

mod reply;
mod request;
mod router;
mod service;
mod status;

pub use router::{Router, SERVICE_NAME};
pub use status::code;
use tokio_util::sync::CancellationToken;

use super::{Connection, connection::HttpVersions};
use crate::api::Proof;

/// Serves until `draining`, then until the calls in flight are done.
pub async fn serve(router: Router, connection: Connection, draining: CancellationToken) {
    let router = router.for_one_connection();
    let answer = move |request, proof: &Proof, arrival| router.call(request, proof, arrival);
    connection.serve(HttpVersions::Grpc, answer, draining).await;
}
