//! `WWW-Authenticate`.

const MAX_HEADER: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer(Realm),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Realm {
    pub url: String,
    pub service: Option<String>,
    /// Scopes beyond pulling the repository, such as ECR Public's `aws`.
    pub scopes: Vec<String>,
}

impl Challenge {
    /// The strongest challenge among `headers`. `own_scope` is the one that is requested anyway.
    pub fn parse<'a>(headers: impl Iterator<Item = &'a str>, own_scope: &str) -> Option<Self> {
        let mut found = None;
        let challenges = headers.filter(|header| header.len() <= MAX_HEADER).flat_map(|header| {
            // Keep what parsed before a fault: servers append all sorts of things.
            http_auth::ChallengeParser::new(header).map_while(Result::ok)
        });
        for challenge in challenges {
            let param = |name: &str| {
                let mut params = challenge.params.iter();
                params
                    .find(|(key, _)| key.eq_ignore_ascii_case(name))
                    .map(|(_, value)| value.to_unescaped())
            };
            if challenge.scheme.eq_ignore_ascii_case("basic") {
                found = Some(Self::Basic);
            } else if challenge.scheme.eq_ignore_ascii_case("bearer")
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
}
