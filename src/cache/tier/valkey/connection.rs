//! Reaching Valkey: alone, behind Sentinel, or as a cluster.

use std::{fmt, io, str::FromStr, sync::Arc};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    RedisConnectionInfo, RedisResult, TlsCertificates, TlsMode, Value,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    sentinel::{SentinelClientBuilder, SentinelServerType},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    image::split_port,
    support::{
        Secret,
        tls::{self, Roots},
    },
};

/// A parsed `--valkey-url`.
#[derive(Clone)]
pub struct ValkeyUrl {
    topology: Topology,
    nodes: Vec<(String, u16)>,
    tls: bool,
    username: Option<String>,
    pub password: Option<Secret>,
    pub roots: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Topology {
    Single { database: i64 },
    Cluster,
    Sentinel { master: String },
}

/// An open connection to one Valkey server, or to a cluster.
#[derive(Clone)]
pub enum ValkeyConnection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// No error quotes the URL, which may hold a password.
impl FromStr for ValkeyUrl {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        const SCHEME: &str =
            "expected redis://, redis+cluster:// or redis+sentinel://, with rediss for TLS";
        let (scheme, rest) = url.split_once("://").ok_or(SCHEME)?;
        let (scheme, mode) = scheme.split_once('+').unwrap_or((scheme, ""));
        let tls = match scheme {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(SCHEME),
        };
        let (user_info, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (topology, default_port) = match (mode, path) {
            ("", "") => (Topology::Single { database: 0 }, 6379),
            ("", path) => (
                Topology::Single {
                    database: path.parse().map_err(|_| "the database must be a number")?,
                },
                6379,
            ),
            ("cluster", "") => (Topology::Cluster, 6379),
            ("cluster", _) => return Err("a cluster has no database number"),
            ("sentinel", "") => {
                return Err(
                    "name the master after the sentinels: redis+sentinel://HOST:PORT/MASTER",
                );
            }
            ("sentinel", master) => (Topology::Sentinel { master: master.to_owned() }, 26379),
            _ => return Err(SCHEME),
        };
        let node = |node| {
            let (host, port) = split_port(node);
            let port = port.map_or(Some(default_port), |port| port.parse().ok());
            Some((host.trim_matches(['[', ']']).to_owned(), port.filter(|_| !host.is_empty())?))
        };
        let nodes: Vec<_> =
            hosts.split(',').map(node).collect::<Option<_>>().ok_or("expected HOST[:PORT]")?;
        if nodes.len() > 1 && mode.is_empty() {
            return Err("several hosts need redis+cluster:// or redis+sentinel://");
        }
        let (username, password) = user_info.split_once(':').unwrap_or((user_info, ""));
        let decode = |part| {
            Some(percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned())
                .filter(|part| !part.is_empty())
        };
        Ok(Self {
            topology,
            nodes,
            tls,
            username: decode(username),
            password: decode(password).map(Secret::new),
            roots: None,
        })
    }
}

impl fmt::Debug for ValkeyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {:?}", self.topology, self.nodes)
    }
}

impl ValkeyUrl {
    pub async fn connect(&self) -> RedisResult<ValkeyConnection> {
        let certificates =
            self.tls.then(|| TlsCertificates { client_tls: None, root_cert: self.roots.clone() });
        let client = match &self.topology {
            Topology::Single { database } => {
                Client::open(self.connection_info(&self.nodes[0], *database)?)?
            }
            Topology::Cluster => {
                let nodes = self.nodes.iter().map(|node| self.connection_info(node, 0));
                let mut builder =
                    ClusterClient::builder(nodes.collect::<RedisResult<Vec<_>>>()?).retries(2);
                if let Some(certificates) = certificates {
                    builder = builder.certs(certificates);
                }
                return builder
                    .build()?
                    .get_async_connection()
                    .await
                    .map(ValkeyConnection::Cluster);
            }
            // Sentinels either share the servers' password or have none, and refuse the wrong guess.
            Topology::Sentinel { master } => {
                match self.find_master(master, certificates.clone(), true).await {
                    Err(_) if self.password.is_some() => {
                        self.find_master(master, certificates, false).await?
                    }
                    found => found?,
                }
            }
        };
        let unhurried = AsyncConnectionConfig::new().set_response_timeout(None);
        let info = client.get_connection_info();
        let ConnectionAddr::TcpTls { host, port, .. } = info.addr() else {
            let plain = client.get_multiplexed_async_connection_with_config(&unhurried);
            return plain.await.map(ValkeyConnection::Single);
        };
        let stream = self.secure(host, *port).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(info.redis_settings(), stream, unhurried)
                .await?;
        tokio::spawn(driver);
        Ok(ValkeyConnection::Single(connection))
    }

    /// The redis crate takes no verifier, and its own refuses certificates that Go accepts.
    async fn secure(&self, host: &str, port: u16) -> io::Result<TlsStream<TcpStream>> {
        let roots = self.roots.as_deref().map_or_else(|| Ok(Roots::system()), Roots::from_pem);
        let config = tls::client_config(&roots.map_err(io::Error::other)?, None)
            .map_err(io::Error::other)?;
        let name = host.to_owned().try_into().map_err(io::Error::other)?;
        let socket = TcpStream::connect((host, port)).await?;
        socket.set_nodelay(true)?;
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, socket).await;
        handshake.map_err(|error| tls::explain(&error).map_or(error, io::Error::other))
    }

    async fn find_master(
        &self,
        master: &str,
        certificates: Option<TlsCertificates>,
        log_in: bool,
    ) -> RedisResult<Client> {
        let sentinels = self.nodes.iter().map(|node| self.address(node));
        let mut builder =
            SentinelClientBuilder::new(sentinels, master, SentinelServerType::Master)?;
        if let Some(certificates) = certificates {
            builder = builder
                .set_client_to_sentinel_tls_mode(TlsMode::Secure)
                .set_client_to_sentinel_certificates(certificates.clone())
                .set_client_to_redis_tls_mode(TlsMode::Secure)
                .set_client_to_redis_certificates(certificates);
        }
        if let Some(username) = &self.username {
            builder = builder.set_client_to_redis_username(username);
            if log_in {
                builder = builder.set_client_to_sentinel_username(username);
            }
        }
        if let Some(password) = self.password() {
            builder = builder.set_client_to_redis_password(&password);
            if log_in {
                builder = builder.set_client_to_sentinel_password(&password);
            }
        }
        builder.build()?.async_get_client().await
    }

    fn password(&self) -> Option<std::borrow::Cow<'_, str>> {
        self.password.as_ref().map(|password| String::from_utf8_lossy(password.expose()))
    }

    fn address(&self, (host, port): &(String, u16)) -> ConnectionAddr {
        match self.tls {
            true => ConnectionAddr::TcpTls {
                host: host.clone(),
                port: *port,
                insecure: false,
                tls_params: None,
            },
            false => ConnectionAddr::Tcp(host.clone(), *port),
        }
    }

    fn connection_info(&self, node: &(String, u16), database: i64) -> RedisResult<ConnectionInfo> {
        let mut login = RedisConnectionInfo::default().set_db(database);
        if let Some(username) = &self.username {
            login = login.set_username(username);
        }
        if let Some(password) = self.password() {
            login = login.set_password(password);
        }
        Ok(self.address(node).into_connection_info()?.set_redis_settings(login))
    }
}

impl ValkeyConnection {
    pub async fn run(mut self, command: &Cmd) -> RedisResult<Value> {
        match &mut self {
            Self::Single(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_give_their_topology_and_hide_their_password() {
        let target: ValkeyUrl = "rediss+sentinel://app:p%40ss@a,[::1]:7/main".parse().unwrap();
        assert_eq!(
            format!("{target:?}"),
            r#"Sentinel { master: "main" } at [("a", 26379), ("::1", 7)]"#
        );
        assert_eq!((target.tls, target.password().unwrap().as_ref()), (true, "p@ss"));
        for url in ["http://a", "redis://", "redis://a,b", "redis+sentinel://a", "redis://a:port"] {
            assert!(url.parse::<ValkeyUrl>().is_err(), "{url}");
        }
    }
}
