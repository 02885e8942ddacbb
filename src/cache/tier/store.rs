//! What a tier behind memory implements.

use futures::future::BoxFuture;

/// The tier did not answer, which says nothing of what it holds.
#[derive(Clone, Copy, Debug)]
pub struct Unavailable;

/// An operation on a tier.
pub type TierFuture<'a, T> = BoxFuture<'a, Result<T, Unavailable>>;

/// A store of sealed values, which keeps each for a time of its own choosing. It is not trusted:
/// it may lose, replay or damage anything. Every operation bounds its own time. Only a tier that
/// replicas share needs the last three.
pub trait Tier: Send + Sync + 'static {
    fn get<'a>(&'a self, name: &'a str) -> TierFuture<'a, Option<Vec<u8>>>;

    /// Leaves a stored value be if its time is later. Like `extend` and `remove`, it may complete
    /// before the change is made.
    fn put<'a>(&'a self, name: &'a str, value: Vec<u8>) -> TierFuture<'a, ()>;

    /// Keeps a value for longer. False if there is none.
    fn extend<'a>(&'a self, name: &'a str) -> TierFuture<'a, bool>;

    fn remove<'a>(&'a self, name: &'a str) -> TierFuture<'a, ()>;

    /// Completes once every change so far would outlast a crash.
    fn flush(&self) -> TierFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// Takes `name` for a short while, unless another replica has it. `remove` gives it back.
    fn claim<'a>(&'a self, _name: &'a str) -> TierFuture<'a, bool> {
        Box::pin(async { Err(Unavailable) })
    }

    /// Appends to the log that replicas follow.
    fn append<'a>(&'a self, _log: &'a str, _value: Vec<u8>) -> TierFuture<'a, ()> {
        Box::pin(async { Err(Unavailable) })
    }

    /// Up to `NOTICES_PER_READ` values with their positions, from `from` on. Empty is the start.
    fn read_log<'a>(
        &'a self,
        _log: &'a str,
        _from: &'a str,
    ) -> TierFuture<'a, Vec<(String, Vec<u8>)>> {
        Box::pin(std::future::pending())
    }
}
