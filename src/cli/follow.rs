//! Streams that keep printing, across daemon restarts and token rotation.

use std::time::Duration;

use tonic::{Code, Streaming};

use super::{
    Error, args,
    document::{self, Layout},
    output,
    session::{ApiClient, Asking},
};
use crate::proto;

const RECONNECT_DELAY: Duration = Duration::from_secs(1);

pub async fn image(args: args::WatchArgs) -> Result<(), Error> {
    let Asking { session, image, identity, format } = Asking::about(args.subject).await?;
    let message = proto::WatchImageRequest {
        image,
        identity,
        policy: args.policy.message(),
        interval: args.interval.try_into().ok(),
    };
    let mut last = String::new();
    let open = async || {
        Ok(session
            .client
            .clone()
            .watch_image(session.request(message.clone())?)
            .await?
            .into_inner())
    };
    follow(&session, open, |change: proto::WatchImageResponse| {
        // A new stream begins with the current state, which may be no news.
        if std::mem::replace(&mut last, change.pinned_reference.clone()) == change.pinned_reference
        {
            return Ok(());
        }
        match format.is_text() {
            true => output::line(&change.pinned_reference),
            false => document::print(&change, format, Layout::Stream),
        }
    })
    .await
}

pub async fn follow<T>(
    session: &ApiClient,
    open: impl AsyncFn() -> Result<Streaming<T>, Error>,
    mut print: impl FnMut(T) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut has_worked = false;
    loop {
        let mut was_opened = false;
        let read = async {
            let mut stream = open().await?;
            (was_opened, has_worked) = (true, true);
            while let Some(message) = stream.message().await? {
                print(message)?;
            }
            Ok(())
        };
        match read.await {
            Err(Error::Call(status))
                if has_worked
                    && matches!(
                        status.code(),
                        Code::Unavailable | Code::Unknown | Code::Internal
                    ) =>
            {
                if was_opened {
                    output::note("warning", &format!("{}; reconnecting", status.message()));
                }
            }
            // The token that opened the stream has expired, and it has a successor.
            Err(Error::Call(status))
                if was_opened
                    && status.code() == Code::Unauthenticated
                    && session.renews_token() => {}
            result => return result,
        }
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
}
