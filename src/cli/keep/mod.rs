//! `imgmeta keep`: every digest that a registry's retention job must not delete.

mod needed;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::IsTerminal,
};

use futures::{StreamExt, TryStreamExt, stream};
pub use needed::Purpose;
use needed::{Dependents, NeededImages, PullIdentity};
use serde::Serialize;
use tonic::Status;

use super::{
    Error,
    args::{Format, KeepArgs},
    bindings,
    document::{self, Layout},
    images::WorkloadLister,
    in_process::Work,
    output, render,
    session::{ApiClient, CONCURRENT_CALLS},
    target::{Concern, Destination},
};
use crate::{
    image::{ImageRef, Reason, Repository, Selector},
    proto::{
        Freshness, Identity, ListManifestsRequest, ListManifestsResponse, ManifestRelation,
        PodIdentity, identity::Source,
    },
};

/// How many logins of a repository's other users are tried for an image whose own are refused.
const MAX_OTHER_IDENTITIES: usize = 8;
const MAX_UNKNOWN_SHOWN: usize = 10;

/// What must be kept, as far as that is known.
#[derive(Default, Serialize)]
pub struct Retention {
    pub digests: Vec<KeptDigest>,
    /// What is needed, and which its registry says that it does not have.
    pub gone: Vec<GoneImage>,
    /// While there is any, `digests` is not complete.
    #[serde(skip)]
    pub unknown: Vec<String>,
}

/// One manifest to keep.
#[derive(Default, Serialize)]
pub struct KeptDigest {
    repository: String,
    digest: String,
    /// `image`, `entry` of its index, or `attached`.
    relation: &'static str,
    purposes: BTreeSet<Purpose>,
    workloads: BTreeSet<String>,
}

/// A reference that is needed and no longer there.
#[derive(Serialize)]
pub struct GoneImage {
    pub image: String,
    pub purposes: BTreeSet<Purpose>,
    pub workloads: BTreeSet<String>,
}

/// Which images to ask about, and how.
pub struct RetentionQuery<'a> {
    pub selector: Option<&'a str>,
    /// Registries, or paths in them. None means all.
    pub prefixes: &'a [String],
    pub freshness: Option<Freshness>,
}

/// What a registry said of one reference.
enum Search {
    Found(Box<ListManifestsResponse>),
    Gone,
    Unknown(String),
}

pub async fn run(args: KeepArgs) -> Result<(), Error> {
    let KeepArgs { prefixes, selection, check, common } = args;
    let format = common.output;
    let target = Destination::of(&common, Concern::Inventory);
    // Not the context's: a list of one namespace would have all the others' images deleted.
    let namespace = selection.namespace.filter(|_| !selection.all_namespaces).unwrap_or_default();
    let lister = WorkloadLister::connect(&target, &namespace, "keep").await?;
    let source = Source::Pod(PodIdentity { namespace: namespace.clone(), ..Default::default() });
    let session = ApiClient::open(common, &target, Work::Image(Some(&source))).await?;
    let now = Some(prost_types::Duration::default());
    let query = RetentionQuery {
        selector: selection.selector.as_deref(),
        prefixes: &prefixes,
        freshness: Some(Freshness { max_age: now, max_stale: now }),
    };
    let retention = query.run(&session, &lister).await?;

    // A pod may name one digest both with its tag and without.
    let mut told = BTreeSet::new();
    for GoneImage { image, workloads, .. } in &retention.gone {
        if image.split_once('@').is_some_and(|(_, digest)| !told.insert((name_of(image), digest))) {
            continue;
        }
        let needed_by = render::first_few(workloads, 2);
        output::note("warning", &format!("{image} is not in its registry; it is for {needed_by}"));
    }
    if !retention.unknown.is_empty() {
        let (first, rest) =
            retention.unknown.split_at(retention.unknown.len().min(MAX_UNKNOWN_SHOWN));
        output::warnings(first);
        if !rest.is_empty() {
            output::note("warning", &format!("and {} more images are unknown", rest.len()));
        }
        let hint =
            if prefixes.is_empty() { "; name a registry to leave the others out" } else { "" };
        let why = format!("nothing is printed, since the list would be incomplete{hint}");
        return Err(Status::unavailable(why).into());
    }
    // A slip of the keyboard must not read as "delete everything".
    if retention.digests.is_empty() {
        return Err(Status::not_found("no workload needs an image from there").into());
    }
    for prefix in &prefixes {
        if !retention.digests.iter().any(|one| is_under(&one.repository, prefix)) {
            let why = format!("no workload needs an image from {prefix}");
            return Err(Status::not_found(why).into());
        }
    }
    if !namespace.is_empty() || selection.selector.is_some() {
        output::note("note", "other workloads may need digests that this list lacks");
    }
    let printed = print(&retention, format);
    if check && !retention.gone.is_empty() { Err(Error::Listed) } else { printed }
}

impl RetentionQuery<'_> {
    pub async fn run(
        &self,
        session: &ApiClient,
        lister: &WorkloadLister,
    ) -> Result<Retention, Error> {
        let needed = NeededImages::list(lister, self.selector).await?;
        let mut wanted = Vec::new();
        let mut readers: HashMap<&str, BTreeSet<&(Purpose, PullIdentity)>> = HashMap::new();
        for (reference, dependents) in &needed.references {
            readers.entry(name_of(reference)).or_default().extend(&dependents.identities);
            let names = [reference].into_iter().chain(&dependents.other_names);
            let names = Vec::from_iter(names.filter(|name| self.may_cover(&needed, name)));
            if !names.is_empty() {
                wanted.push((names, dependents));
            }
        }
        let bar = output::progress_bar("Asking registries", wanted.len());
        let searches = wanted.iter().map(|(names, dependents)| {
            self.search(session, names, dependents, readers.get(name_of(names[0])))
        });
        let searches = stream::iter(searches).buffered(CONCURRENT_CALLS).inspect(|_| bar.inc(1));
        let searches: Vec<Search> = searches.try_collect().await?;

        let mut retention = Retention::default();
        let mut kept = BTreeMap::new();
        for ((names, dependents), search) in wanted.into_iter().zip(searches) {
            let Dependents { purposes, workloads, .. } = dependents;
            let image = names[0].clone();
            match search {
                Search::Found(found) => {
                    for manifest in &found.manifests {
                        let key = (found.repository.clone(), manifest.digest.clone());
                        keep(&mut kept, key, manifest.relation(), dependents);
                    }
                }
                Search::Gone => {
                    // Some registries say "not found" to whom they will not tell.
                    if let Ok(pinned) = image.parse::<ImageRef>()
                        && let Selector::Digest(digest) = pinned.selector()
                    {
                        let key = (pinned.repository().to_string(), digest.to_string());
                        keep(&mut kept, key, ManifestRelation::Image, dependents);
                    }
                    let (purposes, workloads) = (purposes.clone(), workloads.clone());
                    retention.gone.push(GoneImage { image, purposes, workloads });
                }
                Search::Unknown(cause) => {
                    let needed_by = render::first_few(workloads, 2);
                    retention
                        .unknown
                        .push(format!("{image}, for {needed_by}, is unknown: {cause}"));
                }
            }
        }
        retention.digests = kept.into_values().filter(|one| self.covers(&one.repository)).collect();
        Ok(retention)
    }

    /// What is no reference cannot be pulled, so nothing need be kept for it.
    fn may_cover(&self, needed: &NeededImages, reference: &str) -> bool {
        let Ok(image) = reference.parse::<ImageRef>() else { return false };
        let is_alias = |(short, full): &(Repository, Repository)| {
            short == image.repository() && self.covers(full.as_str())
        };
        self.covers(image.repository().as_str())
            || (image.repository().short_name().is_some()
                && needed.short_names.iter().any(is_alias))
    }

    fn covers(&self, repository: &str) -> bool {
        self.prefixes.is_empty() || self.prefixes.iter().any(|prefix| is_under(repository, prefix))
    }

    /// An image is the same for all who can read it, so any of its dependents' logins will do.
    /// Failing those, as when an old revision's Secret is gone, so will those of its repository's `readers`.
    async fn search(
        &self,
        session: &ApiClient,
        names: &[&String],
        dependents: &Dependents,
        readers: Option<&BTreeSet<&(Purpose, PullIdentity)>>,
    ) -> Result<Search, Error> {
        let mut tried = BTreeSet::new();
        let identities = dependents.identities.iter().map(|(_, identity)| identity);
        let mut identities = Vec::from_iter(identities.filter(|identity| tried.insert(*identity)));
        let own = identities.len();
        let others = readers.into_iter().flatten().map(|reader| &reader.1);
        identities.extend(others.filter(|other| tried.insert(*other)).take(MAX_OTHER_IDENTITIES));
        let mut outcome = Search::Gone;
        for name in names {
            for (position, identity) in identities.iter().enumerate() {
                if position >= own && matches!(outcome, Search::Gone) {
                    break;
                }
                let request = session.request(ListManifestsRequest {
                    image: (*name).clone(),
                    identity: Some(Identity { source: Some(Source::Pod((*identity).into())) }),
                    freshness: self.freshness,
                })?;
                let status = match session.client.clone().list_manifests(request).await {
                    Ok(found) => return Ok(Search::Found(Box::new(found.into_inner()))),
                    Err(status) => status,
                };
                // A node's other name for an image may be another namespace's, so it is not quoted.
                let cause = match *name == names[0] {
                    true => status.message(),
                    false => "its node knows it by another name, which cannot be read",
                };
                match bindings::reason_of(&status) {
                    _ if position >= own => {}
                    Some(Reason::ImageNotFound) => {}
                    Some(Reason::RegistryUnavailable) => return Ok(Search::Unknown(cause.into())),
                    _ => outcome = Search::Unknown(cause.into()),
                }
            }
        }
        Ok(outcome)
    }
}

/// A reference as it is written, without its tag and digest.
fn name_of(reference: &str) -> &str {
    let tagged = reference.split('@').next().unwrap_or_default();
    tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(tagged, |(name, _)| name)
}

fn is_under(repository: &str, prefix: &str) -> bool {
    let (start, rest) = repository.split_at_checked(prefix.len()).unwrap_or_default();
    start.eq_ignore_ascii_case(prefix) && (rest.is_empty() || rest.starts_with('/'))
}

fn keep(
    kept: &mut BTreeMap<(String, String), KeptDigest>,
    key: (String, String),
    relation: ManifestRelation,
    dependents: &Dependents,
) {
    let (repository, digest) = key.clone();
    let one = kept.entry(key).or_insert(KeptDigest { repository, digest, ..Default::default() });
    one.relation = match relation {
        ManifestRelation::Image => "image",
        _ if !one.relation.is_empty() => one.relation,
        ManifestRelation::Entry => "entry",
        ManifestRelation::Attached | ManifestRelation::Unspecified => "attached",
    };
    one.purposes.extend(&dependents.purposes);
    one.workloads.extend(dependents.workloads.iter().cloned());
}

/// Digests are shortened only for a reader. A pipe gets whole references, as from `-o name`.
fn print(retention: &Retention, format: Format) -> Result<(), Error> {
    let is_piped = format == Format::Text && !std::io::stdout().is_terminal();
    if format == Format::Name || is_piped {
        let mut digests = retention.digests.iter();
        return digests
            .try_for_each(|one| output::line(&format!("{}@{}", one.repository, one.digest)));
    }
    if !format.is_text() {
        return document::print(retention, format, Layout::Alone);
    }
    let is_wide = format == Format::Wide;
    let row = |one: &KeptDigest| {
        [
            one.repository.clone(),
            if is_wide { one.digest.clone() } else { bindings::short(&one.digest) },
            one.relation.to_owned(),
            Vec::from_iter(one.purposes.iter().map(|purpose| purpose.name())).join(","),
            render::first_few(&one.workloads, if is_wide { usize::MAX } else { 1 }),
        ]
    };
    let header = ["REPOSITORY", "DIGEST", "IS", "WHY", "NEEDED BY"];
    let rows = retention.digests.iter().map(row);
    if is_wide {
        output::table(&header, rows)
    } else {
        output::fitted_table(&header, rows, &["NEEDED BY"])
    }
}
