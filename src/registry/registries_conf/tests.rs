//! The rules that skopeo cannot show: short names, drop-in files and OpenShift's objects.

use std::fs;

use super::*;
use crate::image::{MirrorSet, OpenShiftConfig, RegistrySources};

fn conf(text: &str) -> Result<RegistriesConf, String> {
    let mut conf = RegistriesConf::default();
    file::add(&mut conf, "registries.conf", text.as_bytes()).map(|()| conf)
}

fn route_of(conf: &RegistriesConf, name: &str, named_by: NamedBy) -> Result<PullRoute, Failure> {
    let repository = &name.parse().unwrap();
    let tls_of = &|_: &str| TlsSettings::default();
    conf.route(Pull { repository, selector: None, named_by, runtime: Runtime::CriO1_34, tls_of })
}

/// The names that are asked for, or else the failure's reason.
fn asked(conf: &RegistriesConf, name: &str, named_by: NamedBy) -> String {
    let written: Repository = name.parse().unwrap();
    let own_name =
        |it: &Arc<Endpoint>| it.own_name(it.qualified.as_ref().unwrap_or(&written)).into();
    match route_of(conf, name, named_by) {
        Ok(route) => route.endpoints.iter().map(own_name).collect::<Vec<String>>().join(" "),
        Err(failure) => failure.reason.as_str().to_owned(),
    }
}

#[test]
fn the_longest_prefix_wins_and_ends_where_a_part_of_the_name_does() {
    let conf = conf(
        "[[registry]]\nprefix = '*.a.test'\n[[registry.mirror]]\nlocation = 'w.test/all'\n\
         [[registry]]\nprefix = 'r.a.test/team'\nlocation = 'm.test/t/'\n\
         [[registry]]\nprefix = 'r.a.test/team'\nlocation = 'second.test'\n\
         [[registry]]\nprefix = 'b.test'\nlocation = 'docker.io'",
    );
    let conf = conf.unwrap();
    for (name, expected) in [
        ("r.a.test/team/app", "m.test/t/app"),
        ("r.a.test/team", "m.test/t"),
        ("r.a.test/teams/app", "w.test/all/teams/app r.a.test/teams/app"),
        ("a.test/app", "a.test/app"),
        ("x.test/r.a.test/app", "x.test/r.a.test/app"),
        ("b.test/library/app", "docker.io/library/app"),
        ("b.test/app", "INVALID_REFERENCE"),
    ] {
        assert_eq!(asked(&conf, name, NamedBy::Tag), expected, "{name}");
    }
}

#[test]
fn a_short_name_goes_to_its_alias_or_else_to_the_search_registries() {
    let several = "unqualified-search-registries = ['a.test', 'docker.io']\n";
    for (text, expected, has_caveat) in [
        (format!("{several}[aliases]\napp = 'q.test/x/y'"), "q.test/x/y", false),
        (
            format!("{several}short-name-mode = 'disabled'"),
            "a.test/app docker.io/library/app",
            false,
        ),
        (format!("{several}short-name-mode = 'enforcing'"), "INVALID_REFERENCE", false),
        (several.to_owned(), "a.test/app docker.io/library/app", true),
        ("[registries.search]\nregistries = ['a.test']".to_owned(), "a.test/app", false),
        ("[aliases]\n'library/app' = 'q.test/x'".to_owned(), "INVALID_REFERENCE", false),
    ] {
        let conf = conf(&text).unwrap();
        assert_eq!(asked(&conf, "app", NamedBy::Tag), expected, "{text}");
        let caveat = route_of(&conf, "app", NamedBy::Tag).ok().and_then(|route| route.caveat);
        assert_eq!(caveat.is_some(), has_caveat, "{text}");
        assert_eq!(asked(&conf, "docker.io/app", NamedBy::Tag), "docker.io/library/app");
    }
}

#[test]
fn drop_in_files_replace_entries_in_order_of_name() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("registries.conf.d")).unwrap();
    let entry = |to: &str| format!("[[registry]]\r\nprefix = 'r.test'\r\nlocation = '{to}'\r\n");
    for (name, text) in [
        ("registries.conf", format!("\u{feff}{}[aliases]\napp = 'q.test/app'", entry("a.test"))),
        ("registries.conf.d/20.conf", entry("c.test") + "[aliases]\napp = ''"),
        (
            "registries.conf.d/10.conf",
            "unqualified-search-registries = ['s.test']\n".to_owned() + &entry("b.test"),
        ),
        ("registries.conf.d/30.conf.bak", "not TOML".to_owned()),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let conf = load(&dir.path().join("registries.conf")).unwrap();
    assert_eq!(asked(&conf, "r.test/app", NamedBy::Tag), "c.test/app");
    assert_eq!(asked(&conf, "app", NamedBy::Tag), "s.test/app");
    assert_eq!(load(dir.path()).unwrap(), conf);
    assert!(load(&dir.path().join("absent.conf")).unwrap_err().contains("absent.conf"));
}

#[test]
fn what_cri_o_refuses_is_an_error_and_what_it_skips_is_named() {
    let entry = "[[registry]]\nlocation = 'r.test'\n";
    for (text, expected) in [
        ("[[registry]]\nprefix = 'r.test'".to_owned(), "has no location"),
        ("[[registry]]\nlocation = 'https://u:hunter2@r.test'".to_owned(), "has a scheme"),
        ("[[registry]]\nprefix = '*.test/a'".to_owned(), "after its wildcard"),
        (format!("{entry}blocked = 'yes'"), "line 3"),
        (format!("{entry}{entry}blocked = true"), "disagree"),
        (
            format!("{entry}[[registry.mirror]]\nlocation = 'm.test'\npull-from-mirror = 'tag'"),
            "not all",
        ),
        ("unqualified-search-registries = ['r.test/team']".to_owned(), "not a host"),
        ("[aliases]\napp = 'team/app'".to_owned(), "the alias"),
    ] {
        let error = conf(&text).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
    let text = format!(
        "credential-helpers = ['a']\n{entry}[[registry.mirror]]\nlocation = 'm.test'\nx = 1"
    );
    let unfollowed = conf(&text).unwrap().unfollowed.join("\n");
    assert!(unfollowed.contains("\"credential-helpers\"") && unfollowed.contains("\"x\""));
}

#[test]
fn keys_match_in_any_case_and_a_default_is_no_warning() {
    let text = "credential-helpers = ['containers-auth.json']\n[[Registry]]\nLocation = 'r.test'\nBlocked = true";
    let conf = conf(text).unwrap();
    assert_eq!(asked(&conf, "r.test/app", NamedBy::Tag), "IMAGE_BLOCKED");
    assert!(conf.unfollowed.is_empty());
}

fn set(source: &str, mirrors: &str, policy: &str) -> MirrorSet {
    let mirrors = mirrors.split(' ').map(String::from).collect();
    MirrorSet { source: source.into(), mirrors, mirror_source_policy: policy.into() }
}

#[test]
fn mirror_sets_merge_into_one_order_and_narrower_scopes_inherit_them() {
    let conf = RegistriesConf::from(&OpenShiftConfig {
        digest_mirrors: vec![
            set("r.test", "c.test b.test", ""),
            set("r.test", "b.test a.test", ""),
            set("loop.test", "b.test a.test", ""),
            set("loop.test", "a.test b.test", "NeverContactSource"),
            set("self.test", "self.test", "NeverContactSource"),
            set("no.test", "m.test", ""),
        ],
        tag_mirrors: vec![set("r.test", "t.test", "")],
        registry_sources: RegistrySources {
            insecure_registries: vec!["r.test/old".into()],
            blocked_registries: vec!["no.test".into(), "*.bad.test".into()],
            ..RegistrySources::default()
        },
    });
    for (name, named_by, expected) in [
        ("r.test/x", NamedBy::Digest, "c.test/x b.test/x a.test/x r.test/x"),
        ("r.test/old/x", NamedBy::Tag, "t.test/old/x r.test/old/x"),
        ("loop.test/x", NamedBy::Digest, "a.test/x b.test/x"),
        ("loop.test/x", NamedBy::Tag, "IMAGE_BLOCKED"),
        ("self.test/x", NamedBy::Tag, "self.test/x"),
        ("no.test/x", NamedBy::Digest, "IMAGE_BLOCKED"),
        ("a.bad.test:5000/x", NamedBy::Tag, "IMAGE_BLOCKED"),
    ] {
        assert_eq!(asked(&conf, name, named_by), expected, "{name}");
    }
    let old = route_of(&conf, "r.test/old/x", NamedBy::Tag).unwrap();
    assert_eq!(Vec::from_iter(old.endpoints.iter().map(|it| it.may_lack_tls)), [false, true]);
    assert!(old.changes_when_pinned);
}

#[test]
fn allowed_registries_refuse_every_other() {
    let registry_sources =
        RegistrySources { allowed_registries: vec!["docker.io".into()], ..Default::default() };
    let conf = RegistriesConf::from(&OpenShiftConfig { registry_sources, ..Default::default() });
    assert_eq!(asked(&conf, "app", NamedBy::Tag), "docker.io/library/app");
    assert_eq!(asked(&conf, "r.test/app", NamedBy::Tag), "IMAGE_BLOCKED");
}
