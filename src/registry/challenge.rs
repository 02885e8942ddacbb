//! `WWW-Authenticate`.

use crate::credentials::Access;

const MAX_HEADER: usize = 4096;

/// How a registry asks a client to authenticate.
#[derive(Clone, Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer(Realm),
}

/// The token service that a bearer challenge names, and what to ask it for.
#[derive(Clone, Debug, PartialEq)]
pub struct Realm {
    pub url: String,
    pub service: Option<String>,
    /// Scopes beyond pulling the repository, such as ECR Public's `aws`.
    pub scopes: Vec<String>,
}

/// The scope that every token request for `access` includes.
pub fn pull_scope(access: &Access) -> String {
    let name = access.endpoint().own_name(access.repository());
    format!("repository:{}:pull", name.split_once('/').map_or(&*name, |(_, path)| path))
}

impl Challenge {
    /// The strongest challenge among `headers`. `own_scope` is the one that is requested anyway.
    pub fn parse<'a>(headers: impl Iterator<Item = &'a str>, own_scope: &str) -> Option<Self> {
        let mut found = None;
        for (scheme, params) in headers.filter(|header| header.len() <= MAX_HEADER).flat_map(split)
        {
            let param = |name: &str| {
                let found = params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
                found.map(|(_, value)| value.clone())
            };
            if scheme.eq_ignore_ascii_case("basic") {
                found = Some(Self::Basic);
            } else if scheme.eq_ignore_ascii_case("bearer")
                && let Some(url) = param("realm")
            {
                let scopes = param("scope").unwrap_or_default();
                let scopes = scopes
                    .split_whitespace()
                    .filter(|scope| *scope != own_scope)
                    .map(str::to_owned);
                return Some(Self::Bearer(Realm {
                    url,
                    service: param("service"),
                    scopes: scopes.collect(),
                }));
            }
        }
        found
    }

    pub fn weight(&self) -> usize {
        let Self::Bearer(realm) = self else { return 0 };
        [&realm.url]
            .into_iter()
            .chain(&realm.service)
            .chain(&realm.scopes)
            .map(|text| 32 + text.len())
            .sum()
    }

    /// What holds for the whole host. One repository's scope must not ride on another's token request.
    pub fn for_host(&self) -> Self {
        let mut challenge = self.clone();
        if let Self::Bearer(realm) = &mut challenge {
            realm.scopes.retain(|scope| !scope.contains(':'));
        }
        challenge
    }
}

/// Each scheme with its parameters. Go's clients read headers that a strict parser refuses, such as
/// `Basic realm=/`, so an unquoted value runs to the next comma or space.
fn split(mut rest: &str) -> Vec<(&str, Vec<(&str, String)>)> {
    const GAPS: [char; 3] = [' ', '\t', ','];
    let mut challenges = Vec::new();
    loop {
        rest = rest.trim_start_matches(GAPS);
        if rest.is_empty() {
            return challenges;
        }
        let (name, after) = rest.split_at(rest.find([' ', '\t', ',', '=']).unwrap_or(rest.len()));
        let Some(after) = after.strip_prefix('=') else {
            challenges.push((name, Vec::new()));
            rest = after;
            continue;
        };
        let value;
        (value, rest) = after.strip_prefix('"').map(unquote).unwrap_or_else(|| {
            let (value, rest) = after.split_at(after.find(GAPS).unwrap_or(after.len()));
            (value.to_owned(), rest)
        });
        if let Some((_, params)) = challenges.last_mut() {
            params.push((name, value));
        }
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(text: &str) -> (String, &str) {
    let (mut value, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next().filter(|c| *c != '"') {
        value.extend(if c == '\\' { chars.next() } else { Some(c) });
    }
    (value, chars.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bearer_wins_and_keeps_only_foreign_scopes() {
        let headers = [
            r#"Basic realm="x""#,
            r#"bearer Realm="https://a.test/t",service=s,scope="repository:a:pull aws""#,
        ];
        let realm = Realm {
            url: "https://a.test/t".into(),
            service: Some("s".into()),
            scopes: vec!["aws".into()],
        };
        assert_eq!(
            Challenge::parse(headers.into_iter(), "repository:a:pull"),
            Some(Challenge::Bearer(realm))
        );
        assert_eq!(Challenge::parse(["Negotiate"].into_iter(), ""), None);
    }

    #[test]
    fn what_is_not_to_the_letter_is_still_read() {
        let parse = |header| Challenge::parse([header].into_iter(), "");
        for header in
            ["Basic realm=/", "BASIC", "Negotiate YII=, basic realm=\"Café", "Basic realm=a b"]
        {
            assert_eq!(parse(header), Some(Challenge::Basic), "{header}");
        }
        let realm = Realm {
            url: "https://a.test/t?b=c".into(),
            service: Some("a:1".into()),
            scopes: vec![],
        };
        for header in [
            "Bearer realm=https://a.test/t?b=c,service=a:1",
            r#"Bearer realm="https://a.test/t?b=c" service="a\:1", error="x, Basic""#,
        ] {
            assert_eq!(parse(header), Some(Challenge::Bearer(realm.clone())), "{header}");
        }
    }
}
