//! Users, tokens and challenges of the scripted registry.

use std::collections::{HashMap, HashSet};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{StatusCode, header::WWW_AUTHENTICATE};
use serde_json::json;

use super::{Kind, Request, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auth {
    /// Everything is public, and credentials are ignored.
    Anonymous,
    Basic,
    /// As on Docker Hub: public repositories need a token too, and a user without access is given
    /// a token that does not work.
    Bearer,
}

pub struct Accounts {
    pub realm: String,
    pub token_lifetime: u64,
    pub passwords: HashMap<String, String>,
    /// Pairs of user and repository.
    pub readers: HashSet<(String, String)>,
    pub public: HashSet<String>,
    pub refresh_tokens: HashMap<String, String>,
    auth: Auth,
    tokens: HashMap<String, Token>,
}

struct Token {
    user: Option<String>,
    /// The one repository that it opens.
    scope: Option<String>,
    expired: bool,
}

enum Proof<'a> {
    None,
    Login { valid: bool },
    Token(Option<&'a Token>),
}

impl Accounts {
    pub fn new(auth: Auth) -> Self {
        Self {
            realm: String::new(),
            token_lifetime: 300,
            passwords: HashMap::new(),
            readers: HashSet::new(),
            public: HashSet::new(),
            refresh_tokens: HashMap::new(),
            auth,
            tokens: HashMap::new(),
        }
    }

    pub fn issue(&mut self, user: Option<&str>, scope: Option<&str>) -> String {
        let token = format!("bearer-{:032x}", fastrand::u128(..));
        let (user, scope) = (user.map(str::to_owned), scope.map(str::to_owned));
        self.tokens.insert(token.clone(), Token { user, scope, expired: false });
        token
    }

    pub fn has_issued(&self, token: &str) -> bool {
        self.tokens.contains_key(token)
    }

    pub fn expire_tokens(&mut self) {
        self.tokens.values_mut().for_each(|token| token.expired = true);
    }

    /// Names the request's user, and answers it unless it may go on to the content.
    pub fn intercept(&mut self, request: &mut Request) -> Option<Response> {
        let (user, proof) = self.identify(request);
        request.user = user;
        let repository = &request.repository;
        let may_read = request.kind == Kind::Ping
            || self.public.contains(repository)
            || request
                .user
                .clone()
                .is_some_and(|u| self.readers.contains(&(u, repository.clone())));

        match (self.auth, request.kind, proof) {
            (Auth::Anonymous, ..) | (_, Kind::Other, _) => None,
            (_, Kind::Token, Proof::None | Proof::Login { valid: true }) => {
                let token = self.issue(request.user.as_deref(), may_read.then_some(repository));
                let field = if request.method == "POST" { "access_token" } else { "token" };
                Some(Json(json!({field: token, "expires_in": self.token_lifetime})).into_response())
            }
            (_, Kind::Token, _) => Some(error(StatusCode::UNAUTHORIZED, "UNAUTHORIZED")),
            (Auth::Basic, _, Proof::None) if self.public.contains(repository) => None,
            (Auth::Basic, _, Proof::Login { valid: true }) => {
                (!may_read).then(|| error(StatusCode::FORBIDDEN, "DENIED"))
            }
            (Auth::Bearer, kind, Proof::Token(Some(token))) if !token.expired => {
                let in_scope = kind == Kind::Ping || token.scope.as_ref() == Some(repository);
                (!(in_scope && may_read)).then(|| self.challenge(request, "insufficient_scope"))
            }
            (_, _, Proof::Token(_)) => Some(self.challenge(request, "invalid_token")),
            _ => Some(self.challenge(request, "")),
        }
    }

    fn identify(&self, request: &Request) -> (Option<String>, Proof<'_>) {
        let login = |user: &str, password: &str| {
            let valid = self.passwords.get(user).is_some_and(|known| known == password);
            (Some(user.to_owned()), Proof::Login { valid })
        };
        let param = |name| request.params.get(name);
        if let Some(token) = param("refresh_token") {
            let user = self.refresh_tokens.get(token);
            return (user.cloned(), Proof::Login { valid: user.is_some() });
        }
        if let (Some(user), Some(password)) = (param("username"), param("password")) {
            return login(user, password);
        }
        match request.header("authorization").and_then(|value| value.split_once(' ')) {
            // What containers/image sends when it has no login.
            Some(("Basic", "Og==")) => (None, Proof::None),
            Some(("Basic", encoded)) => {
                let decoded = String::from_utf8(STANDARD.decode(encoded).unwrap()).unwrap();
                let (user, password) = decoded.split_once(':').unwrap();
                login(user, password)
            }
            Some((_, token)) => {
                let token = self.tokens.get(token);
                (token.and_then(|token| token.user.clone()), Proof::Token(token))
            }
            None => (None, Proof::None),
        }
    }

    fn challenge(&self, request: &Request, problem: &str) -> Response {
        let mut challenge = r#"Basic realm="registry""#.to_owned();
        if self.auth == Auth::Bearer {
            challenge = format!(r#"Bearer realm="{}",service="registry.test""#, self.realm);
            if request.kind != Kind::Ping {
                challenge += &format!(r#",scope="repository:{}:pull""#, request.repository);
            }
            if !problem.is_empty() {
                challenge += &format!(r#",error="{problem}""#);
            }
        }
        let refusal = error(StatusCode::UNAUTHORIZED, "UNAUTHORIZED");
        ([(WWW_AUTHENTICATE, challenge)], refusal).into_response()
    }
}
