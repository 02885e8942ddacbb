//! `ImageMetadataService`, each call handed to the operation of the same name.

use std::sync::Arc;

use futures::{TryStreamExt, stream::ErrInto};
use prost::Message;
use tonic::{Request, Response, Status};

use crate::{
    api::{Api, Call, Replies, ReplyMemory},
    proto::{image_metadata_service_server::ImageMetadataService, *},
};

/// The router has begun each call, and left it in the request's extensions.
fn begun<T>(request: Request<T>) -> Result<(Arc<Call>, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Status::internal("the call was not begun"))?, message))
}

/// Leaves the reply's memory in its extensions, for the router to hold until it is sent.
fn with_memory<T>(reply: T, memory: ReplyMemory) -> Response<T> {
    let mut response = Response::new(reply);
    response.extensions_mut().insert(Arc::new(memory));
    response
}

macro_rules! service {
    (
        $($unary:ident($request:ty) -> $reply:ty;)*
        @streams $($stream:ident($opening:ty) -> $item:ty as $name:ident;)*
    ) => {
        #[tonic::async_trait]
        impl ImageMetadataService for Api {
            $(async fn $unary(self: Arc<Self>, request: Request<$request>) -> Result<Response<$reply>, Status> {
                let (call, message) = begun(request)?;
                let reply = Api::$unary(&self, &call, message).await?;
                let memory = call.reserve_reply(reply.encoded_len()).await?;
                Ok(with_memory(reply, memory))
            })*

            $(type $name = ErrInto<Replies<$item>, Status>;

            async fn $stream(self: Arc<Self>, request: Request<$opening>) -> Result<Response<Self::$name>, Status> {
                let (call, message) = begun(request)?;
                let replies = Api::$stream(&self, &call, message).await?;
                let memory = call.reserve_reply(0).await?.into_stream();
                Ok(with_memory(replies.err_into(), memory))
            })*
        }
    };
}

service! {
    get_image_config(GetImageConfigRequest) -> GetImageConfigResponse;
    resolve_digest(ResolveDigestRequest) -> ResolveDigestResponse;
    resolve_pod(ResolvePodRequest) -> ResolvePodResponse;
    explain(ExplainRequest) -> ExplainResponse;
    list_bindings(ListBindingsRequest) -> ListBindingsResponse;
    select_tag(SelectTagRequest) -> SelectTagResponse;
    list_referrers(ListReferrersRequest) -> ListReferrersResponse;
    list_manifests(ListManifestsRequest) -> ListManifestsResponse;
    get_artifact(GetArtifactRequest) -> GetArtifactResponse;
    verify_image(VerifyImageRequest) -> VerifyImageResponse;
    invalidate(InvalidateRequest) -> InvalidateResponse;
    @streams
    get_attachment(GetAttachmentRequest) -> GetAttachmentResponse as GetAttachmentStream;
    list_tags(ListTagsRequest) -> ListTagsResponse as ListTagsStream;
    watch_image(WatchImageRequest) -> WatchImageResponse as WatchImageStream;
    watch_bindings(WatchBindingsRequest) -> WatchBindingsResponse as WatchBindingsStream;
    watch_digests(WatchDigestsRequest) -> WatchDigestsResponse as WatchDigestsStream;
}
