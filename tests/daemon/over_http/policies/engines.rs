//! Each policy engine, as something that judges one AdmissionRequest.

use std::{path::PathBuf, process::Stdio};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::support::*;

pub trait Engine {
    /// The messages that deny the request.
    async fn denials(&mut self, request: &Value) -> Value;
}

/// `opa eval`, run anew for each request.
pub struct Opa {
    pub program: PathBuf,
    pub policy: String,
    pub data: String,
}

impl Engine for Opa {
    async fn denials(&mut self, request: &Value) -> Value {
        let eval = Cli::program(&self.program)
            .args(&["eval", "--stdin-input", "--format=raw", "-d", &self.data, "-d", &self.policy])
            .args(&["data.imgmeta.images.deny"])
            .stdin(json!({"request": request}).to_string());
        serde_json::from_str(&eval.stdout().await).unwrap()
    }
}

/// One of the programs in tests/policies. It keeps running, and so keeps what it has cached.
pub struct Driver {
    child: Child,
    replies: Lines<BufReader<ChildStdout>>,
    requests: usize,
}

impl Driver {
    pub fn start(name: &str, args: &[&str], variables: &[(&str, &str)]) -> Self {
        let folder = std::env::var("IMGMETA_POLICY_ENGINES").expect("run scripts/test-policies");
        let mut child = Command::new(format!("{folder}/{name}"))
            .args(args)
            .env_clear()
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, replies, requests: 0 }
    }

    /// Gives the request a uid of its own, as the API server does.
    pub async fn review(&mut self, request: &Value) -> Value {
        self.requests += 1;
        let mut request = request.clone();
        request["uid"] = format!("uid-{}", self.requests).into();
        let input = self.child.stdin.as_mut().unwrap();
        input.write_all(format!("{request}\n").as_bytes()).await.unwrap();
        let reply = in_time("a verdict", self.replies.next_line()).await.unwrap();
        serde_json::from_str(&reply.expect("the engine has exited")).unwrap()
    }
}

impl Engine for Driver {
    async fn denials(&mut self, request: &Value) -> Value {
        self.review(request).await["denied"].take()
    }
}
