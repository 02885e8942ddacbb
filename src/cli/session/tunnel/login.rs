//! The plugin's login at the daemon, for as long as the command runs.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::{
    runtime::Handle,
    task::block_in_place,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cluster::{PLUGIN_LOGIN_LIFETIME, PluginLogin, SIGNING_REQUESTS, UserClient},
    support::Secret,
};

const LOGOUT_TIMEOUT: Duration = Duration::from_secs(2);

/// Renews itself, and logs out when it is dropped.
pub struct LoginSession {
    client: UserClient,
    /// The newest is last. An open stream goes on with the one that it began with.
    logins: Arc<Mutex<Vec<PluginLogin>>>,
    _renewal: AbortOnDropHandle<()>,
}

impl LoginSession {
    pub async fn start(client: UserClient, audience: String) -> Result<Self, String> {
        let logins = Arc::new(Mutex::new(vec![log_in(&client, &audience).await?]));
        let renewal = tokio::spawn(renew(client.clone(), audience, logins.clone()));
        Ok(Self { client, logins, _renewal: AbortOnDropHandle::new(renewal) })
    }

    pub fn token(&self) -> Option<Secret> {
        self.logins.lock().last().map(|login| login.token.clone())
    }
}

/// Few users may delete their request. Kubernetes removes the others' after a day.
impl Drop for LoginSession {
    fn drop(&mut self) {
        let logins = std::mem::take(&mut *self.logins.lock());
        let log_out = async {
            for login in logins {
                _ = self.client.delete(&format!("{SIGNING_REQUESTS}/{}", login.name)).await;
            }
        };
        _ = block_in_place(|| Handle::current().block_on(timeout(LOGOUT_TIMEOUT, log_out)));
    }
}

async fn log_in(client: &UserClient, audience: &str) -> Result<PluginLogin, String> {
    let login = PluginLogin::new(audience).ok_or("the system gives no random bytes")?;
    let reply = client.create::<IgnoredAny>(SIGNING_REQUESTS, &login.request()).await?;
    reply.outcome.map(|_| login).map_err(|refusal| refusal.message)
}

/// Often enough that one failure costs nothing.
async fn renew(client: UserClient, audience: String, logins: Arc<Mutex<Vec<PluginLogin>>>) {
    loop {
        sleep(PLUGIN_LOGIN_LIFETIME * 2 / 5).await;
        if let Ok(login) = log_in(&client, &audience).await {
            logins.lock().push(login);
        }
    }
}
