//! `ImageMetadataService`, each call handed to the operation of the same name.

use std::sync::Arc;

use futures::{TryStreamExt, stream::ErrInto};
use tonic::{Request, Response, Status};

use crate::{
    api::{Api, Call, Replies},
    model::proto::{image_metadata_service_server::ImageMetadataService, *},
};

/// The router has begun each call, and left it in the request's extensions.
fn begun<T>(request: Request<T>) -> Result<(Arc<Call>, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Status::internal("the call was not begun"))?, message))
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
                Ok(Response::new(Api::$unary(&self, &call, message).await?))
            })*

            $(type $name = ErrInto<Replies<$item>, Status>;

            async fn $stream(self: Arc<Self>, request: Request<$opening>) -> Result<Response<Self::$name>, Status> {
                let (call, message) = begun(request)?;
                Ok(Response::new(Api::$stream(&self, &call, message).await?.err_into()))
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
    get_artifact(GetArtifactRequest) -> GetArtifactResponse;
    invalidate(InvalidateRequest) -> InvalidateResponse;
    @streams
    list_tags(ListTagsRequest) -> ListTagsResponse as ListTagsStream;
    watch_image(WatchImageRequest) -> WatchImageResponse as WatchImageStream;
    watch_bindings(WatchBindingsRequest) -> WatchBindingsResponse as WatchBindingsStream;
}
