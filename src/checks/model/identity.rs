//! The real keyrings and reviews, on the simulated API server and cloud.

mod load;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;

use super::{
    settings::{self, *},
    world::SharedWorld,
};
use crate::{
    api::Authentication,
    cluster::{self, Cluster, ClusterStore, ReadSettings, Reviewer},
    credentials::{
        Account, AccountProvider, AccountTerms, Authorities, Claims, Fingerprinter, Issued,
        Keyrings, Login, OwnIdentity, Provider, ProviderError, ProviderIdentity, Reuse, Sources,
        TokenIssuer,
    },
    support::Secret,
    sync::budget::Budget,
};

pub fn keyrings(
    cluster: &Arc<Cluster>,
    key: &Secret,
) -> (Arc<Keyrings>, Arc<ClusterStore>, Authorities) {
    let fingerprinter = Fingerprinter::new(key);
    let lent_to = HashMap::from([(CLOUD.user.into(), vec![CLOUD_NAMESPACE.into()])]);
    let cloud = Cloud(AccountTerms {
        annotation_keys: vec![ROLE_ANNOTATION.into()],
        identity: ProviderIdentity::Named(String::new()),
        own_identity: OwnIdentity::WhenAllowed,
    });
    let mut sources =
        Sources::new(vec![Arc::new(cloud)], REGISTRY_TIMEOUT, lent_to, &fingerprinter);
    let issuer = TokenIssuer { source: cluster.token_source(), api_audiences: Vec::new() };
    sources.use_account_tokens(issuer);
    sources.restrict_cloud_identities();
    let settings = read_settings(SECRET_TTL);
    let store =
        ClusterStore::new(cluster, settings, fingerprinter.clone(), sources.annotation_keys());
    (Keyrings::new(Some(store.clone()), sources, fingerprinter), store, Authorities::for_tests())
}

pub fn authentication(cluster: &Arc<Cluster>) -> Arc<Authentication> {
    let reviewer = Some(Reviewer::new(cluster, read_settings(AUTH_TTL)));
    Authentication::new(reviewer, vec!["imgmeta".into()])
}

pub fn read_settings(ttl: Duration) -> ReadSettings {
    ReadSettings { ttl, max_stale: MAX_STALE, renewal_rate: RENEWAL_RATE }
}

pub fn cluster(world: &SharedWorld) -> Arc<Cluster> {
    let (server, world) = (world.lock().cluster.server.clone(), world.clone());
    let client = server.client(move |path, request| {
        let mut world = world.lock();
        // Short enough that no caller gives up on a healthy API server.
        let latency = latency(&mut world.luck_of(path)) / 2;
        let fate = world.cluster.serve(path, request, latency);
        if path.ends_with("/token") {
            world.ledger.count("token of a ServiceAccount");
        }
        // Without a token, an account's registry is as good as down.
        if world.cluster.is_down() && (path.ends_with("/token") || matches!(fate.1, Some((429, _))))
        {
            world.ledger.last_outage = world.ledger.last_outage.max(world.cluster.last_outage);
        }
        fate
    });
    let settings = cluster::Settings {
        namespaces: Vec::new(),
        watch_workloads: true,
        watch_secrets: false,
        watch_nodes: false,
    };
    Cluster::new(client, &settings, Budget::new(None))
}

/// Acts as each annotated ServiceAccount, and as the daemon in the namespace that it is allowed in.
struct Cloud(AccountTerms);

impl Provider for Cloud {
    fn name(&self) -> &str {
        CLOUD.user
    }

    fn identity(&self) -> ProviderIdentity {
        ProviderIdentity::Named("role".into())
    }

    fn covers(&self, repository: &str) -> bool {
        repository.starts_with(CLOUD.host)
    }

    fn issue<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        Box::pin(async { Ok(issued(CLOUD)) })
    }

    fn for_accounts(&self) -> Option<&dyn AccountProvider> {
        Some(self)
    }
}

impl AccountProvider for Cloud {
    fn terms(&self) -> &AccountTerms {
        &self.0
    }

    fn objection(&self, annotations: &BTreeMap<String, String>) -> Option<String> {
        (!annotations.contains_key(ROLE_ANNOTATION)).then(|| "has no role".into())
    }

    fn issue_as<'a>(
        &'a self,
        account: &'a Account,
        _: &'a str,
    ) -> BoxFuture<'a, Result<Issued, ProviderError>> {
        Box::pin(async {
            let claims = Claims::of(account.token(CLOUD.host).await?.value.expose()).unwrap();
            let [uid, role] =
                [claims.service_account_uid().unwrap(), &account.annotations[ROLE_ANNOTATION]];
            Ok(issued(settings::Login::of_account(uid.parse().unwrap(), role.parse().unwrap())))
        })
    }
}

fn issued(login: settings::Login) -> Issued {
    let logins = vec![(login.host.into(), Login::basic(login.user, Secret::new(login.password())))];
    Issued { logins, reuse: Reuse::Registry, lifetime: MAX_STALE }
}
