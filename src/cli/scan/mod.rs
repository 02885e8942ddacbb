//! `imgmeta scan`: any command, once for each digest that a cluster names or runs.

mod command;
mod endpoint;
mod runner;
mod targets;

use std::collections::HashSet;

use command::CommandTemplate;
use endpoint::ImageEndpoint;
use futures::{StreamExt, TryStreamExt, stream};
use runner::Runner;
use targets::Targets;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{
    Error,
    args::ScanArgs,
    images::{self, BindingQuery},
    in_process::Work,
    session::ApiClient,
};
use crate::cluster::UNKNOWN_NODES;

pub async fn run(args: ScanArgs) -> Result<(), Error> {
    let ScanArgs { filter, jobs, watch, command, http_addr, common } = args;
    if !common.output.is_text() {
        let why = "scan prints only what its command prints, so give that the format, after --";
        return Err(Error::Usage(why.to_owned()));
    }
    let template = CommandTemplate::new(command, jobs > 1)?;
    let (target, query) = BindingQuery::new(filter, &common)?;
    let daemons = match target.address {
        Some(_) => Some(ImageEndpoint::of_daemon(http_addr.as_deref(), &common.daemon)?),
        None => None,
    };
    let timeout = common.timeout.unwrap_or(images::TIMEOUT);
    let work = Work::Scan { namespace: &query.namespace, follows: watch };
    let session = ApiClient::open(common, &target, work).await?;
    let endpoint = match (daemons, &session.own_endpoint) {
        (Some(endpoint), _) => endpoint,
        (None, Some(own)) => ImageEndpoint::own(own)?,
        (None, None) => return Err(Error::Other("no registry endpoint was started".to_owned())),
    };
    endpoint.ping().await?;
    let runner = Runner::new(endpoint, template, jobs.into(), watch);

    let scan = async {
        let list = query.list(&session, timeout).await?;
        let needs_nodes = query.criteria.iter().any(|criterion| criterion.needs_nodes());
        for warning in &list.warnings {
            if needs_nodes || !warning.starts_with(UNKNOWN_NODES) {
                runner.miss(warning);
            }
        }
        let mut targets =
            Targets { session: &session, query: &query, runner: &runner, offered: HashSet::new() };
        let first = targets.among(list.bindings).await?;
        let first = Vec::from_iter(first.into_iter().map(|(it, users)| runner.scan(it, users)));
        let (sender, mut later) = mpsc::unbounded_channel();
        let later = stream::poll_fn(|cx| later.poll_recv(cx));
        let scans = stream::iter(first).chain(later.map(|(it, users)| runner.scan(it, users)));
        let scans = scans.map(Ok::<_, Error>).try_for_each_concurrent(None, |scan| scan);
        let follow = async move { if watch { targets.follow(sender).await } else { Ok(()) } };
        tokio::try_join!(scans, follow)?;
        runner.conclude()
    };
    // Caught, so that the commands are ended and their logins removed.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        biased;
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        result = scan => return result,
    }
    if watch { Ok(()) } else { Err(Error::Other("the scan was interrupted".to_owned())) }
}
