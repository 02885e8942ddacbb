//! Gives the reqsign crates our HTTP client, process runner and crypto backend.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use aws_lc_rs::{digest, hmac, rand::SystemRandom, signature};
use bytes::Bytes;
use parking_lot::Mutex;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Env, Error, FileRead, HttpSend, ProvideCredential,
    Result, crypto::CryptoProvider,
};
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use tokio::process::Command;

use super::{CloudClients, env};
use crate::{
    credentials::{ProviderError, providers::exec},
    support::excerpt,
};

/// One attempt to get a credential.
pub struct Attempt {
    pub context: Context,
    io: Io,
}

impl Attempt {
    /// reqsign sees `variables` in place of the environment's.
    pub fn new(transport: &CloudClients, variables: HashMap<String, String>) -> Self {
        let io = Io { transport: transport.clone(), variables, failure: Arc::default() };
        let context = Context::new()
            .with_env(io.clone())
            .with_file_read(io.clone())
            .with_http_send(io.clone())
            .with_command_execute(io.clone())
            .with_crypto(AwsLc);
        Self { context, io }
    }

    /// `None` where the source is not configured. `label` names the source in an error.
    pub async fn ask<P: ProvideCredential>(
        &self,
        label: &str,
        source: P,
    ) -> std::result::Result<Option<P::Credential>, ProviderError> {
        let outcome = source.provide_credential(&self.context).await;
        let failure = match (outcome, self.io.failure.lock().take()) {
            (Ok(Some(credential)), _) => return Ok(Some(credential)),
            (Ok(None), None) => return Ok(None),
            (_, Some(failure)) => failure,
            (Err(error), None) => ProviderError::Failed(describe(&error)),
        };
        Err(failure.map_message(|why| format!("{label}: {why}")))
    }
}

/// Leaves out what a parser said, which may quote its input.
fn describe(error: &Error) -> String {
    let mut message = error.to_string();
    if message.starts_with("failed to parse") {
        message.truncate(message.find(": ").unwrap_or(message.len()));
    }
    let file = error.context().iter().find_map(|line| line.strip_prefix("file:"));
    excerpt(&(message + file.unwrap_or_default()))
}

#[derive(Clone, Debug)]
struct Io {
    transport: CloudClients,
    variables: HashMap<String, String>,
    /// Why the last request or program failed. reqsign rewords or drops such errors.
    failure: Arc<Mutex<Option<ProviderError>>>,
}

impl Io {
    fn note<T>(&self, outcome: std::result::Result<T, ProviderError>) -> Result<T> {
        *self.failure.lock() = outcome.as_ref().err().cloned();
        outcome.map_err(|error| Error::unexpected(error.to_string()))
    }
}

impl HttpSend for Io {
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let body = self.note(self.transport.send(Ok(request.map(Vec::from))).await)?;
        Ok(http::Response::new(body.into()))
    }
}

impl CommandExecute for Io {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput> {
        let output = exec::run(Command::new(program).args(args).process_group(0), b"").await;
        let output = self.note(output.and_then(exec::Output::succeeded))?;
        Ok(CommandOutput { status: 0, stdout: output.stdout().to_vec(), stderr: Vec::new() })
    }
}

impl FileRead for Io {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        let named = |error: std::io::Error| {
            std::io::Error::new(error.kind(), format!("cannot read {path}: {error}"))
        };
        Ok(tokio::fs::read(path).await.map_err(named)?)
    }
}

impl Env for Io {
    fn var(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned().or_else(|| env(name))
    }

    fn vars(&self) -> HashMap<String, String> {
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names
            .filter_map(|name| env(&name).map(|value| (name, value)))
            .chain(self.variables.clone())
            .collect()
    }

    fn home_dir(&self) -> Option<PathBuf> {
        std::env::home_dir()
    }
}

#[derive(Debug)]
struct AwsLc;

fn sized<const N: usize>(hash: impl AsRef<[u8]>) -> Result<[u8; N]> {
    hash.as_ref().try_into().map_err(|_| Error::unexpected("a hash has the wrong length"))
}

impl CryptoProvider for AwsLc {
    /// Names the files of the SSO token cache.
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        let key = match PrivateKeyDer::from_pem_slice(pem) {
            Ok(PrivateKeyDer::Pkcs1(key)) => {
                signature::RsaKeyPair::from_der(key.secret_pkcs1_der()).ok()
            }
            Ok(key) => signature::RsaKeyPair::from_pkcs8(key.secret_der()).ok(),
            Err(_) => None,
        };
        let key =
            key.ok_or_else(|| Error::config_invalid("private_key is not an RSA key in PEM"))?;
        let mut signed = vec![0; key.public_modulus_len()];
        key.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signed)
            .map_err(|_| Error::unexpected("RSA signing failed"))?;
        Ok(signed)
    }
}
