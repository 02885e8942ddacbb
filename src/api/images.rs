//! The operations on one image or artifact.

use super::{
    Api, Call,
    call::observed,
    convert::{self, invalid},
};
use crate::{
    cluster::Permission,
    image::{ConfigQuery, Descriptor, Failure, Name, Others, Platform},
    metrics::Rpc,
    proto,
    resolver::{self, Answered, invalid_reference, parse_image},
};

impl Api {
    pub async fn get_image_config(
        &self,
        call: &Call,
        message: proto::GetImageConfigRequest,
    ) -> Result<proto::GetImageConfigResponse, Failure> {
        let lookup = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            let others = if message.all_platforms { Others::All } else { Others::None };
            let nodes = self.resolver.nodes();
            let query = match message.platform.as_str() {
                "" => nodes.query_for_any(),
                named => nodes.query_for_platform(named.parse::<Platform>().map_err(invalid)?),
            };
            let query = ConfigQuery { others, includes_raw: message.include_raw, ..query };
            let configs = self.resolver.config(&request, &image, &query).await?;
            Ok(configs.map(|configs| (image, configs)))
        };
        let Answered { value: (image, value), provenance } =
            call.look_up(Rpc::GetImageConfig, lookup).await?;
        Ok(convert::config_response(&image, Answered { value, provenance }))
    }

    pub async fn resolve_digest(
        &self,
        call: &Call,
        message: proto::ResolveDigestRequest,
    ) -> Result<proto::ResolveDigestResponse, Failure> {
        let lookup = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            Ok(self
                .resolver
                .digest(&request, &image)
                .await?
                .map(|found| (image, found.to_string())))
        };
        let Answered { value: (image, digest), provenance } =
            call.look_up(Rpc::ResolveDigest, lookup).await?;
        let pinned_reference = provenance.pinned_reference(&image, &digest);
        let provenance = Some(provenance.into());
        Ok(proto::ResolveDigestResponse { pinned_reference, digest, provenance })
    }

    pub async fn explain(
        &self,
        call: &Call,
        message: proto::ExplainRequest,
    ) -> Result<proto::ExplainResponse, Failure> {
        let explain = async {
            let request = self.admit(call, message.identity, None).await?;
            let image = parse_image(&message.image)?;
            Ok((
                resolver::explain(&self.resolver, &request, &image, message.dry_run).await?,
                image.to_string(),
            ))
        };
        let (explanation, reference) = observed("Explain", explain).await?;
        let attempts = explanation.attempts.into_iter().map(|(access, outcome)| proto::Attempt {
            credential: Some(access.credential().origin.as_ref().into()),
            accepted: matches!(outcome, Some(Ok(()))),
            failure: outcome.and_then(Result::err).map(Into::into),
            mirror: access.mirror().unwrap_or_default().to_owned(),
            repository: access.renamed().unwrap_or_default(),
        });
        let attempts = attempts.collect();
        let warnings = [explanation.warnings, explanation.mirror_notes].concat();
        Ok(proto::ExplainResponse { reference, attempts, warnings })
    }

    pub async fn list_manifests(
        &self,
        call: &Call,
        message: proto::ListManifestsRequest,
    ) -> Result<proto::ListManifestsResponse, Failure> {
        let search = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            resolver::manifest_closure(&self.resolver, &request, &parse_image(&message.image)?)
                .await
        };
        let (closure, provenance) = convert::parts(call.look_up(Rpc::ListManifests, search).await?);
        let manifests = closure.manifests.into_iter().map(|(digest, relation)| {
            proto::RelatedManifest { digest: digest.to_string(), relation: relation.into() }
        });
        Ok(proto::ListManifestsResponse {
            repository: closure.repository.to_string(),
            manifests: manifests.collect(),
            provenance,
        })
    }

    pub async fn get_artifact(
        &self,
        call: &Call,
        message: proto::GetArtifactRequest,
    ) -> Result<proto::GetArtifactResponse, Failure> {
        let lookup = async {
            let request = self.admit(call, message.identity, message.freshness).await?;
            let negative = |_| invalid("max_bytes must not be negative");
            let max_bytes = message.max_bytes.try_into().map_err(negative)?;
            resolver::artifact(
                &self.resolver,
                &request,
                &parse_image(&message.reference)?,
                max_bytes,
            )
            .await
        };
        let (artifact, provenance) = convert::parts(call.look_up(Rpc::GetArtifact, lookup).await?);
        let blob = |(layer, data): (Descriptor, _)| proto::ArtifactBlob {
            layer: Some((&layer).into()),
            data,
        };
        Ok(proto::GetArtifactResponse {
            digest: artifact.digest.to_string(),
            artifact_type: artifact.artifact_type,
            raw_manifest: artifact.raw_manifest,
            blobs: artifact.blobs.into_iter().map(blob).collect(),
            provenance,
        })
    }

    pub async fn invalidate(
        &self,
        call: &Call,
        message: proto::InvalidateRequest,
    ) -> Result<proto::InvalidateResponse, Failure> {
        let lookup = async {
            let permission = Permission::INVALIDATE_IMAGES;
            let scope = self.checks.authorize(&call.caller, permission, message.identity).await?;
            if scope.scope().namespace().is_none() {
                call.caller.authorize(permission, None).await?;
            }
            let name = Name::parse(&message.image)
                .map_err(|error| invalid_reference(&message.image, &error))?;
            self.resolver.invalidate(&self.request(call, scope, None)?, &name).await
        };
        call.look_up(Rpc::Invalidate, lookup).await.map(|_| proto::InvalidateResponse {})
    }
}
