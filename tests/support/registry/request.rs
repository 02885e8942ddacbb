//! A request as the scripted registry logs it.

use std::{collections::BTreeMap, fmt};

use http::{HeaderMap, Method, request::Parts};
use url::form_urlencoded;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ping,
    Token,
    Manifest,
    Blob,
    Tags,
    Referrers,
    Other,
}

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub kind: Kind,
    pub path: String,
    /// The query's fields, and those of a posted form. A repeated one is joined by spaces.
    pub params: BTreeMap<String, String>,
    pub headers: HeaderMap,
    /// From the path or, for a token, from the scope. Empty if there is none.
    pub repository: String,
    /// The tag or digest at the end of the path.
    pub reference: String,
    /// Whose password or token came with the request, valid or not.
    pub user: Option<String>,
    /// The status of the normal response, whatever a hook made of it.
    pub status: u16,
}

impl Request {
    pub(super) fn parse(parts: Parts, form: &[u8]) -> Self {
        let query = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let mut params = BTreeMap::new();
        for (name, value) in query.into_owned().chain(form_urlencoded::parse(form).into_owned()) {
            let repeated = |earlier: &mut String| *earlier = format!("{earlier} {value}");
            params.entry(name).and_modify(repeated).or_insert(value.clone());
        }
        let path = parts.uri.path();
        let (kind, repository, reference) = match path {
            "/v2/" => (Kind::Ping, "", ""),
            "/token" => {
                let repository = params.get("scope").and_then(|scope| scope.split(':').nth(1));
                (Kind::Token, repository.unwrap_or_default(), "")
            }
            _ => route(path).unwrap_or((Kind::Other, "", "")),
        };
        Self {
            method: parts.method,
            kind,
            path: path.into(),
            repository: repository.into(),
            reference: reference.into(),
            params,
            headers: parts.headers,
            user: None,
            status: 0,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn is_from(&self, user: &str) -> bool {
        self.user.as_deref() == Some(user)
    }

    /// A successful manifest GET, which is what registries meter.
    pub fn is_pull(&self) -> bool {
        self.kind == Kind::Manifest && self.method == Method::GET && self.status == 200
    }

    pub fn is_head(&self) -> bool {
        self.method == Method::HEAD
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_deref().unwrap_or("anonymous");
        write!(f, "{} {} {:?} by {user}: {}", self.method, self.path, self.params, self.status)
    }
}

fn route(path: &str) -> Option<(Kind, &str, &str)> {
    let (rest, reference) = path.strip_prefix("/v2/")?.rsplit_once('/')?;
    let (repository, collection) = rest.rsplit_once('/')?;
    let kind = match collection {
        "manifests" => Kind::Manifest,
        "blobs" => Kind::Blob,
        "tags" => Kind::Tags,
        "referrers" => Kind::Referrers,
        _ => return None,
    };
    Some((kind, repository, reference))
}
