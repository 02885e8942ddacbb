//! What `imgmeta update` prints: a table, Markdown for a pull request, a document, or a patch.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use similar::TextDiff;

use super::{
    plan::{ImageStatus, PlannedImage},
    spelling::join,
    tree::{SkippedFile, SourceFile},
};
use crate::{
    cli::{Error, bindings::short, output},
    image::ImageRef,
    proto,
    support::{is_unprintable, printable},
};

/// How many of the tags that were passed over for one image are shown to people.
const MAX_PASSED_OVER: usize = 3;

/// All that a run found. Its fields are those of `-o json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UpdateReport {
    images: Vec<ReportedImage>,
    skipped_files: Vec<SkippedFile>,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct ReportedImage {
    file: String,
    line: usize,
    status: ImageStatus,
    repository: String,
    tag: String,
    digest: String,
    new_tag: String,
    new_digest: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    age: Option<proto::TagAge>,
    passed_over: Vec<proto::PassedOverTag>,
    message: String,
}

impl ReportedImage {
    fn new(image: &PlannedImage, file: &SourceFile) -> Self {
        let spelling = &image.found.spelling;
        let (new_tag, new_digest) = image.new.clone().unwrap_or_default();
        // What is no reference may hold a password.
        let is_shown =
            !spelling.reference().contains('@') || spelling.reference().parse::<ImageRef>().is_ok();
        let shown = |text: &str| if is_shown { text.to_owned() } else { String::new() };
        Self {
            file: file.name.clone(),
            line: spelling.scalar().line,
            status: image.status,
            repository: shown(spelling.name()),
            tag: shown(spelling.tag()),
            digest: shown(&spelling.digest()),
            new_tag,
            new_digest,
            age: image.answer.as_ref().and_then(|answer| answer.age.clone()),
            passed_over: image
                .answer
                .iter()
                .flat_map(|answer| answer.passed_over.clone())
                .collect(),
            message: image.message.clone(),
        }
    }

    fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    fn old_version(&self) -> String {
        version(&self.tag, &self.digest)
    }

    fn new_version(&self) -> String {
        version(&self.new_tag, &self.new_digest)
    }

    /// What a reader should know besides the change itself.
    fn remarks(&self) -> Vec<String> {
        let passed_over = self.passed_over.iter().take(MAX_PASSED_OVER);
        let mut remarks: Vec<_> =
            passed_over.map(|one| format!("passed over {}: {}", one.tag, one.message)).collect();
        if self.passed_over.len() > MAX_PASSED_OVER {
            remarks.push(format!("passed over {} more", self.passed_over.len() - MAX_PASSED_OVER));
        }
        if self.age.as_ref().is_some_and(|age| age.source == "BUILD_TIME") {
            remarks.push(format!(
                "the age of {} rests on its build time, which is its publisher's word",
                self.new_tag
            ));
        }
        if matches!(self.status, ImageStatus::Update | ImageStatus::Current | ImageStatus::Held)
            && !self.message.is_empty()
        {
            remarks.push(self.message.clone());
        }
        remarks
    }
}

impl UpdateReport {
    pub fn new(
        images: &[PlannedImage],
        files: &[SourceFile],
        skipped_files: Vec<SkippedFile>,
    ) -> Self {
        let mut images: Vec<_> =
            images.iter().map(|image| ReportedImage::new(image, &files[image.file])).collect();
        // An alias finds its anchor's image again.
        images.dedup();
        Self { images, skipped_files }
    }

    pub fn count(&self, status: ImageStatus) -> usize {
        self.with(status).count()
    }

    fn with(&self, status: ImageStatus) -> impl Iterator<Item = &ReportedImage> {
        self.images.iter().filter(move |image| image.status == status)
    }

    /// Each once, however many files name the image.
    fn remarks(&self) -> Vec<(String, String)> {
        let mut remarks = Vec::new();
        for image in &self.images {
            let name = join(&image.repository, &image.tag, "");
            remarks.extend(image.remarks().into_iter().map(|remark| (name.clone(), remark)));
        }
        let mut seen = HashSet::new();
        remarks.retain(|remark| seen.insert(remark.clone()));
        remarks
    }

    /// `lists_all` adds the images that need nothing.
    pub fn print_table(&self, lists_all: bool) -> Result<(), Error> {
        let row = |image: &ReportedImage| {
            let new = match image.status {
                ImageStatus::Update => image.new_version(),
                ImageStatus::Held => "(held back)".to_owned(),
                ImageStatus::Unchecked => "(not checked)".to_owned(),
                ImageStatus::Current if lists_all => "(up to date)".to_owned(),
                ImageStatus::Ignored if lists_all => format!("({})", image.message),
                ImageStatus::Current | ImageStatus::Ignored => return None,
            };
            Some([image.place(), image.repository.clone(), image.old_version(), new])
        };
        let rows: Vec<_> = self.images.iter().filter_map(row).collect();
        if rows.is_empty() {
            return Ok(());
        }
        output::table(&["FILE", "IMAGE", "CURRENT", "NEW"], rows)
    }

    /// To standard error, beside any form of output.
    pub fn print_warnings(&self) {
        for SkippedFile { file, message } in &self.skipped_files {
            output::note("warning", &format!("{file} is skipped: {message}"));
        }
        for image in self.with(ImageStatus::Unchecked) {
            output::note(
                "warning",
                &format!("{} could not be checked: {}", image.place(), image.message),
            );
        }
    }

    pub fn print_notes(&self, is_written: bool) {
        for (image, remark) in self.remarks() {
            output::note("note", &format!("{image}: {remark}"));
        }
        let updates = if is_written { "updated" } else { "to update (--write edits the files)" };
        let counts = [
            (ImageStatus::Update, updates),
            (ImageStatus::Held, "held back"),
            (ImageStatus::Current, "up to date"),
            (ImageStatus::Ignored, "left alone (-o wide says why)"),
            (ImageStatus::Unchecked, "not checked"),
        ];
        let counts = counts.into_iter().filter(|(status, _)| self.count(*status) > 0);
        let counts: Vec<_> =
            counts.map(|(status, label)| format!("{} {label}", self.count(status))).collect();
        output::note(
            "images",
            &if counts.is_empty() { "none found".to_owned() } else { counts.join(", ") },
        );
    }

    pub fn print_markdown(&self) -> Result<(), Error> {
        let mut changes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for image in self.with(ImageStatus::Update) {
            changes
                .entry([image.repository.clone(), image.old_version(), image.new_version()])
                .or_default()
                .push(code(&image.place()));
        }
        if changes.is_empty() {
            output::line("No image has an update.")?;
        } else {
            output::line("| Image | From | To | Where |")?;
            output::line("|---|---|---|---|")?;
        }
        for (change, places) in changes {
            let cells = change.map(|text| code(&text)).into_iter().chain([places.join(", ")]);
            let cells: Vec<_> = cells.map(|cell| cell.replace('|', "\\|")).collect();
            output::line(&format!("| {} |", cells.join(" | ")))?;
        }
        section("Notes", self.remarks())?;
        let unchecked = self.with(ImageStatus::Unchecked);
        section(
            "Not checked",
            unchecked.map(|image| (image.place(), image.message.clone())).collect(),
        )?;
        let skipped = self.skipped_files.iter();
        section(
            "Skipped files",
            skipped.map(|one| (one.file.clone(), one.message.clone())).collect(),
        )
    }
}

fn version(tag: &str, digest: &str) -> String {
    if digest.is_empty() { tag.to_owned() } else { format!("{tag}@{}", short(digest)) }
}

fn section(title: &str, items: Vec<(String, String)>) -> Result<(), Error> {
    if items.is_empty() {
        return Ok(());
    }
    ["", format!("### {title}").as_str(), ""].into_iter().try_for_each(output::line)?;
    items.iter().try_for_each(|(subject, text)| {
        output::line(&format!("- {}: {}", code(subject), code(text)))
    })
}

/// Only within a code span does a registry's text mention nobody and link to nothing.
fn code(text: &str) -> String {
    if text.is_empty() {
        "-".to_owned()
    } else {
        format!("`{}`", printable(text).replace('`', "'"))
    }
}

/// For `git apply` or `patch -p1`.
pub fn print_patch(file: &SourceFile, edited: &str) -> Result<(), Error> {
    let name = |side: &str| {
        let name = format!("{side}/{}", file.patch_name());
        if !name.contains(|c: char| is_unprintable(c) || matches!(c, ' ' | '"' | '\\')) {
            return name;
        }
        let escape = |byte: u8| match byte {
            b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).to_string(),
            _ => format!("\\{byte:03o}"),
        };
        format!("\"{}\"", name.bytes().map(escape).collect::<String>())
    };
    let diff = TextDiff::from_lines(file.text.as_str(), edited);
    output::raw(diff.unified_diff().header(&name("a"), &name("b")).to_string().as_bytes())
}
