//! One run of the user's command: its words, its login and what it is told. No shell is involved.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::PermissionsExt,
    },
    path::Path,
    process::{ExitStatus, Stdio},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use memchr::memmem;
use serde_json::{Value, json};
use tokio::process::Command;

use super::endpoint::{ImageEndpoint, USER};
use crate::{
    cli::{
        Error, bindings,
        files::{own_docker_config, read_docker_config},
    },
    image::Digest,
    proto::{Binding, ListBindingsResponse},
};

const PLACEHOLDER: &[u8] = b"{}";
/// Linux takes 128 KiB for one variable. The file of bindings has them all.
const MAX_WORKLOADS_NAMED: usize = 300;
/// Where Go looks when `SSL_CERT_DIR` is unset.
const SYSTEM_CERT_DIRS: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

/// The user's command, with `{}` still in it.
pub struct CommandTemplate {
    words: Vec<OsString>,
    /// Whether output is kept until the command ends, so that two commands' do not mix.
    holds_output: bool,
    /// The user's other logins, which the command may need for a database or an upload.
    own_logins: Value,
}

/// One digest, as the command is told of it.
pub struct ScanTarget<'a> {
    pub digest: &'a Digest,
    /// The image's own name, with the digest.
    pub image: &'a str,
    /// The path on the endpoint that reads it.
    pub proxy_path: &'a str,
    pub bindings: &'a [Binding],
}

impl CommandTemplate {
    pub fn new(words: Vec<OsString>, holds_output: bool) -> Result<Self, Error> {
        if !words.iter().any(|word| memmem::find(word.as_bytes(), PLACEHOLDER).is_some()) {
            let why = "the command has no {} to stand for the image, as in: -- trivy image {}";
            return Err(Error::Usage(why.to_owned()));
        }
        let config = own_docker_config().map(|path| read_docker_config(&path)).transpose()?;
        let config: Value =
            serde_json::from_slice(&config.unwrap_or_default()).unwrap_or(Value::Null);
        let mut own_logins = json!({"auths": {}, "credHelpers": {}});
        for key in ["auths", "credHelpers"] {
            if config[key].is_object() {
                own_logins[key] = config[key].clone();
            }
        }
        if config["credsStore"].is_string() {
            own_logins["credsStore"] = config["credsStore"].clone();
        }
        Ok(Self { words, holds_output, own_logins })
    }

    /// Dropping the future kills the command, and removes its files.
    pub async fn run(
        &self,
        endpoint: &ImageEndpoint,
        target: &ScanTarget<'_>,
    ) -> Result<ExitStatus, Error> {
        let reference = format!("{}/{}@{}", endpoint.host, target.proxy_path, target.digest);
        let mut words = self.words.iter().map(|word| fill_in(word, &reference));
        let program = words.next().unwrap_or_default();
        let mut command = Command::new(&program);
        command.args(words).stdin(Stdio::null()).kill_on_drop(true);

        let private = Permissions::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix("imgmeta-scan-").permissions(private).tempdir();
        let folder = folder.map_err(|error| {
            Error::Other(format!("cannot make a folder for the command's login (TMPDIR): {error}"))
        })?;
        self.log_in(&mut command, endpoint, folder.path())?;
        describe(&mut command, target, folder.path())?;
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.path().join(name));
        if self.holds_output {
            command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
        }
        let status = command.status().await;
        let status = status
            .map_err(|error| Error::Usage(format!("cannot run {}: {error}", program.display())))?;
        if self.holds_output {
            io::copy(&mut File::open(stderr)?, &mut io::stderr().lock())?;
            io::copy(&mut File::open(stdout)?, &mut io::stdout().lock())?;
            io::stdout().flush()?;
        }
        Ok(status)
    }

    /// The password goes in a file, since other users can read a command's words.
    fn log_in(
        &self,
        command: &mut Command,
        endpoint: &ImageEndpoint,
        folder: &Path,
    ) -> Result<(), Error> {
        if let Some(roots) = &endpoint.roots {
            let own = folder.join("roots");
            fs::create_dir(&own)?;
            fs::write(own.join("imgmeta.crt"), roots)?;
            let others = env::var_os("SSL_CERT_DIR").unwrap_or_else(|| SYSTEM_CERT_DIRS.into());
            command.env("SSL_CERT_DIR", [own.into_os_string(), others].join(OsStr::new(":")));
        }
        let Some(password) = endpoint.password()? else { return Ok(()) };
        let login = STANDARD.encode([USER.as_bytes(), b":", password.expose()].concat());
        let mut config = self.own_logins.clone();
        config["auths"][&endpoint.host] = json!({"auth": login});
        let for_skopeo = folder.join("auth.json");
        fs::write(&for_skopeo, config.to_string())?;
        // To Docker's library, an empty helper puts this file before `credsStore`. Skopeo's would
        // try to run it.
        config["credHelpers"][&endpoint.host] = json!("");
        fs::write(folder.join("config.json"), config.to_string())?;
        command.env("DOCKER_CONFIG", folder).env("REGISTRY_AUTH_FILE", for_skopeo);
        Ok(())
    }
}

/// Each workload once, as `NAMESPACE/KIND/NAME`, in order.
pub fn workloads(users: &[Binding]) -> BTreeSet<String> {
    let name = |one| format!("{}/{}", bindings::namespace(one), bindings::workload(one));
    users.iter().map(name).collect()
}

fn describe(command: &mut Command, target: &ScanTarget, folder: &Path) -> Result<(), Error> {
    let list = ListBindingsResponse { bindings: target.bindings.to_vec(), ..Default::default() };
    let file = folder.join("bindings.json");
    fs::write(&file, serde_json::to_vec(&list).map_err(io::Error::other)?)?;
    let named = Vec::from_iter(workloads(target.bindings).into_iter().take(MAX_WORKLOADS_NAMED));
    command
        .env("IMGMETA_SCAN_DIGEST", target.digest.to_string())
        .env("IMGMETA_SCAN_IMAGE", target.image)
        .env("IMGMETA_SCAN_WORKLOADS", named.join("\n"))
        .env("IMGMETA_SCAN_BINDINGS", file);
    Ok(())
}

fn fill_in(word: &OsStr, reference: &str) -> OsString {
    let mut rest = word.as_bytes();
    let mut filled = Vec::new();
    while let Some(at) = memmem::find(rest, PLACEHOLDER) {
        filled.extend_from_slice(&rest[..at]);
        filled.extend_from_slice(reference.as_bytes());
        rest = &rest[at + PLACEHOLDER.len()..];
    }
    filled.extend_from_slice(rest);
    OsString::from_vec(filled)
}
