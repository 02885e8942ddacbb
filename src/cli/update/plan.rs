//! What becomes of each image: the question to ask for it, and the edits that its answer leads to.

use std::collections::HashMap;

use serde::Serialize;

use super::{
    catalog::CatalogedImage,
    directive::{DefaultPolicy, Directive},
    find::{FoundImage, ImageOrigin},
    spelling::{Edit, Spelling},
};
use crate::{
    image::policy::TagVersion,
    proto::{self, tag_policy},
    resolver::parse_image,
};

/// One image in one file, and what is known of it so far.
pub struct PlannedImage {
    /// The position of its file.
    pub file: usize,
    pub found: FoundImage,
    /// The repositories in which an overlay uses its tag.
    pub other_names: Vec<String>,
    has_mixed_layers: bool,
    /// `None` if there is nothing to ask.
    pub policy: Option<proto::TagPolicy>,
    pub status: ImageStatus,
    pub message: String,
    pub answer: Option<proto::SelectTagResponse>,
    /// The tag and digest that it is to have. The digest is empty if it stays unpinned.
    pub new: Option<(String, String)>,
}

/// What came of an image.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ImageStatus {
    Update,
    Current,
    /// It has newer tags, and may move to none of them.
    Held,
    /// It is left alone on purpose, or has nothing that a policy could follow.
    Ignored,
    /// It may have an update. The message says why that is unknown.
    Unchecked,
}

impl PlannedImage {
    /// `None` for a value that turns out to be no image, such as a logo's URL. `pin` says that
    /// even a tag which cannot move is worth a question.
    pub fn new(cataloged: CatalogedImage, default: &DefaultPolicy, pin: bool) -> Option<Self> {
        let directive = cataloged.settings.and_then(|settings| Directive::of(settings, default));
        let mut image = Self {
            file: cataloged.file,
            found: cataloged.found,
            other_names: cataloged.other_names,
            has_mixed_layers: cataloged.has_mixed_layers,
            policy: None,
            status: ImageStatus::Current,
            message: String::new(),
            answer: None,
            new: None,
        };
        if let (
            Ok(Directive::Apply { repository: Some(named), .. }),
            Spelling::Parts { repository, .. },
        ) = (&directive, &mut image.found.spelling)
        {
            repository.clone_from(named);
        }
        let spelling = &image.found.spelling;
        let reference = spelling.reference();
        let is_value = matches!(image.found.origin, ImageOrigin::Value { .. });
        let is_whole = matches!(spelling, Spelling::Whole(_));
        let is_template = reference.contains(['$', '{', '<', '%', '*', '?', '!', '|']);
        let has_no_name = spelling.name().is_empty();
        let is_version = TagVersion::parse(spelling.tag()).is_some();
        let has_only_digest = spelling.tag().is_empty() && !spelling.digest().is_empty();
        match (directive, parse_image(&reference)) {
            (_, Err(_)) if is_value && is_whole && !is_template => return None,
            (Ok(Directive::Leave(why)), _) => image.ignore(why),
            _ if is_template => image.ignore("it is a placeholder or a pattern"),
            (Err(fault), _) => image.fail(fault),
            _ if has_no_name && !is_version => image.ignore("it has no repository, and its tag is no version"),
            _ if has_no_name => image.fail(
                "only its chart knows its repository; say which with '# imgmeta: repository=NAME', or add '# imgmeta: ignore'",
            ),
            (_, Err(failure)) => image.fail(failure.message),
            (Ok(Directive::Apply { policy, .. }), Ok(_)) => match has_only_digest {
                true => image.ignore("it has a digest and no tag to follow"),
                false => image.policy = Some(policy),
            },
        }
        if image.policy.is_some()
            && !image.may_change_tag()
            && image.found.spelling.digest().is_empty()
        {
            if cataloged.is_overridden {
                image.ignore("a kustomization sets it");
            } else if !pin && !image.follows_digest() {
                image.ignore("its tag is no version; --pin follows it by digest");
            }
        }
        Some(image)
    }

    /// Withdraws its update. `why` follows "it could move to TAG, but".
    pub fn hold(&mut self, why: &str) {
        if let Some((tag, _)) = self.new.take() {
            self.settle(ImageStatus::Held, format!("it could move to {tag}, but {why}"));
        }
    }

    pub fn ignore(&mut self, why: &str) {
        self.settle(ImageStatus::Ignored, why.to_owned());
    }

    pub fn fail(&mut self, why: impl Into<String>) {
        self.settle(ImageStatus::Unchecked, why.into());
    }

    fn settle(&mut self, status: ImageStatus, message: String) {
        self.status = status;
        self.message = message;
        self.policy = None;
        self.new = None;
    }

    /// Whether its policy could pick another tag than its own.
    fn may_change_tag(&self) -> bool {
        self.policy.as_ref().is_some_and(|policy| match policy.rule {
            Some(tag_policy::Rule::Level(level))
                if level == i32::from(tag_policy::Level::Digest) =>
            {
                false
            }
            Some(tag_policy::Rule::Level(_)) => {
                !policy.extract.is_empty() || TagVersion::parse(self.found.spelling.tag()).is_some()
            }
            _ => true,
        })
    }

    /// Takes the answer for it. `pin` adds a digest where it has none.
    pub fn take(&mut self, answer: proto::SelectTagResponse, pin: bool) {
        let spelling = &self.found.spelling;
        let old_digest = spelling.digest();
        let wants_pin = old_digest.is_empty() && (pin || self.follows_digest());
        let obstacle = if !spelling.can_be_pinned() {
            "it is not pinned, since the digest would reach each alias of its anchor"
        } else if self.has_mixed_layers {
            "it is not pinned, since values.yaml has a field for its digest and other values there have none"
        } else if !answer.pinned_reference.contains('@') {
            "it is not pinned, since the nodes might not be able to pull it by digest"
        } else {
            ""
        };
        let is_pinned = !old_digest.is_empty() || (wants_pin && obstacle.is_empty());
        let digest = if is_pinned { answer.digest.clone() } else { String::new() };
        if answer.newer || digest != old_digest {
            self.status = ImageStatus::Update;
            self.new = Some((answer.tag.clone(), digest));
        } else if !answer.passed_over.is_empty() {
            self.status = ImageStatus::Held;
        }
        if wants_pin {
            obstacle.clone_into(&mut self.message);
        }
        if answer.newer
            && let Some(key) = self.found.left_behind.clone()
        {
            self.hold(&format!("the {key} that goes with it would stay as it is"));
        }
        self.answer = Some(answer);
    }

    /// Only a pin can show in a file that a tag has moved.
    fn follows_digest(&self) -> bool {
        let digest = tag_policy::Rule::Level(tag_policy::Level::Digest.into());
        self.policy.as_ref().is_some_and(|policy| policy.rule == Some(digest))
    }

    /// The start of each of its values, with the text that it needs there.
    fn demands(&self) -> Vec<(usize, String)> {
        let spelling = &self.found.spelling;
        let (tag, digest) =
            self.new.clone().unwrap_or_else(|| (spelling.tag().to_owned(), spelling.digest()));
        let values = spelling.values_for(&tag, &digest).into_iter();
        values.filter_map(|(scalar, text)| Some((scalar.span.as_ref()?.start, text))).collect()
    }

    /// `None` if a value that must change cannot be edited.
    pub fn edits(&self) -> Option<Vec<Edit>> {
        let Some((tag, digest)) = &self.new else { return Some(Vec::new()) };
        let values = self.found.spelling.values_for(tag, digest).into_iter();
        values
            .filter(|(scalar, text)| scalar.text != *text)
            .map(|(scalar, text)| Edit::of(scalar, &text))
            .collect()
    }
}

/// Withdraws each update that cannot be written: one whose value is escaped, or is shared through
/// an anchor with an image that needs something else there.
pub fn withdraw_unwritable(images: &mut [PlannedImage]) {
    for image in images.iter_mut().filter(|image| image.edits().is_none()) {
        image.fail("it has an update, but its value is escaped or folded; write it plainly");
    }
    // To withdraw one update may put it at odds with another.
    loop {
        let mut demands: HashMap<(usize, usize), Vec<String>> = HashMap::new();
        for image in images.iter() {
            for (start, text) in image.demands() {
                demands.entry((image.file, start)).or_default().push(text);
            }
        }
        let is_at_odds = |image: &PlannedImage| {
            let differs = |(start, own): (usize, String)| {
                demands[&(image.file, start)].iter().any(|other| *other != own)
            };
            image.new.is_some() && image.demands().into_iter().any(differs)
        };
        let mut has_withdrawn = false;
        for image in images.iter_mut().filter(|image| is_at_odds(image)) {
            image.hold(
                "it shares its value, through an anchor, with an image that does not move there",
            );
            has_withdrawn = true;
        }
        if !has_withdrawn {
            return;
        }
    }
}
