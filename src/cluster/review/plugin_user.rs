//! Who is behind a login of the kubectl plugin.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::certificates::v1::CertificateSigningRequest;

use super::{
    User,
    answers::{Question, ReviewRequest},
};
use crate::{
    cluster::{
        plugin_login::{PLUGIN_LOGIN_LIFETIME, SIGNER},
        reader::Payload,
    },
    sync::budget::Tenant,
};

/// Whom the API server saw create a login's request.
#[derive(Clone)]
pub struct PluginUser {
    pub user: Arc<User>,
    pub expires: SystemTime,
}

impl PluginUser {
    /// A controller may be made to give its own requests any name, but not this signer.
    fn of(request: CertificateSigningRequest) -> Option<Self> {
        let spec = Some(request.spec).filter(|spec| spec.signer_name == SIGNER)?;
        let created = u64::try_from(request.metadata.creation_timestamp?.0.as_second()).ok()?;
        let user = User {
            name: spec.username?,
            groups: spec.groups.unwrap_or_default(),
            uid: spec.uid,
            extra: spec.extra,
        };
        let expires = SystemTime::UNIX_EPOCH + Duration::from_secs(created) + PLUGIN_LOGIN_LIFETIME;
        Some(Self { user: Arc::new(user), expires })
    }
}

impl Payload for PluginUser {
    fn weight(&self) -> usize {
        self.user.weight()
    }

    fn tenant(&self) -> Option<Tenant> {
        Some(User::tenant(&self.user))
    }
}

/// Who created the request of this name.
pub struct OfPluginLogin {
    pub name: String,
    pub sender: Tenant,
}

impl Question for OfPluginLogin {
    type Review = CertificateSigningRequest;
    type Answer = PluginUser;

    const VERB: &str = "get";

    fn tenant(&self) -> Option<Tenant> {
        None
    }

    fn sender(&self) -> Tenant {
        self.sender
    }

    fn review(&self) -> ReviewRequest<CertificateSigningRequest> {
        ReviewRequest::Get(self.name.clone())
    }

    fn answer(&self, request: CertificateSigningRequest) -> Option<PluginUser> {
        PluginUser::of(request)
    }
}
