//! What the feed's two sources find.

use tokio::sync::mpsc;

use crate::{
    cluster::LogPosition,
    image::{Failure, Reason},
    proto,
};

/// One piece of news for the feed.
pub enum Sighting {
    /// A binding of a workload that exists.
    Live(proto::Binding),
    /// Every such binding has been seen once.
    Synced,
    /// A container of a pod that has ended.
    Departed(proto::Binding),
    /// The log of such pods has been seen up to here.
    Covered(LogPosition),
    /// Some such pod's digest will never be known.
    Gap,
}

/// Holds up its sender while the reader is slow. An error ends the stream.
pub type Sightings = mpsc::Sender<Result<Sighting, Failure>>;

/// Whether a digest can be read with this binding's credentials, as far as is known. That its tag
/// is gone, or that its pod cannot start, is no obstacle.
pub fn can_read(binding: &proto::Binding) -> bool {
    use Reason::{ImageNotFound, InvalidRequest, NotAnImage, PlatformNotFound, RunsAsRoot};

    matches!(
        failure_reason(binding),
        None | Some(ImageNotFound | InvalidRequest | NotAnImage | PlatformNotFound | RunsAsRoot)
    )
}

pub fn failure_reason(binding: &proto::Binding) -> Option<Reason> {
    Reason::named(&binding.failure.as_ref()?.reason)
}
