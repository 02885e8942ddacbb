//! The files under the paths that were named: finding, reading and replacing them.

use std::{
    collections::HashSet,
    env, fs,
    io::{self, Write},
    os::unix::fs::{MetadataExt, fchown},
    path::{Component, Path, PathBuf},
};

use bytesize::ByteSize;
use serde::Serialize;
use tempfile::NamedTempFile;

use super::yaml::TEMPLATE;
use crate::cli::Error;

const MAX_FILE_BYTES: u64 = 16 << 20;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// A file as it was read.
pub struct SourceFile {
    /// With no link in it.
    pub path: PathBuf,
    /// From the working folder, where it is within that.
    pub name: String,
    pub text: String,
    /// It was named itself, and not found in a folder.
    pub is_named: bool,
}

/// A file that was not searched, and why.
#[derive(Serialize)]
pub struct SkippedFile {
    pub file: String,
    pub message: String,
}

/// Every file under some paths, each once and in order of name.
#[derive(Default)]
pub struct FileTree {
    pub files: Vec<SourceFile>,
    pub skipped: Vec<SkippedFile>,
    working_folder: PathBuf,
    /// The folders that a link may lead into.
    roots: Vec<PathBuf>,
    /// What `--skip` names.
    unwanted: Vec<PathBuf>,
    seen: HashSet<PathBuf>,
}

impl FileTree {
    pub fn read(paths: &[PathBuf], skip: &[PathBuf]) -> Result<Self, Error> {
        let working_folder = env::current_dir()?.canonicalize()?;
        let mut tree = Self { working_folder, ..Self::default() };
        for path in skip {
            let unknown =
                |error: io::Error| Error::Usage(format!("--skip {}: {error}", path.display()));
            tree.unwanted.push(path.canonicalize().map_err(unknown)?);
        }
        let mut named = Vec::new();
        for path in paths {
            let unreadable =
                |error: io::Error| Error::Usage(format!("{}: {error}", path.display()));
            // A shell's `*` names links too, so one that is named must stay within its own folder.
            let is_link = fs::symlink_metadata(path).map_err(unreadable)?.is_symlink();
            let (root, path) = match (path.parent(), path.file_name()) {
                (Some(parent), Some(name)) if is_link => {
                    let parent = Path::new(".").join(parent).canonicalize().map_err(unreadable)?;
                    (parent.clone(), parent.join(name))
                }
                _ => {
                    let path = path.canonicalize().map_err(unreadable)?;
                    (path.clone(), path)
                }
            };
            tree.roots.push(root);
            named.push(path);
        }
        named.iter().for_each(|path| tree.visit(path, true));
        Ok(tree)
    }

    fn visit(&mut self, path: &Path, is_named: bool) {
        if let Err(error) = self.try_visit(path, is_named) {
            self.skipped.push(SkippedFile { file: self.name_of(path), message: error.to_string() });
        }
    }

    fn try_visit(&mut self, path: &Path, is_named: bool) -> io::Result<()> {
        let is_folder = path.is_dir();
        if !is_named && !is_folder && !is_document(path) {
            return Ok(());
        }
        let path = path.canonicalize()?;
        if !self.roots.iter().any(|root| path.starts_with(root)) {
            return Err(io::Error::other(
                "it is a link that leads out of the paths that were named",
            ));
        }
        if self.unwanted.iter().any(|one| path.starts_with(one)) || !self.seen.insert(path.clone())
        {
            return Ok(());
        }
        if !is_folder {
            let text = read_text(&path)?;
            self.files.push(SourceFile { name: self.name_of(&path), path, text, is_named });
            return Ok(());
        }
        let mut entries = fs::read_dir(&path)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let name = entry.file_name();
            // Hidden ones are editors' locks, macOS's resource forks and .git.
            if !name.as_encoded_bytes().starts_with(b".") && name != "node_modules" {
                self.visit(&entry.path(), false);
            }
        }
        Ok(())
    }

    fn name_of(&self, path: &Path) -> String {
        path.strip_prefix(&self.working_folder).unwrap_or(path).display().to_string()
    }
}

impl SourceFile {
    /// Puts `text` in its place at once, so that no reader and no crash finds half of it.
    pub fn replace(&self, text: &str) -> io::Result<()> {
        let metadata = fs::symlink_metadata(&self.path)?;
        let is_unchanged = metadata.is_file()
            && self.path.canonicalize()? == self.path
            && fs::read(&self.path)? == self.text.as_bytes();
        if !is_unchanged {
            return Err(io::Error::other("it has changed since it was read"));
        }
        if metadata.permissions().readonly() {
            return Err(io::Error::other("it is read-only"));
        }
        let mut new = NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new("/")))?;
        new.write_all(text.as_bytes())?;
        // Only root may give a file away, and only root would otherwise take one.
        _ = fchown(new.as_file(), Some(metadata.uid()), Some(metadata.gid()));
        new.as_file().set_permissions(metadata.permissions())?;
        new.as_file().sync_all()?;
        new.persist(&self.path)?;
        Ok(())
    }

    /// Whether it is JSON that nothing marks as a chart's values.
    pub fn is_incidental_json(&self) -> bool {
        let is_json = self.path.extension().is_some_and(|own| own.eq_ignore_ascii_case("json"));
        is_json && !self.is_named && !self.name.contains("values")
    }

    /// Its name in a patch, which `git apply` wants relative.
    pub fn patch_name(&self) -> String {
        let parts = Path::new(&self.name).components().filter(|part| *part != Component::RootDir);
        parts.collect::<PathBuf>().display().to_string()
    }
}

fn is_document(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
        || path.ends_with("Kustomization")
}

fn read_text(path: &Path) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is no regular file"));
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {}", ByteSize(MAX_FILE_BYTES))));
    }
    let text = String::from_utf8(fs::read(path)?).map_err(|error| {
        io::Error::other(match error.as_bytes() {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "it is UTF-16; save it as UTF-8",
            _ => "it is not UTF-8; save it as that",
        })
    })?;
    let is_chart_templates = |folder: &Path| {
        folder.ends_with("templates") && folder.with_file_name("Chart.yaml").is_file()
    };
    if text.contains("{{") && path.ancestors().any(is_chart_templates) {
        return Err(io::Error::other(TEMPLATE));
    }
    Ok(text)
}
