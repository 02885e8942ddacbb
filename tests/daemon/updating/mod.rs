//! Choosing a newer tag, and writing it to files.

mod gates;
mod overlays;
mod renderers;
mod shapes;
mod workloads;
mod writing;

use std::fs;

use serde_json::Value;

use crate::support::*;

/// A registry, and a folder whose files name its images.
struct Project {
    registry: Registry,
    folder: Folder,
}

impl Project {
    fn new() -> Self {
        Self { registry: Registry::start(Auth::Anonymous), folder: Folder::new() }
    }

    /// Pushes an image for two platforms under each tag.
    fn push(&self, repository: &str, tags: &[&str]) {
        for tag in tags {
            self.registry.push(&format!("{repository}:{tag}"), &Manifest::multi_platform(tag));
        }
    }

    /// `HOST` in `text` stands for the registry.
    fn write(&self, name: &str, text: &str) {
        self.folder.write(name, text.replace("HOST", &self.registry.host));
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path(name)).unwrap().replace(&self.registry.host, "HOST")
    }

    fn update(&self, args: &[&str]) -> Cli {
        Cli::new(&["update", "--plain-http", &self.registry.host])
            .args(args)
            .current_dir(&self.folder)
    }
}

/// The digest of what [`Project::push`] pushes under `tag`.
fn digest_of(tag: &str) -> String {
    Manifest::multi_platform(tag).digest()
}

/// A Pod with one container for each of `images`, which may end in a comment.
fn pod_of(images: &[&str]) -> String {
    let container = |(n, image)| format!("  - name: c{n}\n    image: {image}\n");
    let containers: String = images.iter().enumerate().map(container).collect();
    format!("apiVersion: v1\nkind: Pod\nspec:\n  containers:\n{containers}metadata:\n  name: web\n")
}

/// Each image of a JSON report, as its new tag or else its status.
fn outcomes(report: &str) -> Vec<String> {
    let report: Value = serde_json::from_str(report).unwrap_or_else(|_| panic!("{report}"));
    let outcome = |image: &Value| {
        let field = if image["status"] == "UPDATE" { "newTag" } else { "status" };
        image[field].as_str().unwrap().to_owned()
    };
    report["images"].as_array().unwrap().iter().map(outcome).collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
