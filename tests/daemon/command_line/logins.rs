//! The user's own logins are found where crane finds them.

use crate::support::*;

/// By precedence.
const FILES: [&str; 4] = [
    ".docker/config.json",
    "named.json",
    "run/containers/auth.json",
    ".config/containers/auth.json",
];

fn at_home(cli: Cli, home: &Folder) -> Cli {
    let cli = cli.env("HOME", home.root()).env("XDG_RUNTIME_DIR", &home.path("run"));
    cli.env("REGISTRY_AUTH_FILE", &home.path("named.json"))
}

#[tokio::test]
async fn only_the_first_file_that_exists_is_read_as_in_crane() {
    let Some(crane) = tools::find("crane") else { return };
    let registry = Registry::start(Auth::Bearer);
    let image = registry.push_for(&["alice"], "app:v1", &Manifest::image("/app"));
    for first in 0..FILES.len() {
        for (user, others, is_read) in [("alice", "bob", true), ("bob", "alice", false)] {
            let home = Folder::new();
            home.write(FILES[first], registry.docker_config(user));
            for file in &FILES[first + 1..] {
                home.write(file, registry.docker_config(others));
            }
            let mut programs = vec![Cli::new(&[])];
            // crane 0.21.6 does not yet know the last file.
            if first + 1 < FILES.len() {
                programs.push(Cli::program(&crane));
            }
            for program in programs {
                let output = at_home(program, &home).args(&["digest", &image]).run().await;
                assert_eq!(output.code == Some(0), is_read, "{}: {output:?}", FILES[first]);
            }
        }
    }
}

#[tokio::test]
async fn a_config_of_white_space_is_no_config() {
    let (registry, folder) = (Registry::start(Auth::Anonymous), Folder::new());
    let image = registry.push("app:v1", &Manifest::image("/app"));
    Cli::new(&["digest", &image]).logged_in(" \r\n").stdout().await;
    let file = folder.write("config.json", "\n");
    Cli::new(&["digest", &image, "--docker-config", &file]).stdout().await;
}
