//! Runs the command once for each digest, by the first of its workloads that can read it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::sleep};
use tonic::Status;

use super::{
    command::{CommandTemplate, ScanTarget, workloads},
    endpoint::ImageEndpoint,
};
use crate::{
    cli::{Error, output},
    image::{Digest, Failure, ImageRef, Reason, Selector},
    proto::Binding,
};

const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_max_delay(Duration::from_secs(300)).with_jitter();
/// After a failure that may pass, in a scan that has an end.
const RETRIES: usize = 2;

/// One scan's commands, and how they have fared.
pub struct Runner {
    pub endpoint: ImageEndpoint,
    template: CommandTemplate,
    jobs: Semaphore,
    keeps_trying: bool,
    /// Whether the command has been run for a digest. The lock is held while that is tried.
    is_scanned: Mutex<HashMap<Digest, Arc<tokio::sync::Mutex<bool>>>>,
    tally: Mutex<ScanTally>,
}

#[derive(Default)]
struct ScanTally {
    started: usize,
    /// The images for which the command failed.
    failed: Vec<String>,
    /// The warnings about what could not be read or listed.
    missed: BTreeSet<String>,
    warned: HashSet<String>,
}

impl Runner {
    pub fn new(
        endpoint: ImageEndpoint,
        template: CommandTemplate,
        jobs: usize,
        keeps_trying: bool,
    ) -> Self {
        Self {
            endpoint,
            template,
            jobs: Semaphore::new(jobs),
            keeps_trying,
            is_scanned: Mutex::default(),
            tally: Mutex::default(),
        }
    }

    /// Says that the scan leaves something out.
    pub fn miss(&self, warning: &str) {
        self.warn(warning);
        self.tally.lock().missed.insert(warning.to_owned());
    }

    /// Each warning is printed once.
    pub fn warn(&self, warning: &str) {
        if self.tally.lock().warned.insert(warning.to_owned()) {
            output::note("warning", warning);
        }
    }

    /// False also while its command runs.
    pub fn has_scanned(&self, digest: &Digest) -> bool {
        let all = self.is_scanned.lock();
        all.get(digest).and_then(|one| one.try_lock().ok()).is_some_and(|is_scanned| *is_scanned)
    }

    /// Counts the digest at once. `users` are the bindings that name or run it.
    pub fn scan(
        &self,
        digest: Digest,
        mut users: Vec<Binding>,
    ) -> impl Future<Output = Result<(), Error>> {
        let is_scanned = self.is_scanned.lock().entry(digest.clone()).or_default().clone();
        users.sort_by_key(|binding| binding.failure.is_some());
        async move {
            let mut is_scanned = is_scanned.lock().await;
            let retries = if self.keeps_trying { usize::MAX } else { RETRIES };
            let mut delays = BACKOFF.with_max_times(retries).build();
            while !*is_scanned {
                let job = self.jobs.acquire().await;
                // Boxed, so that a digest that waits its turn holds little.
                let unread = Box::pin(self.try_scan(&digest, &users)).await?.err();
                drop(job);
                let Some(failure) = unread else {
                    *is_scanned = true;
                    break;
                };
                let name = label(&digest, &users, users.first());
                let cause = format!("{}: {failure}", failure.reason.as_str());
                let Some(delay) = delays.next().filter(|_| failure.reason.is_transient()) else {
                    self.miss(&format!("{name} could not be scanned: {cause}"));
                    break;
                };
                if self.keeps_trying {
                    output::note("warning", &format!("{name} will be tried again: {cause}"));
                }
                sleep(delay.max(failure.retry_after.unwrap_or_default())).await;
            }
            Ok(())
        }
    }

    /// Prints the totals, and gives the exit code.
    pub fn conclude(&self) -> Result<(), Error> {
        let ScanTally { started, failed, missed, .. } = &*self.tally.lock();
        let total = self.is_scanned.lock().len();
        let summary = format!(
            "scanned {started} of {total} digests; the command failed for {}",
            failed.len()
        );
        output::note("done", &summary);
        failed.iter().for_each(|image| output::note("failed", image));
        missed.iter().for_each(|warning| output::note("left out", warning));
        match (failed.is_empty(), missed.len()) {
            (false, _) => Err(Error::Listed),
            (true, 0) => Ok(()),
            (true, _) => Err(Status::unavailable("the scan is incomplete").into()),
        }
    }

    /// The inner error says why no workload can read the digest.
    async fn try_scan(
        &self,
        digest: &Digest,
        users: &[Binding],
    ) -> Result<Result<(), Failure>, Error> {
        let reader = match self.reader_of(digest, users).await? {
            Ok(reader) => reader,
            Err(failure) => return Ok(Err(failure)),
        };
        let name = label(digest, users, Some(reader));
        let position = {
            let mut tally = self.tally.lock();
            tally.started += 1;
            tally.started
        };
        output::note(&format!("scan {position}/{}", self.is_scanned.lock().len()), &name);
        let image = pinned(digest, Some(reader));
        let target =
            ScanTarget { digest, image: &image, proxy_path: &reader.proxy_path, bindings: users };
        let status = self.template.run(&self.endpoint, &target).await?;
        if !status.success() {
            // The manifest may have come from the cache. An outage says nothing about the image.
            if let Some(outage) = self.endpoint.outage(&reader.proxy_path, digest).await? {
                self.tally.lock().started -= 1;
                return Ok(Err(outage));
            }
            output::note("warning", &format!("the command failed for {image}: {status}"));
            self.tally.lock().failed.push(name);
        }
        Ok(Ok(()))
    }

    async fn reader_of<'a>(
        &self,
        digest: &Digest,
        users: &'a [Binding],
    ) -> Result<Result<&'a Binding, Failure>, Error> {
        let selector = Selector::Digest(digest.clone());
        let mut tried = Vec::new();
        let mut failures = Vec::new();
        for binding in users {
            if !is_plain_name(&binding.proxy_path) || tried.contains(&&binding.proxy_path) {
                continue;
            }
            tried.push(&binding.proxy_path);
            match self.endpoint.find(&binding.proxy_path, &selector).await? {
                Ok(_) => return Ok(Ok(binding)),
                Err(failure) => failures.push(failure),
            }
        }
        let weightiest = failures.into_iter().min_by_key(|failure| !failure.reason.is_transient());
        Ok(Err(weightiest
            .unwrap_or_else(|| Reason::InvalidRequest.because("the daemon gave no proxy_path"))))
    }
}

/// Whether it means nothing to a shell, in case the command is one.
fn is_plain_name(path: &str) -> bool {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-' | b'/');
    !path.is_empty() && path.bytes().all(is_plain)
}

/// The image of `binding` at this digest, with its tag only if that still names the digest. It is
/// parsed, so it is a reference and no more.
fn pinned(digest: &Digest, binding: Option<&Binding>) -> String {
    let digest = digest.to_string();
    let Some(binding) = binding else { return digest };
    match binding.image.parse::<ImageRef>() {
        Ok(image) if binding.digest == digest => image.pinned(&digest),
        Ok(image) => format!("{}@{digest}", image.repository()),
        Err(_) => digest,
    }
}

fn label(digest: &Digest, users: &[Binding], reader: Option<&Binding>) -> String {
    let image = pinned(digest, reader);
    let workloads = workloads(users);
    match (workloads.first(), workloads.len()) {
        (None, _) => image,
        (Some(only), 1) => format!("{image} ({only})"),
        (Some(first), count) => format!("{image} ({first} and {} more)", count - 1),
    }
}
