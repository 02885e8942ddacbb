//! `imgmeta update`: finds the images in files, asks for their successors, and edits their bytes.
//!
//! `tree` reads the files and `yaml` parses them. `find` tells the images in each, `directive` their
//! policies, and `catalog` their overlays. `ask` gets the answers, of which `plan` makes edits and `report` tells.

mod ask;
mod catalog;
mod directive;
mod find;
mod plan;
mod report;
mod shapes;
mod spelling;
#[cfg(test)]
mod tests;
mod tree;
mod yaml;

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use ask::Logins;
use catalog::ImageCatalog;
use directive::DefaultPolicy;
use plan::{ImageStatus, PlannedImage};
use report::UpdateReport;
use tonic::Status;
use tree::{FileTree, SkippedFile, SourceFile};

use super::{
    Error,
    args::{Common, Format, UpdateArgs},
    document::{self, Layout},
    files::read_docker_config,
    in_process::Work,
    output,
    session::ApiClient,
    target::{Concern, Destination},
};
use crate::proto::identity::Source;

/// Each file waits for the disk, which takes longer in a row than asking the registries does.
const WRITERS: usize = 16;

pub async fn run(args: UpdateArgs) -> Result<(), Error> {
    let default = DefaultPolicy { level: args.level, exclude: args.exclude, min_age: args.min_age };
    default.check().map_err(Error::Usage)?;
    let FileTree { files, mut skipped, .. } = FileTree::read(&args.paths, &args.skip)?;
    let mut catalog = ImageCatalog::new(&files);
    for (position, file) in files.iter().enumerate() {
        if let Err(message) = catalog.search(position) {
            skipped.push(SkippedFile { file: file.name.clone(), message });
        }
    }
    for place in &catalog.stray_comments {
        output::note(
            "warning",
            &format!("{place}: this imgmeta comment is beside no image, and has no effect"),
        );
    }
    let planned =
        catalog.link().into_iter().filter_map(|image| PlannedImage::new(image, &default, args.pin));
    let mut images: Vec<_> = planned.collect();

    let format = args.common.output;
    let config = args.docker_config.as_deref().map(read_docker_config).transpose()?;
    let source = config.map(|config| Source::DockerConfig(config.into()));
    let (session, logins) = connect(args.common, source, args.namespace).await?;
    ask::settle(&session, &logins, &mut images, args.pin).await?;
    plan::withdraw_unwritable(&mut images);

    let edited = edited_files(&files, &images);
    // Before any output, so that a closed pipe leaves no file unwritten.
    let written = if args.write { write(&edited) } else { Ok(()) };
    let report = UpdateReport::new(&images, &files, skipped);
    let printed = match format {
        _ if args.diff => {
            edited.iter().try_for_each(|(file, text)| report::print_patch(file, text))
        }
        Format::Markdown => report.print_markdown(),
        _ if format.is_text() => report.print_table(format == Format::Wide),
        _ => document::print(&report, format, Layout::Alone),
    };
    report.print_warnings();
    written?;
    if format.is_text() {
        report.print_notes(args.write);
    }
    // The verdict outranks a closed pipe.
    if args.check && report.count(ImageStatus::Update) > 0 {
        return Err(Error::Listed);
    }
    match report.count(ImageStatus::Unchecked) {
        0 => printed,
        _ => Err(Status::unavailable("not every image could be checked").into()),
    }
}

/// With a cluster or a daemon, each image is read as its workload would read it.
async fn connect(
    common: Common,
    docker_config: Option<Source>,
    namespace: Option<String>,
) -> Result<(ApiClient, Logins), Error> {
    if docker_config.is_some() {
        let target = Destination::of(&common, Concern::Image);
        let session = ApiClient::open(common, &target, Work::Image(docker_config.as_ref())).await?;
        return Ok((session, Logins::User(docker_config)));
    }
    let concern = if namespace.is_some() { Concern::ImageOfPod } else { Concern::Manifests };
    let target = Destination::of(&common, concern);
    let logins = if target.address.is_some() || target.cluster()?.is_some() {
        Logins::Workloads { namespace: namespace.map_or_else(|| target.namespace(), Ok)? }
    } else if namespace.is_some() {
        return Err(Error::Usage(
            "--namespace needs a cluster, and there is no kubeconfig".to_owned(),
        ));
    } else {
        Logins::User(None)
    };
    Ok((ApiClient::open(common, &target, Work::Pods).await?, logins))
}

/// Each file that has an update, with its new text. `images` are in the order of their files.
fn edited_files<'a>(
    files: &'a [SourceFile],
    images: &[PlannedImage],
) -> Vec<(&'a SourceFile, String)> {
    let mut edited = Vec::new();
    for of_file in images.chunk_by(|a, b| a.file == b.file) {
        let file = &files[of_file[0].file];
        let edits: Vec<_> = of_file.iter().filter_map(PlannedImage::edits).flatten().collect();
        if !edits.is_empty() {
            edited.push((file, spelling::apply(&file.text, edits)));
        }
    }
    edited
}

/// One file's failure does not stop the others.
fn write(edited: &[(&SourceFile, String)]) -> Result<(), Error> {
    let failures = AtomicUsize::new(0);
    let write_each = |share: &[(&SourceFile, String)]| {
        for (file, text) in share {
            if let Err(error) = file.replace(text) {
                output::note("error", &format!("cannot write {}: {error}", file.name));
                failures.fetch_add(1, Ordering::Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        for share in edited.chunks(edited.len().div_ceil(WRITERS).max(1)) {
            scope.spawn(move || write_each(share));
        }
    });
    match failures.into_inner() {
        0 => Ok(()),
        count => Err(Error::Other(format!("{count} of {} files were not written", edited.len()))),
    }
}
