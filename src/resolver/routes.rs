//! One image, by each route that the nodes' runtimes take to it.
//!
//! Nearly always there is one route, and one look-up is the whole answer. Otherwise the routes are
//! compared, and a tag is pinned only if its digest can be had by each of them too.

use std::sync::Arc;

use futures::future::join_all;
use smallvec::SmallVec;

use super::{
    Answered, Request, Resolver,
    plan::Target,
    pulls::{self, Depth},
    query::{DigestQuery, Query},
};
use crate::{
    credentials::Subject,
    image::{CaveatReason, ConfigQuery, Digest, Failure, ImageRef, ImageView, Runtime, Selector},
};

/// A question whose answer says which image a reference names.
pub(super) trait ImageQuery: Query {
    fn digest(answer: &Self::Answer) -> Option<&Digest>;

    /// Whether `pinned` runs wherever `answer` does.
    fn is_matched_by(_answer: &Self::Answer, _pinned: &Self::Answer) -> bool {
        true
    }
}

impl ImageQuery for DigestQuery {
    fn digest(answer: &Digest) -> Option<&Digest> {
        Some(answer)
    }
}

impl ImageQuery for ConfigQuery {
    fn digest(view: &Arc<ImageView>) -> Option<&Digest> {
        view.digest.as_ref()
    }

    fn is_matched_by(view: &Arc<ImageView>, pinned: &Arc<ImageView>) -> bool {
        view.runs_on.iter().all(|platform| pinned.runs_on.contains(platform))
    }
}

/// The distinct routes to one image.
pub(super) struct Routes<'a> {
    resolver: &'a Resolver,
    request: &'a Request,
    image: &'a ImageRef,
    /// Never empty. Each with the first runtime that takes it.
    targets: SmallVec<[(Runtime, Result<Target, Failure>); 1]>,
}

impl<'a> Routes<'a> {
    pub fn new(
        resolver: &'a Resolver,
        request: &'a Request,
        image: &'a ImageRef,
        mut runtimes: impl Iterator<Item = Runtime>,
    ) -> Self {
        let mut routes = Self { resolver, request, image, targets: SmallVec::new() };
        let first = runtimes.next().unwrap_or_default();
        routes.targets.push((first, routes.target(image, first)));
        for runtime in runtimes.filter(|runtime| *runtime != first) {
            let target = routes.target(image, runtime);
            let is_known = |(_, known): &(_, Result<Target, _>)| match (known, &target) {
                (Ok(known), Ok(new)) => known.route.is_like(&new.route, image.repository()),
                (known, new) => known.is_err() && new.is_err(),
            };
            if !routes.targets.iter().any(is_known) {
                routes.targets.push((runtime, target));
            }
        }
        routes
    }

    /// The target, if one look-up there is the whole answer.
    pub fn into_single(mut self) -> Option<Target> {
        if self.is_single() { self.targets.pop()?.1.ok() } else { None }
    }

    pub async fn look_up<Q: ImageQuery>(
        mut self,
        query: &Q,
        depth: Depth,
    ) -> Result<Answered<Q::Answer>, Failure> {
        if self.is_single() {
            let target = self.targets.remove(0).1?;
            return pulls::answer(self.resolver, self.request, target, query, depth).await;
        }
        // Boxed, so that the usual case does not pay for the size of this future.
        Box::pin(self.compare(query, depth)).await
    }

    fn is_single(&self) -> bool {
        matches!(&self.targets[..], [(_, Ok(target))] if target.route.is_plain())
    }

    async fn compare<Q: ImageQuery>(
        &self,
        query: &Q,
        depth: Depth,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let lookups = (0..self.targets.len()).map(|position| self.follow(position, query, depth));
        self.merge::<Q>(join_all(lookups).await)
    }

    /// Of one result for each route: the first answer, or else a failure that may pass, or else any.
    fn merge<Q: ImageQuery>(
        &self,
        mut results: Vec<Result<Answered<Q::Answer>, Failure>>,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let may_pass =
            |result: &Result<_, Failure>| result.as_ref().is_err_and(|it| it.reason.is_transient());
        let position = results.iter().position(Result::is_ok);
        let position = position.or_else(|| results.iter().position(may_pass)).unwrap_or(0);
        let mut answered = results.remove(position)?;
        let runtime = self.targets[position].0;
        for other in results {
            let difference = match other {
                Ok(other) if Q::digest(&other.value) == Q::digest(&answered.value) => {
                    answered.provenance.keeps_tag |= other.provenance.keeps_tag;
                    answered = answered.resting_on(&other.provenance);
                    continue;
                }
                Ok(_) => "get another image".to_owned(),
                Err(failure) => format!("may fail: {failure}"),
            };
            answered.provenance.keeps_tag = matches!(self.image.selector(), Selector::Tag(_));
            answered.provenance.caveat = Some(CaveatReason::RuntimesDiffer.because(format!(
                "this is what {runtime} pulls; the nodes with another runtime {difference}"
            )));
        }
        Ok(answered)
    }

    async fn follow<Q: ImageQuery>(
        &self,
        position: usize,
        query: &Q,
        depth: Depth,
    ) -> Result<Answered<Q::Answer>, Failure> {
        let (runtime, target) = self.targets[position].clone();
        let target = target?;
        let changes_when_pinned = target.route.changes_when_pinned;
        let mut answered = pulls::answer(self.resolver, self.request, target, query, depth).await?;
        if changes_when_pinned
            && !answered.provenance.keeps_tag
            && let Err(obstacle) = self.check_pin(runtime, query, depth, &answered).await
        {
            answered.provenance.keeps_tag = true;
            answered.provenance.warnings.push(format!(
                "the tag is not pinned, since the nodes ask other hosts for a digest: {obstacle}"
            ));
        }
        Ok(answered)
    }

    /// Fails unless a node could still pull the image with its digest added.
    async fn check_pin<Q: ImageQuery>(
        &self,
        runtime: Runtime,
        query: &Q,
        depth: Depth,
        answered: &Answered<Q::Answer>,
    ) -> Result<(), String> {
        let Some(digest) = Q::digest(&answered.value) else { return Ok(()) };
        let target = self.target(&self.image.at_digest(digest), runtime);
        let target = target.map_err(|failure| failure.message)?;
        let registry = self.image.repository().registry();
        let served_by = answered.provenance.mirror.as_deref();
        let keeps_host = target.route.endpoints.iter().any(|it| it.mirror(registry) == served_by);
        match pulls::answer(self.resolver, &self.request.briefly(), target, query, depth).await {
            Ok(pinned) if Q::is_matched_by(&answered.value, &pinned.value) => Ok(()),
            Ok(_) => Err("the first that has it lacks some of its platforms".to_owned()),
            Err(failure) if failure.reason.is_transient() && keeps_host => Ok(()),
            Err(failure) => Err(failure.message),
        }
    }

    fn target(&self, image: &ImageRef, runtime: Runtime) -> Result<Target, Failure> {
        let subject = Subject::Manifest(image.selector().clone());
        self.resolver.target_on(runtime, self.request, image.repository(), subject)
    }
}
