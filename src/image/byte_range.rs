//! A part of a blob, as an HTTP `Range` header asks for it.

use std::ops::Range;

/// One range of bytes, before the blob's size is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ByteRange {
    /// From the first offset to the second, which is included.
    Between(u64, u64),
    /// This many bytes at the end.
    Last(u64),
}

/// Which of a blob's bytes a reply holds.
#[derive(Clone, Debug, PartialEq)]
pub enum BlobPart {
    /// A registry need not state the size.
    Whole {
        size: Option<u64>,
    },
    Within {
        range: Range<u64>,
        size: u64,
    },
    /// The range begins past the end.
    Beyond {
        size: u64,
    },
}

impl ByteRange {
    /// `None` for several ranges or a malformed one, which HTTP lets a server ignore.
    pub fn parse(header: &str) -> Option<Self> {
        let (first, last) = header.strip_prefix("bytes=")?.trim().split_once('-')?;
        if first.is_empty() {
            return last.parse().ok().map(Self::Last);
        }
        let first = first.parse().ok()?;
        let last = if last.is_empty() { u64::MAX } else { last.parse().ok()? };
        if first <= last { Some(Self::Between(first, last)) } else { None }
    }
}

impl BlobPart {
    /// A range is ignored where the size is unknown, since the reply must state both.
    pub fn new(wanted: Option<ByteRange>, size: Option<u64>) -> Self {
        let (Some(wanted), Some(size)) = (wanted, size) else { return Self::Whole { size } };
        let range = match wanted {
            ByteRange::Between(first, last) => first..last.saturating_add(1).min(size),
            ByteRange::Last(count) => size.saturating_sub(count)..size,
        };
        if range.is_empty() { Self::Beyond { size } } else { Self::Within { range, size } }
    }

    /// The offsets of its bytes.
    pub fn offsets(&self) -> Range<u64> {
        match self {
            Self::Whole { .. } => 0..u64::MAX,
            Self::Within { range, .. } => range.clone(),
            Self::Beyond { .. } => 0..0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_cut_to_the_blob_or_ignored() {
        let part = |header| BlobPart::new(ByteRange::parse(header), Some(10));
        let within = |range| BlobPart::Within { range, size: 10 };
        assert_eq!(part("bytes=2-4"), within(2..5));
        assert_eq!(part("bytes=2-"), within(2..10));
        assert_eq!(part("bytes=2-99"), within(2..10));
        assert_eq!(part("bytes=-3"), within(7..10));
        assert_eq!(part("bytes=-99"), within(0..10));
        for header in ["bytes=10-", "bytes=-0"] {
            assert_eq!(part(header), BlobPart::Beyond { size: 10 }, "{header}");
        }
        for header in ["bytes=4-2", "bytes=0-1,3-4", "bytes=-", "lines=0-1", ""] {
            assert_eq!(part(header), BlobPart::Whole { size: Some(10) }, "{header}");
        }
    }
}
