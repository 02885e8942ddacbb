//! Request bodies that must arrive promptly, so that an idle client cannot hold a call's permit.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::stream;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Sleep, sleep, timeout};
use tonic::Status;
use tower::BoxError;

use crate::{api, image::Reason};

const TIMEOUT: Duration = Duration::from_secs(10);

/// For a stream of requests, which is ended on its client's behalf once that has gone quiet.
pub fn until_idle<B: Body + Unpin>(body: B) -> impl Body<Data = B::Data, Error = B::Error> {
    StreamBody::new(stream::unfold(body, |mut body| async {
        Some((timeout(TIMEOUT, body.frame()).await.ok()??, body))
    }))
}

/// A body that fails once it has kept its reader waiting for [`TIMEOUT`].
pub struct BodyTimeout<B> {
    body: B,
    /// Started only once the body keeps us waiting, which spares most calls a timer.
    timer: Option<Pin<Box<Sleep>>>,
}

impl<B> BodyTimeout<B> {
    pub fn new(body: B) -> Self {
        Self { body, timer: None }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for BodyTimeout<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            return Poll::Ready(frame).map_err(|error| Status::from_error(error.into()));
        }
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(TIMEOUT))).as_mut().poll(cx));
        let failure = Reason::InvalidRequest
            .because(format!("the request did not arrive within the limit of {TIMEOUT:?}"));
        api::report(&failure);
        Poll::Ready(Some(Err(failure.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
