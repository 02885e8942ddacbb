//! `Link` headers, by which registries page their lists.

use std::collections::HashSet;

use url::Url;

use super::{Error, call::Reply, limits, transport::host_of};
use crate::support::Key;

/// The target of the link with `rel="next"`, or else of one that states no relation, which crane
/// follows too. Some registries leave out the angle brackets.
pub fn next_link(mut header: &str) -> Option<&str> {
    let mut unrelated = None;
    loop {
        header = header.trim_start_matches([' ', '\t', ',']);
        if header.is_empty() {
            return unrelated;
        }
        let (target, rest) = match header.strip_prefix('<') {
            Some(bracketed) => bracketed.split_once('>').unwrap_or((bracketed, "")),
            None => header.split_at(header.find(';').unwrap_or(header.len())),
        };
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
            .flat_map(|(_, value)| value.trim().trim_matches(['"', '\'']).split_whitespace())
            .peekable();
        if relations.peek().is_none() {
            unrelated = unrelated.or(Some(target.trim()));
        } else if relations.any(|relation| relation.eq_ignore_ascii_case("next")) {
            return Some(target.trim());
        }
        header = others;
    }
}

/// Follows next-page links in one repository, and notices when they lead nowhere.
pub struct Pager {
    first: Url,
    visited: HashSet<Key>,
}

impl Pager {
    pub fn new(first: &Url) -> Self {
        Self {
            first: first.clone(),
            visited: HashSet::from([Key::of(&[first.as_str().as_bytes()])]),
        }
    }

    /// A link gives its query alone. Behind a proxy, its host and path are often the backend's,
    /// and the same path in front may be another repository.
    pub fn next(&mut self, reply: &Reply) -> Result<Option<Url>, Error> {
        let links = reply.headers.get_all(http::header::LINK).into_iter();
        let links: Vec<_> = links.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        let links = links.join(", ");
        let Some(link) = next_link(&links) else { return Ok(None) };
        let query = link.split('#').next().and_then(|link| link.split_once('?'));
        let (_, query) = query.ok_or_else(|| self.fault("sent a next-page link with no query"))?;
        let mut url = self.first.clone();
        url.set_query(Some(query));
        let origin_in = |url: &Url| {
            url.query_pairs().find(|(name, _)| name == "ns").map(|(_, value)| value.into_owned())
        };
        if let (Some(origin), None) = (origin_in(&self.first), origin_in(&url)) {
            url.query_pairs_mut().append_pair("ns", &origin);
        }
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
        Error::Protocol { host: host_of(&self.first), fault }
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
        assert_eq!(next_link(r#"/a?p=1; rel="prev", /b?p=3 ; rel="next""#), Some("/b?p=3"));
        assert_eq!(next_link("<a>, <b>; rel=next"), Some("b"));
        assert_eq!(next_link("<a>; rel=prev, <b>"), Some("b"));
    }
}
