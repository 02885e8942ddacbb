//! The ways in which files spell an image, and the edits that move one.

use std::ops::Range;

use super::yaml::Scalar;

/// The values that together name one image.
#[derive(Clone, Debug)]
pub enum Spelling {
    /// `NAME[:TAG][@DIGEST]`.
    Whole(Scalar),
    Parts {
        /// Empty where the file leaves it to a chart.
        repository: String,
        /// `TAG[@DIGEST]`.
        tag: Scalar,
        /// A field for the digest, which may be empty or hold bare hex.
        digest: Option<Scalar>,
    },
}

/// New bytes for some of a file's.
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    pub span: Range<usize>,
    pub text: String,
}

impl Spelling {
    /// The value that holds the tag.
    pub fn scalar(&self) -> &Scalar {
        let (Self::Whole(scalar) | Self::Parts { tag: scalar, .. }) = self;
        scalar
    }

    /// The repository as it is written.
    pub fn name(&self) -> &str {
        match self {
            Self::Whole(scalar) => split(&scalar.text).0,
            Self::Parts { repository, .. } => repository,
        }
    }

    /// Empty if it has none.
    pub fn tag(&self) -> &str {
        match self {
            Self::Whole(scalar) => split(&scalar.text).1,
            Self::Parts { tag, .. } => tag.text.split('@').next().unwrap_or_default(),
        }
    }

    /// Empty if it is not pinned.
    pub fn digest(&self) -> String {
        match self {
            Self::Parts { digest: Some(field), .. } if is_bare_hex(&field.text) => {
                format!("sha256:{}", field.text)
            }
            Self::Parts { digest: Some(field), .. } if !field.text.is_empty() => field.text.clone(),
            _ => self.scalar().text.split_once('@').unwrap_or_default().1.to_owned(),
        }
    }

    pub fn reference(&self) -> String {
        match self {
            Self::Whole(scalar) => scalar.text.clone(),
            Self::Parts { .. } => join(self.name(), self.tag(), &self.digest()),
        }
    }

    /// An anchored tag may also be a label or a version, which a digest would spoil.
    pub fn can_be_pinned(&self) -> bool {
        match self {
            Self::Whole(_) => true,
            Self::Parts { tag, digest, .. } => !digest.as_ref().unwrap_or(tag).is_anchored,
        }
    }

    /// Each of its values, with the text that it must have to name `tag` and `digest`.
    pub fn values_for(&self, tag: &str, digest: &str) -> Vec<(&Scalar, String)> {
        let pinned = |digest: &str| match digest {
            "" => tag.to_owned(),
            digest => format!("{tag}@{digest}"),
        };
        match self {
            Self::Whole(scalar) => vec![(scalar, join(self.name(), tag, digest))],
            Self::Parts { tag: scalar, digest: None, .. } => vec![(scalar, pinned(digest))],
            Self::Parts { tag: scalar, digest: Some(field), .. } => {
                let is_in_tag = scalar.text.contains('@');
                let in_field = match &*field.text {
                    "" if is_in_tag => "",
                    old if is_bare_hex(old) => digest.strip_prefix("sha256:").unwrap_or(digest),
                    _ => digest,
                };
                let in_tag = if is_in_tag { digest } else { "" };
                vec![(scalar, pinned(in_tag)), (field, in_field.to_owned())]
            }
        }
    }
}

impl Edit {
    /// `None` if the value is escaped or folded. `text` is made of a reference's characters, none
    /// of which needs an escape.
    pub fn of(scalar: &Scalar, text: &str) -> Option<Self> {
        let needs_quotes = scalar.is_plain && is_other_than_text(text);
        let text = if needs_quotes { format!("\"{text}\"") } else { text.to_owned() };
        Some(Self { span: scalar.span.clone()?, text })
    }
}

/// `text` with these edits. Any two have the same span, and then the same text, or do not overlap.
pub fn apply(text: &str, mut edits: Vec<Edit>) -> String {
    edits.sort_by_key(|edit| edit.span.start);
    edits.dedup();
    let mut edited = String::with_capacity(text.len());
    let mut copied = 0;
    for Edit { span, text: new } in edits {
        edited.push_str(&text[copied..span.start]);
        edited.push_str(&new);
        copied = span.end;
    }
    edited + &text[copied..]
}

/// A reference's name and tag.
pub fn split(reference: &str) -> (&str, &str) {
    let tagged = reference.split('@').next().unwrap_or_default();
    tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((tagged, ""))
}

/// A reference, without the parts that are empty.
pub fn join(name: &str, tag: &str, digest: &str) -> String {
    let part = |mark: char, text: &str| {
        if text.is_empty() { String::new() } else { format!("{mark}{text}") }
    };
    format!("{name}{}{}", part(':', tag), part('@', digest))
}

fn is_bare_hex(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|b| b.is_ascii_hexdigit())
}

/// Whether YAML 1.1, as Helm and kubectl read it, or 1.2 may take this for a number, date, truth or null.
fn is_other_than_text(text: &str) -> bool {
    const WORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let lower = text.to_ascii_lowercase().replace('_', "");
    let has_radix = |prefix: &&str| {
        lower.strip_prefix(*prefix).is_some_and(|rest| rest.bytes().all(|b| b.is_ascii_hexdigit()))
    };
    let is_date =
        lower.split('-').count() == 3 && lower.split('-').all(|part| part.parse::<u16>().is_ok());
    WORDS.contains(&&*lower)
        || lower.parse::<f64>().is_ok()
        || ["0x", "0o", "0b"].iter().any(has_radix)
        || is_date
}
