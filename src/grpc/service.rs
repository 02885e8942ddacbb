//! The calls of `ImageMetadataService`.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::{
    Service,
    convert::{self, invalid},
    streams::Replies,
};
use crate::{
    cluster::Permission,
    image::{Name, Platform},
    metrics::Rpc,
    proto::{self, image_metadata_service_server::ImageMetadataService},
    resolver::{Others, WhichConfig, invalid_reference, parse_image},
};

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl ImageMetadataService for Service {
    async fn get_image_config(
        self: Arc<Self>,
        request: Request<proto::GetImageConfigRequest>,
    ) -> Reply<proto::GetImageConfigResponse> {
        let (call, message) = self.begin(request);
        let lookup = async {
            let request = self.admit(&call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            let others = if message.all_platforms { Others::All } else { Others::None };
            let question = match message.platform.as_str() {
                "" => WhichConfig { others, ..self.resolver.for_preferred_node() },
                named => WhichConfig {
                    platforms: [named.parse::<Platform>().map_err(invalid)?].into(),
                    is_required: true,
                    others,
                },
            };
            Ok(self
                .resolver
                .config(&request, &image, &question)
                .await?
                .map(|configs| (image, configs)))
        };
        let answered = call.counted(Rpc::GetImageConfig, lookup).await?;
        let (image, configs) = answered.value;
        Ok(Response::new(convert::config_response(
            &image,
            &configs,
            answered.provenance,
            message.include_raw,
        )))
    }

    async fn resolve_digest(
        self: Arc<Self>,
        request: Request<proto::ResolveDigestRequest>,
    ) -> Reply<proto::ResolveDigestResponse> {
        let (call, message) = self.begin(request);
        let lookup = async {
            let request = self.admit(&call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            Ok(self
                .resolver
                .digest(&request, &image)
                .await?
                .map(|digest| (image, digest.to_string())))
        };
        let answered = call.counted(Rpc::ResolveDigest, lookup).await?;
        let ((image, digest), provenance) = (answered.value, Some(answered.provenance.into()));
        Ok(Response::new(proto::ResolveDigestResponse {
            pinned_reference: image.pinned(&digest),
            digest,
            provenance,
        }))
    }

    async fn resolve_pod(
        self: Arc<Self>,
        request: Request<proto::ResolvePodRequest>,
    ) -> Reply<proto::ResolvePodResponse> {
        let (call, message) = self.begin(request);
        let containers =
            self.pod(&call, message).await.inspect_err(|_| call.record_error(Rpc::ResolvePod))?;
        Ok(Response::new(proto::ResolvePodResponse { containers }))
    }

    async fn explain(
        self: Arc<Self>,
        request: Request<proto::ExplainRequest>,
    ) -> Reply<proto::ExplainResponse> {
        let (call, message) = self.begin(request);
        let request = self.admit(&call, message.identity, None).await?;
        let image = parse_image(&message.image)?;
        let explanation = self.resolver.explain(&request, &image, message.dry_run).await?;
        let attempts = explanation.attempts.into_iter().map(|(access, outcome)| proto::Attempt {
            credential: Some(access.credential().origin.as_ref().into()),
            accepted: matches!(outcome, Some(Ok(()))),
            failure: outcome.and_then(Result::err).map(Into::into),
            mirror: access.mirror().unwrap_or_default().to_owned(),
        });
        let (reference, warnings) = (image.to_string(), explanation.warnings);
        Ok(Response::new(proto::ExplainResponse {
            reference,
            attempts: attempts.collect(),
            warnings,
        }))
    }

    async fn list_bindings(
        self: Arc<Self>,
        request: Request<proto::ListBindingsRequest>,
    ) -> Reply<proto::ListBindingsResponse> {
        let (call, message) = self.begin(request);
        Ok(Response::new(self.binding_page(&call.caller, message).await?))
    }

    type ListTagsStream = Replies<proto::ListTagsResponse>;

    async fn list_tags(
        self: Arc<Self>,
        request: Request<proto::ListTagsRequest>,
    ) -> Reply<Self::ListTagsStream> {
        let (call, message) = self.begin(request);
        Ok(Response::new(self.tag_stream(call, message).await?))
    }

    async fn select_tag(
        self: Arc<Self>,
        request: Request<proto::SelectTagRequest>,
    ) -> Reply<proto::SelectTagResponse> {
        let (call, message) = self.begin(request);
        let lookup = async {
            let request = self.admit(&call, message.identity, message.freshness).await?;
            let (repository, policy) =
                (convert::repository(&message.repository)?, convert::policy(message.policy)?);
            self.resolver.select_tag(&request, &request, &repository, &policy).await
        };
        Ok(Response::new(call.counted(Rpc::SelectTag, lookup).await?.into()))
    }

    type WatchImageStream = Replies<proto::WatchImageResponse>;

    async fn watch_image(
        self: Arc<Self>,
        request: Request<proto::WatchImageRequest>,
    ) -> Reply<Self::WatchImageStream> {
        let (call, message) = self.begin(request);
        Ok(Response::new(self.image_stream(call, message).await?))
    }

    type WatchBindingsStream = Replies<proto::WatchBindingsResponse>;

    async fn watch_bindings(
        self: Arc<Self>,
        request: Request<proto::WatchBindingsRequest>,
    ) -> Reply<Self::WatchBindingsStream> {
        let (call, message) = self.begin(request);
        Ok(Response::new(self.binding_stream(call.caller, message.namespace).await?))
    }

    async fn list_referrers(
        self: Arc<Self>,
        request: Request<proto::ListReferrersRequest>,
    ) -> Reply<proto::ListReferrersResponse> {
        let (call, message) = self.begin(request);
        let lookup = async {
            let request = self.admit(&call, message.identity, message.freshness).await?;
            let image = parse_image(&message.image)?;
            Ok(self.resolver.referrers(&request, &image).await?.map(|(digest, referrers)| {
                let wanted = referrers.iter().filter(|referrer| {
                    message.artifact_type.is_empty()
                        || referrer.manifest.artifact_type == message.artifact_type
                });
                (
                    digest.to_string(),
                    wanted
                        .map(|referrer| convert::referrer(image.repository(), referrer))
                        .collect(),
                )
            }))
        };
        let answered = call.counted(Rpc::ListReferrers, lookup).await?;
        let ((digest, referrers), provenance) = (answered.value, Some(answered.provenance.into()));
        Ok(Response::new(proto::ListReferrersResponse { digest, referrers, provenance }))
    }

    async fn get_artifact(
        self: Arc<Self>,
        request: Request<proto::GetArtifactRequest>,
    ) -> Reply<proto::GetArtifactResponse> {
        let (call, message) = self.begin(request);
        let lookup = async {
            let request = self.admit(&call, message.identity, message.freshness).await?;
            let max_bytes = message
                .max_bytes
                .try_into()
                .map_err(|_| invalid("max_bytes must not be negative"))?;
            self.resolver.artifact(&request, &parse_image(&message.reference)?, max_bytes).await
        };
        let answered = call.counted(Rpc::GetArtifact, lookup).await?;
        let artifact = answered.value;
        let blobs = artifact
            .blobs
            .into_iter()
            .map(|(layer, data)| proto::ArtifactBlob { layer: Some((&layer).into()), data });
        Ok(Response::new(proto::GetArtifactResponse {
            digest: artifact.digest.to_string(),
            artifact_type: artifact.artifact_type,
            raw_manifest: artifact.raw_manifest,
            blobs: blobs.collect(),
            provenance: Some(answered.provenance.into()),
        }))
    }

    async fn invalidate(
        self: Arc<Self>,
        request: Request<proto::InvalidateRequest>,
    ) -> Reply<proto::InvalidateResponse> {
        let (call, message) = self.begin(request);
        let lookup = async {
            let scope = self.scope(&call, message.identity, Permission::INVALIDATE_IMAGES).await?;
            if scope.namespace().is_none() {
                call.caller.authorize(Permission::INVALIDATE_IMAGES, None).await?;
            }
            let name = Name::parse(&message.image)
                .map_err(|error| invalid_reference(&message.image, &error))?;
            self.resolver.invalidate(&self.request(&call, scope), &name).await
        };
        call.counted(Rpc::Invalidate, lookup).await?;
        Ok(Response::new(proto::InvalidateResponse {}))
    }
}
