//! The commands that ask once.

use std::io::IsTerminal;

use super::{
    Error,
    args::{self, ClientCommand, Raw},
    bindings,
    document::{self, Layout},
    follow, images, keep, output, pod, render, report, scan, secrets,
    session::{self, Asking},
    signatures,
};
use crate::{image::Name, proto};

pub async fn run(mut query: ClientCommand) -> Result<(), Error> {
    let plain_address = session::plain_address(&query.common().daemon);
    match (dispatch(query).await, plain_address) {
        (Err(error), Some(address)) => Err(session::blame_tls(&address, error).await),
        (result, _) => result,
    }
}

async fn dispatch(query: ClientCommand) -> Result<(), Error> {
    match query {
        ClientCommand::Get(args) => get(args).await,
        ClientCommand::Digest(args) => digest(args).await,
        ClientCommand::Explain(args) => explain(args).await,
        ClientCommand::Pod(args) => pod::run(args).await,
        ClientCommand::Images(args) => images::run(args).await,
        ClientCommand::Scan(args) => scan::run(args).await,
        ClientCommand::Secrets(args) => secrets::run(args).await,
        ClientCommand::Keep(args) => keep::run(args).await,
        ClientCommand::Report(args) => report::run(args).await,
        ClientCommand::Bindings(args) => bindings::run(args).await,
        ClientCommand::Tags(args) => match args.policy.message() {
            Some(policy) => select_tag(args.lookup, policy, args.runners_up).await,
            None => tags(args.lookup).await,
        },
        ClientCommand::Update(args) => super::update::run(args).await,
        ClientCommand::Watch(args) => follow::image(args).await,
        ClientCommand::Referrers(args) => referrers(args).await,
        ClientCommand::Sbom(args) => signatures::document(proto::AttachmentKind::Sbom, args).await,
        ClientCommand::Provenance(args) => {
            signatures::document(proto::AttachmentKind::Provenance, args).await
        }
        ClientCommand::Verify(args) => signatures::verify(args).await,
        ClientCommand::Artifact(args) => artifact(args).await,
        ClientCommand::Invalidate(args) => invalidate(args).await,
    }
}

/// Prints `$response`, a `$message`, as a document or else by `$text`.
macro_rules! print_answer {
    ($format:expr, $message:ident, $response:ident, $text:expr) => {{
        let $response: proto::$message = $response;
        if $format.is_text() {
            render::provenance_warnings($response.provenance.as_ref());
            render::caveats($response.provenance.as_ref())
                .for_each(|caveat| output::note("caveat", &caveat));
            $text
        } else {
            document::print(&$response, $format, Layout::Alone)
        }
    }};
}

async fn get(args: args::GetArgs) -> Result<(), Error> {
    let freshness = args.lookup.freshness.message();
    let Asking { mut session, image, identity, format } =
        Asking::about(args.lookup.subject).await?;
    let (platform, all_platforms, include_raw) =
        (args.platform.unwrap_or_default(), args.all_platforms, args.raw.is_some());
    let request = session.request(proto::GetImageConfigRequest {
        image,
        identity,
        platform,
        freshness,
        all_platforms,
        include_raw,
    })?;
    let response = session.client.get_image_config(request).await?.into_inner();
    print_answer!(
        format,
        GetImageConfigResponse,
        response,
        match args.raw {
            Some(Raw::Config) => output::raw(&render::decode_config(&response.config)?.raw_config),
            Some(Raw::Manifest) =>
                output::raw(&render::decode_config(&response.config)?.raw_manifest),
            None => render::image(&response),
        }
    )
}

async fn digest(args: args::LookupArgs) -> Result<(), Error> {
    let freshness = args.freshness.message();
    let Asking { mut session, image, identity, format } = Asking::about(args.subject).await?;
    let request = session.request(proto::ResolveDigestRequest { image, identity, freshness })?;
    let response = session.client.resolve_digest(request).await?.into_inner();
    print_answer!(format, ResolveDigestResponse, response, output::line(&response.digest))
}

async fn explain(args: args::ExplainArgs) -> Result<(), Error> {
    let Asking { mut session, image, identity, format } = Asking::about(args.subject).await?;
    let request =
        session.request(proto::ExplainRequest { image, identity, dry_run: args.dry_run })?;
    let response = session.client.explain(request).await?.into_inner();
    match format.is_text() {
        true => render::explanation(&response)?,
        false => document::print(&response, format, Layout::Alone)?,
    }
    let is_accepted = response.attempts.iter().any(|attempt| attempt.accepted);
    let last_failure =
        response.attempts.into_iter().filter_map(|attempt| attempt.failure).next_back();
    last_failure.filter(|_| !is_accepted).map_or(Ok(()), |failure| Err(Error::Shown(failure)))
}

async fn tags(args: args::LookupArgs) -> Result<(), Error> {
    let (freshness, report_progress) = (args.freshness.message(), std::io::stderr().is_terminal());
    let Asking { mut session, image: repository, identity, format } =
        Asking::about(args.subject).await?;
    let request = session.request(proto::ListTagsRequest {
        repository,
        identity,
        freshness,
        report_progress,
    })?;
    let mut batches = session.client.list_tags(request).await?.into_inner();
    // Nothing is printed until the list is whole, so that a short one cannot pass for it.
    let mut response = proto::ListTagsResponse::default();
    while let Some(batch) = batches.message().await.inspect_err(|_| output::progress(""))? {
        output::progress(&format!("{} tags so far", batch.listed));
        response.tags.extend(batch.tags);
        (response.provenance, response.listed) = (batch.provenance, batch.listed);
    }
    output::progress("");
    print_answer!(
        format,
        ListTagsResponse,
        response,
        response.tags.iter().try_for_each(|tag| output::line(tag))
    )
}

async fn select_tag(
    args: args::LookupArgs,
    policy: proto::TagPolicy,
    runners_up: u8,
) -> Result<(), Error> {
    let freshness = args.freshness.message();
    let Asking { mut session, image, identity, format } = Asking::about(args.subject).await?;
    let mut message = proto::SelectTagRequest {
        identity,
        policy: Some(policy),
        freshness,
        runners_up: runners_up.into(),
        ..Default::default()
    };
    match Name::parse(&image) {
        Ok(Name::Image(_)) => message.image = image,
        _ => message.repository = image,
    }
    let request = session.request(message)?;
    let response = session.client.select_tag(request).await?.into_inner();
    print_answer!(format, SelectTagResponse, response, {
        for one in &response.passed_over {
            output::note("passed over", &format!("{}: {}", one.tag, one.message));
        }
        output::line(&response.tag)?;
        response.runners_up.iter().try_for_each(|one| output::line(&one.tag))
    })
}

async fn referrers(args: args::ReferrersArgs) -> Result<(), Error> {
    let (freshness, artifact_type) =
        (args.lookup.freshness.message(), args.artifact_type.unwrap_or_default());
    let Asking { mut session, image, identity, format } =
        Asking::about(args.lookup.subject).await?;
    let request = session.request(proto::ListReferrersRequest {
        image,
        identity,
        freshness,
        artifact_type,
        all_platforms: true,
    })?;
    let response = session.client.list_referrers(request).await?.into_inner();
    print_answer!(format, ListReferrersResponse, response, render::referrers(&response))
}

async fn artifact(args: args::ArtifactArgs) -> Result<(), Error> {
    let (freshness, max_bytes) =
        (args.lookup.freshness.message(), args.max_bytes.as_u64().try_into().unwrap_or(i64::MAX));
    let Asking { mut session, image: reference, identity, format } =
        Asking::about(args.lookup.subject).await?;
    let request =
        session.request(proto::GetArtifactRequest { reference, identity, freshness, max_bytes })?;
    let response = session.client.get_artifact(request).await?.into_inner();
    print_answer!(
        format,
        GetArtifactResponse,
        response,
        match response.blobs.as_slice() {
            [] => output::raw(&response.raw_manifest),
            [blob] => output::raw(&blob.data),
            blobs => blobs
                .iter()
                .try_for_each(|blob| output::raw(&blob.data).and_then(|()| output::raw(b"\n"))),
        }
    )
}

async fn invalidate(args: args::SubjectArgs) -> Result<(), Error> {
    let Asking { mut session, image, identity, format } = Asking::a_daemon_about(args).await?;
    let request = session.request(proto::InvalidateRequest { image, identity })?;
    let response = session.client.invalidate(request).await?.into_inner();
    if format.is_text() {
        return Ok(());
    }
    document::print(&response, format, Layout::Alone)
}
