//! Who a caller is and what it may do, by the API server's word. In an outage its last yes is used.

mod answers;
mod plugin_user;
mod search;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::core::{ApiResource, GroupVersionKind};
use smallvec::{SmallVec, smallvec};

use self::{
    answers::{Question, ReviewRequest, Reviews},
    plugin_user::{OfPluginLogin, PluginUser},
    search::Search,
};
use super::{
    Cluster,
    plugin_login::PluginLogin,
    reader::{Payload, ReadSettings},
};
use crate::{
    credentials::Claims,
    image::{Failure, Reason},
    support::{Key, Secret, bounded_cache, excerpt},
    sync::budget::Tenant,
};

const API_GROUP: &str = "imgmeta";
const SEARCHES_CAPACITY: u64 = 1 << 20;

/// An authenticated caller, as the API server or its certificate names it.
#[derive(Debug, Default)]
pub struct User {
    pub name: String,
    pub groups: Vec<String>,
    pub uid: Option<String>,
    pub extra: Option<BTreeMap<String, Vec<String>>>,
}

/// A verb on a resource of the daemon's API group, as a role grants it.
#[derive(Clone, Copy, Debug)]
pub struct Permission {
    pub verb: &'static str,
    pub resource: &'static str,
}

impl Permission {
    pub const GET_IMAGES: Self = Self { verb: "get", resource: "images" };
    pub const INVALIDATE_IMAGES: Self = Self { verb: "invalidate", resource: "images" };
    /// Apart from `get` on `images`, since layers hold a tenant's code and files.
    pub const GET_LAYERS: Self = Self { verb: "get", resource: "layers" };
    pub const LIST_BINDINGS: Self = Self { verb: "list", resource: "bindings" };
    pub const WATCH_BINDINGS: Self = Self { verb: "watch", resource: "bindings" };
    pub const GET_METRICS: Self = Self { verb: "get", resource: "metrics" };

    fn within(self, namespace: Option<&str>) -> Action<'_> {
        let Self { verb, resource } = self;
        Action { verb, group: API_GROUP, resource, subresource: None, namespace }
    }
}

impl User {
    /// A namespace can make any number of ServiceAccounts, so they count as one.
    pub fn tenant(&self) -> Tenant {
        Tenant::of(self.namespace().unwrap_or(&self.name))
    }

    /// `None` unless it is a ServiceAccount.
    fn namespace(&self) -> Option<&str> {
        self.name.strip_prefix("system:serviceaccount:")?.split(':').next()
    }
}

/// Its token is held beside it, to be reviewed again.
impl Payload for Arc<User> {
    fn weight(&self) -> usize {
        2048
    }

    fn tenant(&self) -> Option<Tenant> {
        Some(User::tenant(self))
    }
}

#[derive(Clone)]
struct Allowed;

impl Payload for Allowed {
    fn weight(&self) -> usize {
        128
    }
}

/// Authenticates and authorises callers, and reuses the answers for `--auth-ttl`.
pub struct Reviewer {
    cluster: Arc<Cluster>,
    users: Reviews<Arc<User>>,
    /// With the name that they are made for. `None` unless the kubectl plugin may log in.
    plugin_logins: Option<(String, Reviews<PluginUser>)>,
    decisions: Reviews<Allowed>,
    /// Where to ask first. Only `decisions` allows anything.
    searches: moka::sync::Cache<Key, Search>,
}

impl Reviewer {
    pub fn new(cluster: &Arc<Cluster>, settings: ReadSettings) -> Self {
        Self {
            cluster: cluster.clone(),
            users: Reviews::new(&cluster.requests, settings),
            plugin_logins: None,
            decisions: Reviews::new(&cluster.requests, settings),
            searches: bounded_cache(SEARCHES_CAPACITY, |_| size_of::<Search>()).build(),
        }
    }

    /// Also accepts the kubectl plugin's logins that are made for `audience`.
    pub fn with_plugin_logins(mut self, audience: Option<String>, settings: ReadSettings) -> Self {
        self.plugin_logins =
            audience.map(|name| (name, Reviews::new(&self.cluster.requests, settings)));
        self
    }

    /// The token must be for one of `audiences`. Until it is known, it waits in the share of `sender`.
    pub async fn authenticate_any(
        &self,
        token: &Secret,
        audiences: &[String],
        sender: Tenant,
    ) -> Result<Arc<User>, Failure> {
        if let Some((audience, logins)) = &self.plugin_logins
            && let Some(PluginLogin { name, .. }) = PluginLogin::of(token, audience)
        {
            let answer =
                logins.get(Key::of(&[name.as_bytes()]), || OfPluginLogin { name, sender }).await?;
            let current =
                answer.map(|yes| yes.value).filter(|login| SystemTime::now() < login.expires);
            return current.map(|login| login.user).ok_or_else(|| {
                Reason::CallerUnknown
                    .because("the plugin's login is unknown, expired or for another daemon")
            });
        }
        let question = || OfToken { token: token.clone(), audiences: audiences.to_vec(), sender };
        let parts = [token.expose()].into_iter().chain(audiences.iter().map(String::as_bytes));
        let key = Key::of(&SmallVec::<[_; 4]>::from_iter(parts));
        let answer = self.users.get(key, question).await?;
        let has_expired = || {
            Claims::of(token.expose()).and_then(|claims| claims.time_left()) == Some(Duration::ZERO)
        };
        answer.filter(|yes| !(yes.is_old && has_expired())).map(|yes| yes.value).ok_or_else(|| {
            Reason::CallerUnknown.because(format!(
                "the token is invalid, expired or not for the audience {}",
                audiences.join(" or ")
            ))
        })
    }

    /// `None` asks about every namespace at once.
    pub async fn authorize(
        &self,
        user: &Arc<User>,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        if self.allows_everywhere(user, permission, namespace).await?
            || self.allows(user, permission, namespace).await?
        {
            return Ok(());
        }
        let Permission { verb, resource } = permission;
        let place = namespace.map_or("across the cluster".to_owned(), |namespace| {
            format!("in namespace {namespace}")
        });
        Err(Reason::NamespaceNotAllowed.because(format!(
            "{} needs the verb {verb} on {resource} of the API group {API_GROUP} {place}",
            excerpt(&user.name)
        )))
    }

    /// One review then serves every namespace. A user that was told no is not asked about again, and
    /// one that `namespace` allowed before keeps to that answer, which an outage may need.
    async fn allows_everywhere(
        &self,
        user: &Arc<User>,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<bool, Failure> {
        if namespace.is_none() {
            return Ok(false);
        }
        let everywhere = permission.within(None);
        let key = decision_key(user, everywhere);
        let is_worth_asking = self.decisions.was_yes(&key).unwrap_or_else(|| {
            self.decisions.was_yes(&decision_key(user, permission.within(namespace))) != Some(true)
        });
        let question = || OfAccess { user: user.clone(), attributes: everywhere.attributes() };
        Ok(is_worth_asking && self.decisions.get(key, question).await?.is_some())
    }

    async fn allows(
        &self,
        user: &Arc<User>,
        permission: Permission,
        namespace: Option<&str>,
    ) -> Result<bool, Failure> {
        self.ask(user, permission.within(namespace)).await
    }

    /// Whether the ServiceAccount `name` may write the status of a custom kind, as its operator does.
    pub async fn is_operator(
        &self,
        name: &str,
        (group, kind): (&str, &str),
        namespace: &str,
    ) -> Result<bool, Failure> {
        let user = Arc::new(User { name: name.to_owned(), ..User::default() });
        let resource = &ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural;
        let (subresource, namespace) = (Some("status"), Some(namespace));
        self.ask(&user, Action { verb: "update", group, resource, subresource, namespace }).await
    }

    async fn ask(&self, user: &Arc<User>, action: Action<'_>) -> Result<bool, Failure> {
        let question = || OfAccess { user: user.clone(), attributes: action.attributes() };
        Ok(self.decisions.get(decision_key(user, action), question).await?.is_some())
    }
}

/// What an access review asks about. No `namespace` is every one.
#[derive(Clone, Copy)]
struct Action<'a> {
    verb: &'a str,
    group: &'a str,
    resource: &'a str,
    subresource: Option<&'a str>,
    namespace: Option<&'a str>,
}

impl Action<'_> {
    fn attributes(self) -> ResourceAttributes {
        ResourceAttributes {
            verb: Some(self.verb.to_owned()),
            group: Some(self.group.to_owned()),
            resource: Some(self.resource.to_owned()),
            subresource: self.subresource.map(str::to_owned),
            namespace: self.namespace.map(str::to_owned),
            ..Default::default()
        }
    }
}

/// Covers all that an access review is told. Each text follows a label, so that two different
/// questions never share a key.
fn decision_key(user: &User, action: Action) -> Key {
    let Action { verb, group, resource, subresource, namespace } = action;
    let User { name, groups, uid, extra } = user;
    let mut pairs: SmallVec<[[&str; 2]; 24]> = smallvec![
        ["verb", verb],
        ["api group", group],
        ["resource", resource],
        ["user", name.as_str()]
    ];
    pairs.extend(subresource.map(|subresource| ["subresource", subresource]));
    pairs.extend(namespace.map(|namespace| ["namespace", namespace]));
    pairs.extend(uid.as_deref().map(|uid| ["uid", uid]));
    pairs.extend(groups.iter().map(|group| ["group", group.as_str()]));
    for (key, values) in extra.iter().flatten() {
        pairs.push(["extra", key.as_str()]);
        pairs.extend(values.iter().map(|value| ["value", value.as_str()]));
    }
    let parts = pairs.as_flattened().iter().map(|part| part.as_bytes());
    Key::of(&SmallVec::<[_; 64]>::from_iter(parts))
}

struct OfToken {
    token: Secret,
    audiences: Vec<String>,
    sender: Tenant,
}

impl Question for OfToken {
    type Review = TokenReview;
    type Answer = Arc<User>;

    fn tenant(&self) -> Option<Tenant> {
        None
    }

    fn sender(&self) -> Tenant {
        self.sender
    }

    fn review(&self) -> ReviewRequest<TokenReview> {
        let token = Some(String::from_utf8_lossy(self.token.expose()).into_owned());
        let spec = TokenReviewSpec { audiences: Some(self.audiences.clone()), token };
        ReviewRequest::Create(TokenReview { spec, ..Default::default() })
    }

    fn answer(&self, review: TokenReview) -> Option<Arc<User>> {
        // An authenticator that knows nothing of audiences accepts the token and lists none.
        let status = review.status.filter(|status| {
            status.authenticated == Some(true)
                && status.audiences.iter().flatten().any(|it| self.audiences.contains(it))
        });
        let user = status?.user?;
        Some(Arc::new(User {
            name: user.username?,
            groups: user.groups.unwrap_or_default(),
            uid: user.uid,
            extra: user.extra,
        }))
    }
}

struct OfAccess {
    user: Arc<User>,
    attributes: ResourceAttributes,
}

impl Question for OfAccess {
    type Review = SubjectAccessReview;
    type Answer = Allowed;

    fn tenant(&self) -> Option<Tenant> {
        Some(User::tenant(&self.user))
    }

    fn sender(&self) -> Tenant {
        User::tenant(&self.user)
    }

    fn review(&self) -> ReviewRequest<SubjectAccessReview> {
        let Self { user, attributes } = self;
        let spec = SubjectAccessReviewSpec {
            user: Some(user.name.clone()),
            groups: Some(user.groups.clone()),
            uid: user.uid.clone(),
            extra: user.extra.clone(),
            resource_attributes: Some(attributes.clone()),
            ..Default::default()
        };
        ReviewRequest::Create(SubjectAccessReview { spec, ..Default::default() })
    }

    fn answer(&self, review: SubjectAccessReview) -> Option<Allowed> {
        review.status?.allowed.then_some(Allowed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_part_of_an_access_review_changes_its_key() {
        let texts = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| (*text).to_owned()));
        let extra = |key: &str, values| Some(BTreeMap::from([(key.to_owned(), texts(values))]));
        let users = [
            User::default(),
            User { name: "a".into(), ..User::default() },
            User { uid: Some("a".into()), ..User::default() },
            User { groups: texts(&["a"]), ..User::default() },
            User { groups: texts(&["a", "uid"]), ..User::default() },
            User { extra: extra("a", &[]), ..User::default() },
            User { extra: extra("a", &["b"]), ..User::default() },
            User { extra: extra("b", &["b"]), ..User::default() },
        ];
        let plain =
            Action { verb: "", group: "", resource: "", subresource: None, namespace: None };
        let actions = [
            plain,
            Action { verb: "a", ..plain },
            Action { group: "a", ..plain },
            Action { resource: "a", ..plain },
            Action { subresource: Some("a"), ..plain },
            Action { namespace: Some(""), ..plain },
            Action { namespace: Some("a"), ..plain },
        ];
        let mut keys = HashSet::new();
        for user in &users {
            for action in actions {
                assert!(keys.insert(decision_key(user, action)), "{user:?}");
            }
        }
    }
}
