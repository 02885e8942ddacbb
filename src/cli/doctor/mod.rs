//! `imgmeta doctor`: checks an installation of the chart from end to end, and changes nothing.

mod objects;
mod probes;
mod release;
mod report;

use objects::{AnyObject, Deployment, Hook};
use probes::PodProbe;
use release::{Release, list};
use report::{Finding, Printout};

use super::{Error, args::DoctorArgs, target};
use crate::cluster::UserClient;

pub async fn run(mut flags: DoctorArgs) -> Result<(), Error> {
    flags.namespace.take_if(|name| name.is_empty());
    flags.context.take_if(|name| name.is_empty());
    flags.kubeconfig.take_if(|file| file.as_os_str().is_empty());
    let location = target::kubectl_cluster(flags.kubeconfig.as_deref(), flags.context.as_deref())?;
    let location = location.ok_or_else(|| {
        Error::Usage("no cluster was found: set --kubeconfig or KUBECONFIG".to_owned())
    })?;
    let client = UserClient::connect(&location).await.map_err(Error::Usage)?;

    let mut releases = Release::find_all(&client).await?;
    let mut namespaces = list::<AnyObject>(&client, "/api/v1/namespaces").await?;
    namespaces.retain(|namespace| namespace.metadata.deletion_timestamp.is_none());
    if let Some(name) = &flags.namespace {
        let Some(named) = namespaces.iter().find(|it| it.metadata.name == *name) else {
            return Err(Error::Usage(format!("there is no namespace {name}")));
        };
        // Of several releases, only those that have to do with it.
        let is_involved =
            |it: &Release| it.namespace == *name || it.selects(&["mutate", "warn", "audit"], named);
        if releases.iter().any(is_involved) {
            releases.retain(is_involved);
        }
    }

    let mut report = Printout::default();
    if releases.is_empty() {
        let fault =
            Finding::fault("the chart is not installed", "run `helm install` with helm/imgmeta");
        report.add("release", fault)?;
    }
    for release in &releases {
        report.tokens.extend(release.hooks.iter().flat_map(Hook::tokens).map(str::to_owned));
        let Some(deployment) = &release.deployment else {
            report.add("release", release.orphaned())?;
            continue;
        };
        let checkup = Checkup {
            client: &client,
            flags: &flags,
            namespaces: &namespaces,
            release,
            deployment,
        };
        checkup.run(&mut report).await?;
    }
    if report.has_fault {
        return Err(Error::Listed);
    }
    if report.has_gap {
        return Err(tonic::Status::unavailable("not every check could be made").into());
    }
    Ok(())
}

/// The checks of one release.
struct Checkup<'a> {
    client: &'a UserClient,
    flags: &'a DoctorArgs,
    namespaces: &'a [AnyObject],
    release: &'a Release,
    deployment: &'a Deployment,
}

impl Checkup<'_> {
    async fn run(&self, report: &mut Printout) -> Result<(), Error> {
        let Self { client, release, deployment, .. } = *self;
        report
            .add("release", Finding::Sound(format!("{} in {}", release.name, release.namespace)))?;
        report.add("replicas", release.replicas(client, deployment).await?)?;
        if release.hooks.is_empty() && deployment.flag("--admit").next().is_none() {
            let off = "admission is off; admission.enabled=true turns it on";
            return report.add("webhooks", Finding::Sound(off.to_owned()));
        }
        report.add("webhooks", release.registration())?;
        if release.hooks.is_empty() {
            return Ok(());
        }
        report.add("namespaces", release.namespaces(self.namespaces))?;
        let connection = probes::connection(client, release).await?;
        let is_cut_off = matches!(connection, Finding::Fault { .. });
        report.add("connection", connection)?;
        if is_cut_off {
            return Ok(());
        }
        self.try_pods(report).await
    }

    async fn try_pods(&self, report: &mut Printout) -> Result<(), Error> {
        let Self { client, release, deployment, .. } = *self;
        // The release's own namespace takes no part, so naming it only picks the release.
        let named = self.flags.namespace.as_ref().filter(|name| **name != release.namespace);
        let first_on = |route| {
            let is_wanted = |it: &&AnyObject| named.is_none_or(|name| it.metadata.name == *name);
            let mut wanted = self.namespaces.iter().filter(is_wanted);
            Some((route, wanted.find(|it| release.selects(&[route], it))?.metadata.name.as_str()))
        };
        let Some((route, namespace)) = ["mutate", "warn", "audit"].into_iter().find_map(first_on)
        else {
            let Some(name) = named else { return Ok(()) };
            let mend = format!("kubectl label namespace {name} --overwrite imgmeta/admit=warn");
            return report.add("namespaces", Finding::fault(format!("{name} takes no part"), mend));
        };
        report.add("access", release.access(client, deployment, namespace).await?)?;

        let probe = PodProbe { client, release, deployment, namespace };
        let judging = match (route, release.hook(&[route])) {
            ("mutate", Some(hook)) => {
                report.add("mutation", probe.mutation(hook, self.flags.image.as_deref()).await?)?;
                release.hook(&["validate", "sealed"])
            }
            ("warn", hook) => hook,
            _ => {
                let why =
                    format!("{namespace} is on audit, so only the daemon's log has its verdicts");
                return report.add("validation", Finding::Sound(why));
            }
        };
        match judging {
            Some(hook) => report.add("validation", probe.validation(hook).await?),
            None => Ok(()),
        }
    }
}
