//! Requests for ServiceAccounts' tokens.

use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};

use super::{
    breaker::Overdue,
    requests::{RequestClass, Requests, outcome_label},
};
use crate::{
    credentials::{IssuedToken, TokenSource, namespace_tenant},
    metrics,
    support::Secret,
};

/// The least that the API server grants.
const TOKEN_SECONDS: i64 = 600;

impl TokenSource for Requests {
    fn token<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
        audience: &'a str,
    ) -> IssuedToken<'a> {
        Box::pin(async move {
            let spec = TokenRequestSpec {
                audiences: vec![audience.to_owned()],
                expiration_seconds: Some(TOKEN_SECONDS),
                // At admission there is no pod to bind it to.
                bound_object_ref: None,
            };
            let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
            let request = TokenRequest { spec, ..Default::default() };
            let tenant = namespace_tenant(namespace);
            let issued =
                self.create(RequestClass::Token, tenant, &path, request, &Overdue::default()).await;
            metrics::token_request(outcome_label(&issued));
            Ok(issued?.and_then(|issued| Some(Secret::new(issued.status?.token))))
        })
    }
}
