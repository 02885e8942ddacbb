//! A request body that must arrive promptly, so that an idle client cannot hold a call's place.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::Frame;
use tokio::time::{Sleep, sleep};
use tonic::{Status, body::Body};

use super::convert::invalid;

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Prompt {
    body: Body,
    /// Started only once the body keeps us waiting, which spares most calls a timer.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Prompt {
    pub fn new(body: Body) -> Self {
        Self { body, timer: None }
    }
}

impl http_body::Body for Prompt {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            return Poll::Ready(frame);
        }
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(PATIENCE))).as_mut().poll(cx));
        Poll::Ready(Some(Err(invalid(format!(
            "the request did not arrive within the limit of {PATIENCE:?}"
        ))
        .into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
