//! `Link` headers, by which registries page their lists.

use std::collections::HashSet;

use url::Url;

use super::{Error, exchange::Reply, limits, transport::host_of};
use crate::support::Key;

/// The target of the link with `rel="next"`.
pub fn next_link(mut header: &str) -> Option<&str> {
    loop {
        let (target, rest) = header.split_once('<')?.1.split_once('>')?;
        let (mut is_quoted, mut is_escaped) = (false, false);
        let mut unquoted = |c: char, separator: char| {
            is_quoted ^= c == '"' && !is_escaped;
            is_escaped = is_quoted && c == '\\' && !is_escaped;
            c == separator && !is_quoted
        };
        let (params, others) = rest.split_at(rest.find(|c| unquoted(c, ',')).unwrap_or(rest.len()));
        let relations =
            params.split(|c| unquoted(c, ';')).filter_map(|param| param.split_once('='));
        let mut relations = relations
            .filter(|(name, _)| name.trim().eq_ignore_ascii_case("rel"))
            .flat_map(|(_, value)| value.trim().trim_matches('"').split_whitespace());
        if relations.any(|relation| relation.eq_ignore_ascii_case("next")) {
            return Some(target);
        }
        header = others;
    }
}

/// Follows next-page links on one registry, and notices when they lead nowhere.
pub struct Pager {
    registry: Url,
    visited: HashSet<Key>,
}

impl Pager {
    pub fn new(first: &Url) -> Self {
        Self {
            registry: first.clone(),
            visited: HashSet::from([Key::of(&[first.as_str().as_bytes()])]),
        }
    }

    pub fn next(&mut self, reply: &Reply) -> Result<Option<Url>, Error> {
        let links = reply.headers.get_all(http::header::LINK).into_iter();
        let links: Vec<_> = links.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        let Some(link) = links.iter().find_map(|header| next_link(header)) else { return Ok(None) };
        let target = reply
            .url
            .join(link)
            .map_err(|_| self.fault("sent a next-page link that is not a URL"))?;
        // The request carries the credential, so it always goes to the registry itself, whatever
        // scheme the link has. A link on a host that the registry redirected to gives only its query.
        let mut url = self.registry.clone();
        if host_of(&target) == host_of(&self.registry) {
            url.set_path(target.path());
        } else if host_of(&target) != host_of(&reply.url) {
            let (registry, target) = (host_of(&self.registry), host_of(&target));
            return Err(Error::NotAllowed(format!(
                "{registry} named a next page on another host, {target}"
            )));
        }
        url.set_query(target.query());
        self.visit(url).map(Some)
    }

    pub fn visit(&mut self, url: Url) -> Result<Url, Error> {
        if !self.visited.insert(Key::of(&[url.as_str().as_bytes()])) {
            return Err(self.looped());
        }
        if self.visited.len() > limits::PAGES {
            return Err(limits::exceeded("the number of pages", limits::PAGES));
        }
        Ok(url)
    }

    pub fn looped(&self) -> Error {
        self.fault("pages its list in a loop")
    }

    pub fn fault(&self, fault: &'static str) -> Error {
        Error::Protocol { host: host_of(&self.registry), fault }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_link_is_found_among_others() {
        assert_eq!(
            next_link(r#"</v2/a/tags/list?last=b&n=2>; rel="next""#),
            Some("/v2/a/tags/list?last=b&n=2")
        );
        assert_eq!(
            next_link(r#"<a,b>; title="x, <y>; rel=next"; rel=prev, <c>; REL="last next""#),
            Some("c")
        );
        assert_eq!(next_link(r#"<a>; rel="prev""#), None);
    }
}
