//! Every tag of a repository, or an error: never a list that is silently short.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytesize::ByteSize;
use url::Url;

use super::{
    Error,
    body::Body,
    call::{RegistryRequest, Reply},
    limits,
    link::Pager,
    request::Requester,
};
use crate::{
    image::{Tags, is_tag},
    support::{
        Key,
        go_json::{self, Anything, Present, Raw, Text, go_structs},
    },
};

/// Tried in order while the registry rejects them. ECR takes at most 1,000, and others 100.
const PAGE_SIZES: [usize; 2] = [1000, 100];
/// Registries cap pages at multiples of this, whatever was asked for.
const ROUND_PAGE: usize = 50;
const MAX_EMPTY_PAGES: usize = 100;

/// How many tags a listing has read so far.
pub type Progress = Arc<AtomicUsize>;

/// Reads the tag list of one repository.
pub struct TagLister<'a> {
    requester: &'a Requester,
    progress: Option<&'a Progress>,
}

/// The tags read so far.
struct Listing {
    /// One tag a line, so that there is no string for each.
    lines: Body,
    count: usize,
    page_hashes: HashSet<Key>,
    /// How many pages in a row have been empty.
    empty_pages: usize,
}

/// What one page added to a listing.
struct Added {
    count: usize,
    /// The same tags as an earlier page.
    is_repeat: bool,
}

go_structs! {
    pub struct TagPage<'a> {
        "name" => name: Present<Anything>,
        "tags" => tags: Present<Raw<'a>>,
    }
}

impl<'a> TagLister<'a> {
    pub fn new(requester: &'a Requester, progress: Option<&'a Progress>) -> Self {
        Self { requester, progress }
    }

    pub async fn list(&self) -> Result<Tags, Error> {
        let (size, mut reply) = self.first_page().await?;
        let mut pager = Pager::new(&self.url(size, None)?);
        let mut listing = self.empty_listing();
        let mut previous_count = 0;
        let mut has_links = false;
        // Whether this page was asked for by `last`, on the guess that the one before was cut short.
        let mut is_guess = false;
        loop {
            let page = listing.add(&reply, &pager).await?;
            if let Some(progress) = self.progress {
                progress.store(listing.count, Ordering::Relaxed);
            }
            if page.is_repeat && is_guess {
                break;
            }
            if page.is_repeat || listing.empty_pages > MAX_EMPTY_PAGES {
                return Err(pager.looped());
            }
            let looks_full = page.count > 0
                && size.is_none_or(|size| page.count <= size)
                && (page.count.is_multiple_of(ROUND_PAGE) || page.count == previous_count);
            let link = pager.next(&reply)?;
            drop(reply);
            previous_count = page.count;
            has_links |= link.is_some();
            is_guess = link.is_none();
            let url = match link {
                Some(url) => url,
                None if looks_full => pager.visit(self.url(size, listing.last_tag())?)?,
                None => return listing.sorted().await,
            };
            reply = match self.page(url).await {
                Err(error) if is_guess && error.is_objection() => break,
                result => result?,
            };
        }
        // It ignores or rejects `last`, as ECR does. That is harmless unless it may have held tags back.
        if !has_links && size == Some(previous_count) && self.cuts_silently().await? {
            return Err(pager.fault("cut the tag list short and gives no way to the next page"));
        }
        listing.sorted().await
    }

    /// Also gives the page size that the registry took, if it took any.
    async fn first_page(&self) -> Result<(Option<usize>, Reply), Error> {
        for size in PAGE_SIZES {
            match self.page(self.url(Some(size), None)?).await {
                Err(error) if error.is_objection() => {}
                result => return Ok((Some(size), result?)),
            }
        }
        Ok((None, self.page(self.url(None, None)?).await?))
    }

    /// Whether, asked for one tag, it gives one and no link to the rest.
    async fn cuts_silently(&self) -> Result<bool, Error> {
        let url = self.url(Some(1), None)?;
        let mut pager = Pager::new(&url);
        let reply = self.page(url).await?;
        let page = self.empty_listing().add(&reply, &pager).await?;
        Ok(page.count <= 1 && pager.next(&reply)?.is_none())
    }

    async fn page(&self, url: Url) -> Result<Reply, Error> {
        self.requester.send(RegistryRequest::get(url, limits::TAG_PAGE)).await?.unless_web_page()
    }

    fn url(&self, size: Option<usize>, last: Option<&str>) -> Result<Url, Error> {
        let mut url = self.requester.exchange().repository_url("tags/list")?;
        if let Some(size) = size {
            url.query_pairs_mut().append_pair("n", &size.to_string());
        }
        if let Some(last) = last {
            url.query_pairs_mut().append_pair("last", last);
        }
        Ok(url)
    }

    fn empty_listing(&self) -> Listing {
        let lines = self.requester.exchange().empty_body(limits::TAG_LINES);
        Listing { lines, count: 0, page_hashes: HashSet::new(), empty_pages: 0 }
    }
}

impl Listing {
    async fn add(&mut self, reply: &Reply, pager: &Pager) -> Result<Added, Error> {
        let start = self.lines.len();
        let write = |lines: &mut Vec<u8>| append_tags(&reply.body, lines);
        let count = self.lines.append_with(reply.body.len(), write).await?;
        let count = count.ok_or_else(|| pager.fault("sent a tag list that cannot be read"))?;
        self.count += count;
        if self.count > limits::TAGS {
            return Err(limits::exceeded("the number of tags", limits::TAGS));
        }
        if self.lines.len() > limits::TAG_BYTES {
            return Err(limits::exceeded("the tag list", ByteSize(limits::TAG_BYTES as u64)));
        }
        self.empty_pages = if count == 0 { self.empty_pages + 1 } else { 0 };
        let is_repeat = count > 0 && !self.page_hashes.insert(Key::of(&[&self.lines[start..]]));
        Ok(Added { count, is_repeat })
    }

    fn last_tag(&self) -> Option<&str> {
        let line = self.lines.strip_suffix(b"\n")?.rsplit(|byte| *byte == b'\n').next()?;
        str::from_utf8(line).ok()
    }

    async fn sorted(mut self) -> Result<Tags, Error> {
        self.lines.reserve_beside(self.lines.len() + self.count * size_of::<&str>()).await?;
        Ok(Tags::from_lines(&String::from_utf8_lossy(&self.lines)))
    }
}

/// Appends each tag of `page` as a line, but for what no image reference could hold. Gives how
/// many entries the page has, or `None` if it is no tag list.
fn append_tags(page: &[u8], lines: &mut Vec<u8>) -> Option<usize> {
    let page: TagPage = go_json::from_slice(page).ok()?;
    if page.name.0.is_none() && page.tags.0.is_none() {
        return None;
    }
    let mut count = 0;
    let append = |tag: Text| {
        count += 1;
        if is_tag(&tag) {
            lines.extend_from_slice(tag.as_bytes());
            lines.push(b'\n');
        }
        Ok(())
    };
    page.tags.0.unwrap_or_default().for_each(append).ok()?;
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::{
        RetryPolicy,
        for_tests::{Fixture, respond},
    };

    #[test]
    fn a_page_is_an_object_with_a_name_or_a_list_of_strings() {
        let mut lines = Vec::new();
        assert_eq!(append_tags(br#"{"Tags":["a","not a tag","\u0062"]}"#, &mut lines), Some(3));
        assert_eq!(append_tags(br#"{"name":"app"}"#, &mut lines), Some(0));
        assert_eq!(append_tags(br#"{"tags":null}"#, &mut lines), Some(0));
        assert_eq!(lines, b"a\nb\n");
        for page in ["{}", "null", r#"{"tags":"a"}"#, r#"{"tags":[1]}"#, r#"{"tags":["a""#] {
            assert_eq!(append_tags(page.as_bytes(), &mut lines), None, "{page}");
        }
    }

    #[tokio::test]
    async fn a_full_page_without_a_link_is_followed_from_its_last_tag() {
        let first: Vec<_> = (0..ROUND_PAGE).map(|number| format!("v{number}")).collect();
        let first = serde_json::json!({ "tags": first }).to_string();
        let fixture = Fixture::new(move |request| match request.url().query() {
            Some("n=1000") => respond(400, &[], ""),
            Some("n=100") => respond(200, &[], &first),
            Some("n=100&last=v49") => respond(200, &[], r#"{"tags":["w"]}"#),
            _ => respond(404, &[], ""),
        })
        .await;
        let requester = fixture.requester(RetryPolicy::Never);
        let progress = Progress::default();
        TagLister::new(&requester, Some(&progress)).list().await.unwrap();
        assert_eq!(progress.load(Ordering::Relaxed), ROUND_PAGE + 1);
    }
}
