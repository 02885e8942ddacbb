//! Whether a container can start from its image, given what it sets itself.

use super::UserRule;
use crate::image::{Failure, ImageRef, ImageView, InvalidImage, Platform, Process, Reason, Words};

/// Which of its image's settings a container replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Overrides {
    pub(super) command: bool,
    pub(super) args: bool,
    pub(super) working_dir: bool,
}

impl Overrides {
    /// Fails if what the container leaves to its image keeps a node from starting it.
    pub fn check(self, user: UserRule, image: &ImageRef, view: &ImageView) -> Result<(), Failure> {
        if !self.command {
            let Words { entrypoint, cmd } = &view.words;
            let entrypoint = if *entrypoint == [""] { &[][..] } else { &entrypoint[..] };
            let cmd = if self.args { &[][..] } else { &cmd[..] };
            if entrypoint.is_empty() && cmd.is_empty() && !self.args {
                return Err(no_command(image));
            }
            if entrypoint.iter().chain(cmd).any(|word| word.contains('\0')) {
                return Err(InvalidImage::Command.into());
            }
        }
        if view.chosen.platform().is_some_and(Platform::is_windows) {
            return Ok(());
        }
        self.defect(&view.chosen.image.process, user).map_or(Ok(()), |defect| Err(defect.into()))
    }

    /// Why Linux could not start it.
    fn defect(self, process: &Process, user: UserRule) -> Option<InvalidImage> {
        let defects = [
            // A command of its own may be in a volume.
            (!process.has_layers && !self.command, InvalidImage::NoLayer),
            (process.has_bad_env, InvalidImage::Env),
            (process.has_bad_user && !user.replaces_image_user(), InvalidImage::User),
            (process.has_bad_working_dir && !self.working_dir, InvalidImage::WorkingDir),
        ];
        defects.into_iter().find_map(|(is_there, defect)| is_there.then_some(defect))
    }
}

pub(super) fn no_command(image: &ImageRef) -> Failure {
    Reason::InvalidRequest
        .because(format!("the container has no command, and {image} has no entrypoint or cmd"))
}
