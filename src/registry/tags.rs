//! Every tag of a repository, or an error: never a list that is silently short.

use std::{
    borrow::Cow,
    collections::HashSet,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use serde::{Deserializer, de};
use serde_json::value::RawValue;
use url::Url;

use super::{
    Error, Session,
    call::{Call, Reply},
    limits,
    link::Pager,
};
use crate::{
    image::{Tags, is_tag},
    support::{Key, json::Object},
    sync::budget::Reservation,
};

/// Tried in turn while the registry rejects them. ECR takes at most 1,000, and others 100.
const PAGE_SIZES: [Option<usize>; 3] = [Some(1000), Some(100), None];
/// Registries cap pages at multiples of this, whatever was asked for.
const ROUND_PAGE: usize = 50;
const MAX_EMPTY_PAGES: usize = 100;

/// How many tags a listing has read so far.
pub type Progress = Arc<AtomicUsize>;

struct Listing {
    lines: String,
    count: usize,
    pages: HashSet<Key>,
    empty_pages: usize,
    reservation: Reservation,
}

struct Page {
    count: usize,
    /// The same tags as an earlier page.
    is_repeat: bool,
}

impl Session {
    pub(super) async fn tags(&self, progress: Option<&Progress>) -> Result<Tags, Error> {
        let (size, mut reply) = self.first_page().await?;
        let mut pager = Pager::new(&self.tags_url(size, None)?);
        let mut listing = Listing::new(self.account());
        let (mut previous_count, mut is_probe, mut has_links) = (0, false, false);
        loop {
            let page = listing.add(&reply, &pager).await?;
            progress.inspect(|progress| progress.store(listing.count, Ordering::Relaxed));
            if page.is_repeat && is_probe {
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
            (previous_count, is_probe) = (page.count, link.is_none());
            has_links |= link.is_some();
            let url = match link {
                Some(url) => url,
                None if looks_full => {
                    pager.visit(self.tags_url(size, listing.lines.lines().next_back())?)?
                }
                None => return listing.sorted().await,
            };
            reply = match self.page(url).await {
                Err(error) if is_probe && error.is_objection() => break,
                result => result?,
            };
        }
        // It ignores or rejects `last`, as ECR does. That is harmless unless it may have held tags back.
        if !has_links && size == Some(previous_count) && self.cuts_silently().await? {
            return Err(pager.fault("cut the tag list short and gives no way to the next page"));
        }
        listing.sorted().await
    }

    async fn first_page(&self) -> Result<(Option<usize>, Reply), Error> {
        let mut sizes = PAGE_SIZES.into_iter();
        loop {
            let size = sizes.next().flatten();
            match self.page(self.tags_url(size, None)?).await {
                Err(error) if size.is_some() && error.is_objection() => {}
                result => return Ok((size, result?)),
            }
        }
    }

    /// Whether, asked for one tag, it gives one and no link to the rest.
    async fn cuts_silently(&self) -> Result<bool, Error> {
        let url = self.tags_url(Some(1), None)?;
        let mut pager = Pager::new(&url);
        let reply = self.page(url).await?;
        let page = Listing::new(self.account()).add(&reply, &pager).await?;
        Ok(page.count <= 1 && pager.next(&reply)?.is_none())
    }

    async fn page(&self, url: Url) -> Result<Reply, Error> {
        self.request(Call::get(url, limits::TAG_PAGE)).await?.unless_web_page()
    }

    fn tags_url(&self, size: Option<usize>, last: Option<&str>) -> Result<Url, Error> {
        let mut url = self.repository_url("tags/list")?;
        for (name, value) in
            [("n", size.map(|size| size.to_string())), ("last", last.map(str::to_owned))]
        {
            value.inspect(|value| _ = url.query_pairs_mut().append_pair(name, value));
        }
        Ok(url)
    }
}

impl Listing {
    fn new(reservation: Reservation) -> Self {
        Self { lines: String::new(), count: 0, pages: HashSet::new(), empty_pages: 0, reservation }
    }

    async fn sorted(mut self) -> Result<Tags, Error> {
        self.reservation.shrink_to(self.lines.capacity());
        self.reservation.grow(self.lines.len() + self.count * size_of::<&str>()).await?;
        Ok(Tags::from_lines(&self.lines))
    }

    async fn add(&mut self, reply: &Reply, pager: &Pager) -> Result<Page, Error> {
        let needed = self.lines.len() + reply.body.len();
        if needed > self.lines.capacity() {
            let capacity = needed.max(self.lines.capacity() * 3 / 2);
            self.reservation.grow(capacity).await?;
            self.lines.reserve_exact(capacity - self.lines.len());
            self.reservation.shrink_to(capacity);
        }
        let unreadable = || pager.fault("sent a tag list that cannot be read");
        let object =
            Object::parse(&reply.body).ok().filter(|page| page.has("tags") || page.has("name"));
        let tags = object
            .ok_or_else(unreadable)?
            .optional::<&RawValue>("tags")
            .map_err(|_| unreadable())?;
        let start = self.lines.len();
        let count = match tags {
            Some(tags) => {
                tags.deserialize_seq(AppendTags(&mut self.lines)).map_err(|_| unreadable())?
            }
            None => 0,
        };
        self.count += count;
        if self.count > limits::TAGS {
            return Err(limits::exceeded("the number of tags", limits::TAGS));
        }
        if self.lines.len() > limits::TAG_BYTES {
            return Err(limits::exceeded(
                "the tag list",
                bytesize::ByteSize(limits::TAG_BYTES as u64),
            ));
        }
        self.empty_pages = if count == 0 { self.empty_pages + 1 } else { 0 };
        Ok(Page {
            count,
            is_repeat: count > 0 && !self.pages.insert(Key::of(&[&self.lines.as_bytes()[start..]])),
        })
    }
}

/// Appends each tag as a line, without a string per tag. What no image reference could hold is no tag.
struct AppendTags<'a>(&'a mut String);

impl<'de> de::Visitor<'de> for AppendTags<'_> {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of tags")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut tags: A) -> Result<usize, A::Error> {
        #[derive(serde::Deserialize)]
        struct Tag<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut count = 0;
        while let Some(Tag(tag)) = tags.next_element()? {
            count += 1;
            if is_tag(&tag) {
                self.0.push_str(&tag);
                self.0.push('\n');
            }
        }
        Ok(count)
    }
}
