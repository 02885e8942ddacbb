//! Bytes from a registry. This is the one place that reserves memory for them.

use std::ops::Deref;

use bytes::Bytes;
use reqwest::Response;
use url::Url;

use super::{Error, limits::BodyLimit, transport::classify};
use crate::sync::budget::Reservation;

/// A buffer that reserves memory before it grows, for itself and for what is parsed from it.
pub struct Body {
    bytes: Vec<u8>,
    limit: BodyLimit,
    reservation: Reservation,
}

impl Body {
    /// `reservation` is empty, and says who is charged.
    pub fn new(limit: BodyLimit, reservation: Reservation) -> Self {
        Self { bytes: Vec::new(), limit, reservation }
    }

    /// Counts bytes after decompression, so the limit holds for a gzip bomb as for an endless body.
    pub async fn read(mut self, mut response: Response, url: &Url) -> Result<Self, Error> {
        self.grow_to(response.content_length().unwrap_or(0)).await?;
        while let Some(chunk) = response.chunk().await.map_err(|error| classify(error, url))? {
            self.append(&chunk).await?;
        }
        self.bytes.shrink_to_fit();
        self.reservation.shrink_to(self.bytes.len() * self.limit.copies);
        Ok(self)
    }

    pub async fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.append_with(bytes.len(), |buffer| buffer.extend_from_slice(bytes)).await
    }

    /// Lets `write` add up to `length` bytes.
    pub async fn append_with<T>(
        &mut self,
        length: usize,
        write: impl FnOnce(&mut Vec<u8>) -> T,
    ) -> Result<T, Error> {
        self.grow_to((self.bytes.len() + length) as u64).await?;
        Ok(write(&mut self.bytes))
    }

    /// Reserves `bytes` more, for something larger than the limit's `copies` allow for.
    pub async fn reserve_beside(&mut self, bytes: usize) -> Result<(), Error> {
        Ok(self.reservation.grow(bytes).await?)
    }

    /// Gives the bytes to `parse`, and keeps their memory reserved until it returns.
    pub fn parse<T>(self, parse: impl FnOnce(Bytes) -> T) -> T {
        let parsed = parse(self.bytes.into());
        drop(self.reservation);
        parsed
    }

    async fn grow_to(&mut self, length: u64) -> Result<(), Error> {
        if length > self.limit.bytes {
            return Err(self.limit.exceeded());
        }
        let old_capacity = self.bytes.capacity();
        if length as usize <= old_capacity {
            return Ok(());
        }
        let capacity = (old_capacity * 3 / 2).clamp(length as usize, self.limit.bytes as usize);
        let lasting = capacity * self.limit.copies;
        // The old buffer lives until it has been copied.
        let peak = lasting.max(capacity + old_capacity);
        self.reserve_beside(peak.saturating_sub(self.reservation.bytes())).await?;
        self.bytes.reserve_exact(capacity - self.bytes.len());
        self.reservation.shrink_to(lasting);
        Ok(())
    }
}

impl Deref for Body {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        registry::limits,
        sync::budget::{Budget, Tenant},
    };

    const LIMIT: BodyLimit = BodyLimit { bytes: 100, copies: 3, ..limits::MANIFEST };

    #[tokio::test]
    async fn memory_is_reserved_until_the_body_has_been_parsed() {
        let budget = Budget::new(None);
        let mut body = Body::new(LIMIT, budget.account(Tenant::of("a")));
        body.append(&[0; 10]).await.unwrap();
        assert_eq!(body.parse(|_| budget.usage().in_flight), 30);
        assert_eq!(budget.usage().in_flight, 0);
    }

    #[tokio::test]
    async fn a_body_grows_to_its_limit_and_no_further() {
        let budget = Budget::new(None);
        let mut body = Body::new(LIMIT, budget.account(Tenant::of("a")));
        body.append(&[0; 90]).await.unwrap();
        body.append(&[0; 10]).await.unwrap();
        assert!(matches!(body.append(&[0]).await, Err(Error::TooLarge { .. })));
        assert_eq!(budget.usage().in_flight, 300);
    }
}
