//! Answers, for people.

use prost::Message;

use super::{
    Error,
    output::{self, field, line, table},
};
use crate::{credentials::Origin, proto};

pub fn decode_config(encoded: &bytes::Bytes) -> Result<proto::ImageConfig, Error> {
    proto::ImageConfig::decode(encoded.clone())
        .map_err(|error| Error::Other(format!("the daemon sent a bad config: {error}")))
}

pub fn image(response: &proto::GetImageConfigResponse) -> Result<(), Error> {
    field("Image", [&response.pinned_reference])?;
    field("Platforms", [response.platforms.join(", ")])?;
    field("Annotations", response.index_annotations.iter().map(pair))?;
    field(
        "Read with",
        response.provenance.iter().map(|provenance| {
            format!(
                "{} ({})",
                read_with(provenance.credential.as_ref(), &provenance.mirror),
                cache_status(provenance)
            )
        }),
    )?;
    let configs = if response.all_configs.is_empty() {
        std::slice::from_ref(&response.config)
    } else {
        &response.all_configs
    };
    configs.iter().try_for_each(|encoded| line("").and_then(|()| config(&decode_config(encoded)?)))
}

fn config(config: &proto::ImageConfig) -> Result<(), Error> {
    let size = config
        .layers
        .iter()
        .fold(0, |size: u64, layer| size.saturating_add(layer.size.unsigned_abs()));
    field("Platform", [&config.platform])?;
    field("OS version", [&config.os_version])?;
    field("Manifest", [&config.manifest_digest])?;
    field("Created", config.created.iter().map(ToString::to_string))?;
    field("Entrypoint", [words(&config.entrypoint)])?;
    field("Cmd", [words(&config.cmd)])?;
    field("User", [&config.user])?;
    field("Working dir", [&config.working_dir])?;
    field("Stop signal", [&config.stop_signal])?;
    field("Ports", [config.exposed_ports.join(", ")])?;
    field("Volumes", &config.volumes)?;
    field("Env", &config.env)?;
    field("Labels", config.labels.iter().map(pair))?;
    field("Layers", [format!("{} ({})", config.layers.len(), bytesize::ByteSize(size))])
}

pub fn explanation(response: &proto::ExplainResponse) -> Result<(), Error> {
    line(&response.reference)?;
    let rows = response.attempts.iter().enumerate().map(|(index, attempt)| {
        let outcome = match &attempt.failure {
            Some(failure) => describe(failure),
            None if attempt.accepted => "accepted".to_owned(),
            None => "not tried".to_owned(),
        };
        let credential = match attempt.repository.as_str() {
            "" => read_with(attempt.credential.as_ref(), &attempt.mirror),
            name => format!("{} for {name}", read_with(attempt.credential.as_ref(), "")),
        };
        [(index + 1).to_string(), credential, outcome]
    });
    table(&["#", "CREDENTIAL", "OUTCOME"], rows)?;
    response.warnings.iter().try_for_each(|warning| line(&format!("note: {warning}")))
}

pub fn referrers(response: &proto::ListReferrersResponse) -> Result<(), Error> {
    if response.referrers.is_empty() {
        output::note("note", &format!("nothing is attached to {}", response.digest));
        return Ok(());
    }
    let rows = response.referrers.iter().map(|referrer| {
        let found_by = referrer
            .discovery()
            .as_str_name()
            .trim_start_matches("DISCOVERY_")
            .to_ascii_lowercase()
            .replace('_', " ");
        let kinds = referrer.kinds().map(|kind| {
            kind.as_str_name().trim_start_matches("ATTACHMENT_KIND_").to_ascii_lowercase()
        });
        [
            referrer.artifact_type.clone(),
            kinds.collect::<Vec<_>>().join(","),
            referrer.platform.clone(),
            found_by,
            referrer.reference.clone(),
        ]
    });
    table(&["TYPE", "HOLDS", "PLATFORM", "FOUND BY", "REFERENCE"], rows)
}

pub fn provenance_warnings(provenance: Option<&proto::Provenance>) {
    let Some(provenance) = provenance else { return };
    output::warnings(&provenance.warnings);
    if let (proto::CacheStatus::Stale, Some(at)) = (provenance.cache(), provenance.validated_at) {
        output::note(
            "warning",
            &format!("the registry is unavailable; this answer is stale, from {at}"),
        );
    }
}

pub fn caveats(provenance: Option<&proto::Provenance>) -> impl Iterator<Item = String> {
    let caveats = provenance.into_iter().flat_map(|provenance| &provenance.caveats);
    caveats.map(|caveat| format!("{}: {}", caveat.reason, caveat.message))
}

fn pair((key, value): (&String, &String)) -> String {
    format!("{key}={value}")
}

fn read_with(source: Option<&proto::CredentialSource>, mirror: &str) -> String {
    let proto::CredentialSource { kind, secret, key, service_account } =
        source.cloned().unwrap_or_default();
    let origin = Origin { kind, secret, key, service_account };
    if mirror.is_empty() { origin.to_string() } else { format!("{origin} at mirror {mirror}") }
}

fn cache_status(provenance: &proto::Provenance) -> String {
    provenance.cache().as_str_name().trim_start_matches("CACHE_STATUS_").to_ascii_lowercase()
}

pub fn verification(verification: &proto::Verification) -> String {
    let status = verification.status().as_str_name().trim_start_matches("VERIFICATION_STATUS_");
    match &verification.failure {
        Some(failure) => format!("{}: {}", status.to_ascii_lowercase(), describe(failure)),
        None => status.to_ascii_lowercase(),
    }
}

pub fn describe(failure: &proto::Failure) -> String {
    format!("{}: {}", failure.reason, failure.message)
}

/// As JSON, which shows where each word ends.
pub fn words(words: &[String]) -> String {
    if words.is_empty() { String::new() } else { serde_json::json!(words).to_string() }
}

/// In its largest unit, as kubectl shows an age.
pub fn short_duration(duration: std::time::Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Such as `a, b and 3 more`.
pub fn first_few(names: &std::collections::BTreeSet<String>, most: usize) -> String {
    let first = Vec::from_iter(names.iter().take(most).map(String::as_str)).join(", ");
    match names.len().saturating_sub(most) {
        0 => first,
        rest => format!("{first} and {rest} more"),
    }
}

/// Such as `1 image` or `2 images`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
