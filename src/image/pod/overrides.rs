//! Whether a container can start from its image, given what it sets itself.

use super::UserRule;
use crate::image::{
    Failure, ImageRef, ImageUser, ImageView, InvalidImage, Platform, Process, Reason,
};

/// Which of its image's settings a container replaces, and whether its own are sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Overrides {
    pub(super) command: FirstWord,
    pub(super) has_wasm_command: bool,
    pub(super) args: FirstWord,
    pub(super) working_dir: bool,
    /// Its pod sets `runAsGroup` and no `runAsUser`. The sandbox gets only the pod's settings.
    pub(super) has_group_alone: bool,
    pub(super) windows_user: UserRule,
    pub(super) defect: Option<InvalidContainer>,
}

/// How a list of words begins. The first word of all names the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum FirstWord {
    Absent,
    Empty,
    Given,
}

/// What the API server accepts in a container, but Linux can start no process with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, thiserror::Error)]
pub(super) enum InvalidContainer {
    #[error("its command or args hold a NUL")]
    Nul,
    #[error("a value in its env holds a NUL")]
    Env,
    #[error("its workingDir is not an absolute path")]
    WorkingDir,
    #[error("its command, or else its args, begin with an empty word")]
    Program,
    #[error("the pod sets runAsGroup and no runAsUser, for which containerd makes no sandbox")]
    GroupAlone,
}

impl FirstWord {
    pub(super) fn of(words: &[String]) -> Self {
        match words.first() {
            None => Self::Absent,
            Some(word) if word.is_empty() => Self::Empty,
            Some(_) => Self::Given,
        }
    }
}

impl From<InvalidContainer> for Failure {
    fn from(defect: InvalidContainer) -> Self {
        Reason::InvalidRequest.because(format!("a node cannot start the container: {defect}"))
    }
}

impl Overrides {
    /// Fails if the container's own settings, or those that it leaves to its image, keep a node
    /// from starting it.
    pub fn check(self, user: UserRule, image: &ImageRef, view: &ImageView) -> Result<(), Failure> {
        self.check_command(image, view)?;
        let is_windows = view.chosen.platform().is_some_and(Platform::is_windows);
        // Linux is preferred, so this is a pod that only Windows nodes can run.
        if view.is_run_on_windows() {
            for pick in [&view.chosen].into_iter().chain(view.others()) {
                self.windows_user.check_on_windows(&pick.image.process)?;
            }
        }
        let is_group_refused = self.has_group_alone
            && [&view.chosen].into_iter().chain(view.others()).any(|pick| pick.refuses_group_alone);
        match self.defect {
            None | Some(InvalidContainer::WorkingDir) if is_windows => Ok(()),
            Some(defect) => Err(defect.into()),
            None if is_group_refused => Err(InvalidContainer::GroupAlone.into()),
            None => self.check_process(&view.chosen.image.process, user).map_err(Failure::from),
        }
    }

    fn check_command(self, image: &ImageRef, view: &ImageView) -> Result<(), Failure> {
        use FirstWord::{Absent, Empty, Given};

        match self.command {
            Given => return Ok(()),
            Empty => return Err(InvalidContainer::Program.into()),
            Absent => {}
        }
        let words = &view.words;
        let is_dropped = words.entrypoint == [""] && view.chosen.drops_empty_entrypoint;
        let entrypoint = if is_dropped { &[][..] } else { &words.entrypoint[..] };
        let cmd = if self.args == Absent { &words.cmd[..] } else { &[][..] };
        if entrypoint.iter().chain(cmd).any(|word| word.contains('\0')) {
            return Err(InvalidImage::Command.into());
        }
        match (FirstWord::of(entrypoint), FirstWord::of(cmd), self.args) {
            (Empty, ..) | (Absent, Empty, _) => Err(InvalidImage::Program.into()),
            (Absent, Absent, Absent) => Err(no_command(image)),
            (Absent, Absent, Empty) => Err(InvalidContainer::Program.into()),
            _ => Ok(()),
        }
    }

    /// Fails if Linux could not start it.
    fn check_process(self, process: &Process, user: UserRule) -> Result<(), InvalidImage> {
        let has_bad_user = process.runs_as == ImageUser::OutOfRange;
        let defects = [
            // A command of its own may be in a volume.
            (!process.has_layers && self.command == FirstWord::Absent, InvalidImage::NoLayer),
            (process.has_bad_env, InvalidImage::Env),
            (has_bad_user && !user.replaces_image_user(), InvalidImage::User),
            (process.has_bad_working_dir && !self.working_dir, InvalidImage::WorkingDir),
        ];
        defects
            .into_iter()
            .find(|(is_there, _)| *is_there)
            .map_or(Ok(()), |(_, defect)| Err(defect))
    }
}

pub(super) fn no_command(image: &ImageRef) -> Failure {
    Reason::InvalidRequest
        .because(format!("the container has no command, and {image} has no entrypoint or cmd"))
}
