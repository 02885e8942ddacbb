//! Finds the programs that `scripts/tools` installs.
//!
//! A test whose program is missing returns early, and is named in the file that
//! `IMGMETA_SKIPPED_LOG` points to. With `IMGMETA_REQUIRE_TOOLS=1` it fails instead.

use std::{
    env,
    fs::OpenOptions,
    io::Write,
    path::{Path, PathBuf},
    thread,
};

/// The path of `program`, or `None` once the current test has been recorded as skipped.
pub fn find(program: &str) -> Option<PathBuf> {
    let installed = env::var_os("IMGMETA_TOOLS_DIR")
        .map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools"), PathBuf::from);
    let found = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain([installed.join("bin")])
        .map(|folder| folder.join(program))
        .find(|path| path.is_file());
    if found.is_none() {
        skip(program);
    }
    found
}

fn skip(program: &str) {
    let required = env::var("IMGMETA_REQUIRE_TOOLS").is_ok_and(|value| value == "1");
    assert!(!required, "{program} is not installed; run scripts/tools {program}");

    let thread = thread::current();
    let test = thread.name().unwrap_or("a test");
    let line = format!("{}::{test} (needs {program})\n", env!("CARGO_CRATE_NAME"));
    eprint!("skipped {line}");
    if let Some(path) = env::var_os("IMGMETA_SKIPPED_LOG") {
        let mut log = OpenOptions::new().create(true).append(true).open(path).unwrap();
        log.write_all(line.as_bytes()).unwrap();
    }
}

/// The binary under test. `IMGMETA_TEST_BINARY` names another build, such as a released one.
pub fn imgmeta() -> PathBuf {
    env::var_os("IMGMETA_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_imgmeta").into()).into()
}
