//! Bad settings, gathered so that all are reported together.

use std::{fs, path::Path};

/// Every bad setting found so far, so that one start reports them all.
#[derive(Default)]
pub struct Problems(pub Vec<String>);

impl Problems {
    pub fn note<T>(&mut self, flag: &str, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|error| self.0.push(format!("{flag}: {}", error.to_string()))).ok()
    }

    pub fn read(&mut self, flag: &str, path: &Path) -> Option<Vec<u8>> {
        self.note(&format!("{flag} {}", path.display()), fs::read(path))
    }
}
