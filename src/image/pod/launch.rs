//! How a node would start one container from its image.

use super::{Container, PodImage, RunsAs, SecurityContext, UserRule, overrides::no_command};
use crate::image::{
    Caveat, CaveatReason, Failure, ImageRef, ImageView, Pick, Platform, Reason, Words,
};

/// What a container will run. An image volume runs nothing.
#[derive(Default)]
pub struct Launch {
    /// Fit to be written into the container's `command`.
    pub command: Vec<String>,
    /// Whether that is the command on every platform that the pod may land on.
    pub platforms_agree: bool,
    /// `None` on Windows, and unless it is the same on every one of those platforms.
    pub runs_as: Option<RunsAs>,
    /// Set if those platforms differ in a setting that the pod leaves to the image.
    pub caveat: Option<Caveat>,
}

impl Launch {
    /// Fails if one of `nodes` could pull the image, but not start it.
    pub fn of(
        named: &PodImage,
        image: &ImageRef,
        view: &ImageView,
        nodes: &[Platform],
    ) -> Result<Self, Failure> {
        let Some(container) = named.container else {
            return Ok(Self { platforms_agree: true, ..Self::default() });
        };
        view.check_user_on(named.user, nodes)?;
        let command = container.effective_command(&view.words, starts_with_line(&view.chosen));
        container.overrides(named.pod_context).check(named.user, image, view)?;
        // A Windows command line may hold no word.
        if command.is_empty() {
            return Err(no_command(image));
        }
        let runs_as = runs_as(named.user, named.run_as_user, view);
        Ok(Self::with_command(container, named.user, view, command, runs_as))
    }

    /// For an image outside any pod. A container may yet bring a command, so none is no fault.
    pub fn of_image(image: &ImageRef, view: &ImageView) -> Result<Self, Failure> {
        let container = Container::default();
        let user = UserRule::default();
        let checked = container.overrides(&SecurityContext::default()).check(user, image, view);
        if let Err(failure) = checked
            && failure.reason != Reason::InvalidRequest
        {
            return Err(failure);
        }
        let command = container.effective_command(&view.words, starts_with_line(&view.chosen));
        Ok(Self::with_command(&container, user, view, command, runs_as(user, None, view)))
    }

    fn with_command(
        container: &Container,
        user: UserRule,
        view: &ImageView,
        command: Vec<String>,
        runs_as: Option<RunsAs>,
    ) -> Self {
        let differences = differences(container, user, view, &command);
        let is_command_unknown =
            command.is_empty() || (view.is_partial && !container.has_command());
        let platforms_agree = !is_command_unknown && !differences.contains(&"command");
        let mut caveat = None;
        if !differences.is_empty() {
            let settings = differences.join(", ");
            let message = format!("the platforms that the pod may land on differ in {settings}");
            caveat = Some(CaveatReason::PlatformsDiffer.because(message));
        }
        Self { command, platforms_agree, runs_as, caveat }
    }
}

fn runs_as(user: UserRule, run_as_user: Option<u32>, view: &ImageView) -> Option<RunsAs> {
    let chosen = view.chosen.image.process.runs_as;
    if view.is_run_on_windows() || view.others().any(is_windows) {
        return None;
    }
    if user.replaces_image_user() {
        return run_as_user.map(RunsAs::Uid);
    }
    if view.is_partial || view.others().any(|other| other.image.process.runs_as != chosen) {
        return None;
    }
    RunsAs::of_image(chosen)
}

/// The settings in which the container would differ on another platform than the chosen one.
fn differences(
    container: &Container,
    user: UserRule,
    view: &ImageView,
    command: &[String],
) -> Vec<&'static str> {
    let chosen = &view.chosen;
    let mut differences = Vec::new();
    for other in view.others() {
        let has_same_command = container.has_command()
            || (other.image.process.words == chosen.image.process.words
                && starts_with_line(other) == starts_with_line(chosen))
            || container.effective_command(&Words::of(&other.encode()), starts_with_line(other))
                == command;
        let of_command = if has_same_command { None } else { Some("command") };
        let settings = container.differences([&chosen.image.process, &other.image.process], user);
        for setting in of_command.into_iter().chain(settings) {
            if !differences.contains(&setting) {
                differences.push(setting);
            }
        }
    }
    differences
}

fn is_windows(pick: &Pick) -> bool {
    pick.platform().is_some_and(Platform::is_windows)
}

/// Whether the image's first word is a whole Windows command line.
fn starts_with_line(pick: &Pick) -> bool {
    pick.image.process.is_args_escaped && is_windows(pick)
}
