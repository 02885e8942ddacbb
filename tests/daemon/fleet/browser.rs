//! Headless Chromium, driven over the DevTools protocol on a pipe.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use serde_json::{Value, json};

use crate::support::{Folder, tools};

/// With these it resolves no name, and so reaches nothing.
const FLAGS: [&str; 7] = [
    "--headless",
    "--no-sandbox",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
];

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Value,
    /// What the page has done unasked: its requests, errors and complaints.
    pub events: Vec<Value>,
    folder: Folder,
}

impl Browser {
    pub fn start() -> Option<Self> {
        let (chromium, folder) = (tools::find("chromium")?, Folder::new());
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"]);
        command
            .arg(chromium)
            .args(FLAGS)
            .arg(format!("--user-data-dir={}", folder.path("profile")));
        command.env("HOME", folder.root()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser =
            Self { process, replies, session: Value::Null, events: Vec::new(), folder };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].take();
        for domain in ["Page", "Network", "Runtime", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        Some(browser)
    }

    /// Returns once it has loaded.
    pub fn open(&mut self, html: &str) {
        let url = format!("file://{}", self.folder.write(&format!("{}.html", html.len()), html));
        self.events.clear();
        self.call("Page.navigate", json!({"url": url}));
        while self.seen("Page.loadEventFired").is_empty() {
            let event = self.read();
            self.events.push(event);
        }
    }

    pub fn seen(&self, method: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["method"] == method).collect()
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let mut reply =
            self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}));
        assert!(reply["exceptionDetails"].is_null(), "{reply}");
        reply["result"]["value"].take()
    }

    /// A character, or the name of a key.
    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            "ArrowRight" => (39, ""),
            character => (0, character),
        };
        for kind in ["keyDown", "keyUp"] {
            let event =
                json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    /// Presses Tab until the focus is on an element whose text begins so.
    pub fn tab_to(&mut self, text: &str) {
        for _ in 0..100 {
            self.press("Tab");
            if self
                .evaluate("document.activeElement.textContent")
                .as_str()
                .unwrap()
                .starts_with(text)
            {
                return;
            }
        }
        panic!("the keyboard does not reach {text:?}");
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        let mut request = json!({"id": 1, "method": method, "params": params});
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        let requests = self.process.stdin.as_mut().unwrap();
        requests.write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = self.read();
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    fn read(&mut self) -> Value {
        let mut message = Vec::new();
        self.replies.read_until(0, &mut message).unwrap();
        assert_eq!(message.pop(), Some(0), "Chromium has ended");
        serde_json::from_slice(&message).unwrap()
    }
}

/// Chromium ends when its pipe closes.
impl Drop for Browser {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        _ = self.process.wait();
    }
}
