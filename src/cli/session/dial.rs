//! Connecting to the daemon at `--addr`, and saying what is wrong with its TLS.

use std::{io, time::Duration};

use backon::{ConstantBuilder, Retryable};
use tokio::time::Instant;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic_types::StatusExt;

use crate::cli::{Error, args::Daemon, files::read};
use crate::support::{
    root_cause,
    tls::{self, Fault},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a daemon that was started a moment ago may take to listen.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const START_POLL: Duration = Duration::from_millis(50);

pub async fn dial(
    address: &str,
    flags: &Daemon,
    timeout: Option<Duration>,
) -> Result<Channel, Error> {
    let url = url_of(address, flags)?;
    let bad_address = |error: tonic::transport::Error| {
        Error::Usage(format!("--addr {address}: {}", root_cause(&error)))
    };
    let mut endpoint =
        Endpoint::from_shared(url.clone()).map_err(bad_address)?.connect_timeout(CONNECT_TIMEOUT);
    let has_tls = url.starts_with("https://");
    if has_tls {
        let handshake = timeout.unwrap_or(CONNECT_TIMEOUT);
        endpoint =
            endpoint.tls_config(tls_config(flags)?.timeout(handshake)).map_err(bad_address)?;
    }
    let began = Instant::now();
    let timeout = timeout.unwrap_or(START_TIMEOUT);
    let connect = (|| endpoint.connect())
        .retry(ConstantBuilder::new().with_delay(START_POLL).without_max_times())
        .when(|error| is_not_listening(error) && began.elapsed() < timeout);
    connect.await.map_err(|error| {
        let is_cut_off = has_tls
            && has_kind(&error, &[io::ErrorKind::UnexpectedEof, io::ErrorKind::ConnectionReset]);
        let (fault, cause) = match tls::diagnose(&error) {
            Some(found) => found,
            None if is_cut_off => (Fault::Handshake, root_cause(&error)),
            None => {
                let text = format!("cannot reach the daemon at {address}: {}", root_cause(&error));
                return tonic::Status::unavailable(text).into();
            }
        };
        let mend = match fault {
            Fault::Untrusted => ": pass its CA as --server-ca-file",
            Fault::Invalid => ": behind a port-forward, pass its name as --server-name",
            Fault::NotTls | Fault::Handshake => ": for a daemon without TLS, use http://",
            Fault::Unsupported | Fault::NothingInCommon => "",
        };
        let advice = fault.advice();
        Error::Other(format!("TLS with the daemon at {address} failed: {cause}; {advice}{mend}"))
    })
}

/// The `HOST:PORT` that the flags have a command speak to without TLS, if they do.
pub fn plain_address(flags: &Daemon) -> Option<String> {
    let url = url_of(flags.addr.as_ref()?, flags).ok()?;
    url.strip_prefix("http://").map(str::to_owned)
}

/// A daemon with TLS just hangs up on a call without it, so a handshake is tried to tell.
pub async fn blame_tls(address: &str, error: Error) -> Error {
    if !matches!(&error, Error::Call(status) if is_broken_connection(status)) {
        return error;
    }
    let endpoint = Endpoint::from_shared(format!("https://{address}"));
    let Ok(endpoint) =
        endpoint.and_then(|it| it.tls_config(ClientTlsConfig::new().timeout(CONNECT_TIMEOUT)))
    else {
        return error;
    };
    // It trusts nobody, so the handshake ends at the certificate.
    let refusal = endpoint.connect_timeout(CONNECT_TIMEOUT).connect().await.err();
    match refusal.and_then(|refusal| tls::diagnose(&refusal)) {
        Some((Fault::Untrusted | Fault::Invalid | Fault::Unsupported, _)) => Error::Other(format!(
            "the daemon at {address} serves TLS: use https://, with --server-ca-file for a private CA"
        )),
        _ => error,
    }
}

fn is_broken_connection(status: &tonic::Status) -> bool {
    status.get_details_error_info().is_none()
        && std::error::Error::source(status).is_some()
        && !tls::causes(status).any(|cause| cause.is::<tonic::TimeoutExpired>())
}

fn url_of(address: &str, flags: &Daemon) -> Result<String, Error> {
    let wants_tls = flags.server_ca_file.is_some()
        || flags.server_name.is_some()
        || flags.client_cert_file.is_some()
        || flags.token_file.is_some();
    match address {
        _ if address.starts_with("http://") && wants_tls => {
            Err(Error::Usage("--addr: a token or certificate needs https://".to_owned()))
        }
        _ if address.starts_with("unix:") || address.contains("://") => Ok(address.to_owned()),
        _ => Ok(format!("{}://{address}", if wants_tls { "https" } else { "http" })),
    }
}

/// The port is closed, or the Unix socket is not there yet.
fn is_not_listening(error: &(dyn std::error::Error + 'static)) -> bool {
    has_kind(error, &[io::ErrorKind::ConnectionRefused, io::ErrorKind::NotFound])
}

fn has_kind(error: &(dyn std::error::Error + 'static), kinds: &[io::ErrorKind]) -> bool {
    let mut causes = tls::causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| kinds.contains(&cause.kind()))
}

pub fn system_roots() -> ClientTlsConfig {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ClientTlsConfig::new().trust_anchors(roots.roots)
}

fn tls_config(flags: &Daemon) -> Result<ClientTlsConfig, Error> {
    let mut config = match &flags.server_ca_file {
        Some(path) => ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(read("--server-ca-file", path)?)),
        None => system_roots(),
    };
    if let Some(name) = &flags.server_name {
        config = config.domain_name(name);
    }
    if let Some((certificate, key)) =
        flags.client_cert_file.as_ref().zip(flags.client_key_file.as_ref())
    {
        let certificate = read("--client-cert-file", certificate)?;
        let key = read("--client-key-file", key)?;
        config = config.identity(Identity::from_pem(certificate, key));
    }
    Ok(config)
}
