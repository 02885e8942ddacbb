//! `imgmeta pod`: what each container of some manifests will run.

use std::collections::HashSet;

use super::{
    Error, args,
    document::{self, Layout},
    in_process::Work,
    manifest::{self, FoundPod},
    output::{self, field, line},
    render::{self, decode_config, words},
    session::ApiClient,
    target::{Concern, Destination},
};
use crate::{image::Reason, proto};

pub async fn run(args: args::PodArgs) -> Result<(), Error> {
    let pods = manifest::pods(&args.files, args.recursive)?;
    let target = Destination::of(&args.common, Concern::Manifests);
    let fallback = match &args.namespace {
        None if pods.iter().any(|found| found.namespace.is_none()) => target.namespace()?,
        named => named.clone().unwrap_or_default(),
    };
    let format = args.common.output;
    let layout = if pods.len() == 1 { Layout::Alone } else { Layout::Several };
    let mut session = ApiClient::open(args.common, &target, Work::Pods).await?;
    let mut first_failure = None;
    let mut warned = HashSet::new();
    for FoundPod { owner, namespace, pod } in pods {
        if let (Some(own), Some(asked)) = (&namespace, &args.namespace)
            && own != asked
        {
            let text = format!("{owner} names namespace {own}, which is used in place of {asked}");
            output::note("warning", &text);
        }
        let request = session.request(proto::ResolvePodRequest {
            namespace: namespace.unwrap_or_else(|| fallback.clone()),
            pod_json: pod.to_string().into(),
            pod: None,
            skip_with_command: args.skip_with_command,
            digests_only: args.digests_only,
            freshness: args.freshness.message(),
            all_platforms: args.all_platforms,
            check_layers: args.check_layers,
        })?;
        let in_owner = |status: tonic::Status| {
            let message = format!("{owner}: {}", status.message());
            tonic::Status::with_details(status.code(), message, status.details().to_vec().into())
        };
        let mut response =
            session.client.resolve_pod(request).await.map_err(in_owner)?.into_inner();
        if format.is_text() {
            drop_repeated_warnings(&mut response, &mut warned);
            print(&owner, &response)?;
        } else {
            document::print(&response, format, layout)?;
        }
        let mut all = response.containers.into_iter().chain(response.volumes);
        first_failure =
            first_failure.or(all.find_map(|it| it.failure.or_else(|| it.verification?.failure)));
        if response.no_common_platform {
            let text =
                format!("{owner}: its images and the nodes that it may land on share no platform");
            output::note("error", &text);
            first_failure.get_or_insert(Reason::PlatformNotFound.because(text).into());
        }
    }
    first_failure.map_or(Ok(()), |failure| Err(Error::Shown(failure)))
}

/// A warning about the cluster or a Secret comes with every container, and is shown once.
fn drop_repeated_warnings(response: &mut proto::ResolvePodResponse, warned: &mut HashSet<String>) {
    let all = response.containers.iter_mut().chain(&mut response.volumes);
    for provenance in all.filter_map(|resolved| resolved.provenance.as_mut()) {
        provenance.warnings.retain(|warning| warned.insert(warning.clone()));
    }
}

fn print(owner: &str, response: &proto::ResolvePodResponse) -> Result<(), Error> {
    for (role, all) in [("container", &response.containers), ("volume", &response.volumes)] {
        for resolved in all {
            line(&format!("{owner}, {role} {}", resolved.name))?;
            details(resolved)?;
        }
    }
    Ok(())
}

fn details(resolved: &proto::ResolvedContainer) -> Result<(), Error> {
    let config = decode_config(&resolved.config)?;
    field("  Skipped", resolved.skipped.then_some("it sets its own command"))?;
    field("  Failed", resolved.failure.iter().map(render::describe))?;
    field("  Image", [&resolved.pinned_reference])?;
    field("  Command", [words(&resolved.command)])?;
    field("  Signed", resolved.verification.iter().map(render::verification))?;
    field("  User", [&config.user])?;
    field("  UID", uid(resolved))?;
    field("  Platform", [&config.platform])?;
    field("  Build", [&config.os_version])?;
    let mut others: Vec<_> =
        resolved.all_configs.iter().map(decode_config).collect::<Result<_, _>>()?;
    others.retain(|other| other.platform != config.platform);
    field("  Others", others.iter().map(summary))?;
    field("  Caveats", render::caveats(resolved.provenance.as_ref()))?;
    render::provenance_warnings(resolved.provenance.as_ref());
    Ok(())
}

fn uid(resolved: &proto::ResolvedContainer) -> Option<String> {
    if resolved.uid_in_passwd {
        return Some("only the image's /etc/passwd knows".to_owned());
    }
    resolved.uid.map(|uid| uid.to_string())
}

fn summary(config: &proto::ImageConfig) -> String {
    let command = words(&[&config.entrypoint[..], &config.cmd].concat());
    let user = if config.user.is_empty() { "root" } else { &config.user };
    format!("{} {command} as {user}", config.platform)
}
