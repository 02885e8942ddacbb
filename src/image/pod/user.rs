//! `runAsUser`, `runAsUserName` and `runAsNonRoot`, by the kubelet's rules.

use serde_json::Number;

use super::lenient;
use crate::image::{Failure, ImageUser, Platform, Process, Reason, process::is_administrator};

lenient! {
    pub(super) struct SecurityContext {
        run_as_user: Option<Number>,
        run_as_group: Option<Number>,
        run_as_non_root: Option<bool>,
        windows_options: WindowsOptions,
    }

    struct WindowsOptions {
        run_as_user_name: Option<String>,
    }
}

impl SecurityContext {
    pub(super) fn has_group_alone(&self) -> bool {
        self.run_as_group.is_some() && self.run_as_user.is_none()
    }

    /// Its own `runAsUser`, or else the pod's. `None` too for a number that is no ID.
    pub(super) fn run_as_user(&self, pod: &Self) -> Option<u32> {
        let id = self.run_as_user.as_ref().or(pod.run_as_user.as_ref())?.as_f64()?;
        let is_id = id.fract() == 0.0 && (0.0..=f64::from(i32::MAX)).contains(&id);
        if is_id { Some(id as u32) } else { None }
    }
}

/// Who a container's process is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunsAs {
    Uid(u32),
    /// The image's user is a name, whose ID only its `/etc/passwd` knows.
    Named,
}

impl RunsAs {
    pub fn uid(self) -> Option<u32> {
        match self {
            Self::Uid(uid) => Some(uid),
            Self::Named => None,
        }
    }

    /// `None` for an ID that no node accepts.
    pub(super) fn of_image(user: ImageUser) -> Option<Self> {
        match user {
            ImageUser::Root => Some(Self::Uid(0)),
            ImageUser::NonRoot(uid) => Some(Self::Uid(uid)),
            ImageUser::Named => Some(Self::Named),
            ImageUser::OutOfRange => None,
        }
    }
}

/// What a pod's and a container's security contexts together say of the container's user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum UserRule {
    /// The image's user runs, whoever that is.
    #[default]
    FromImage,
    /// The image's user runs, and `runAsNonRoot` is set.
    NonRootFromImage,
    /// `runAsUser` takes the place of the image's user.
    FromPod,
    /// `runAsUser` is 0 although `runAsNonRoot` is set.
    Contradictory,
}

impl UserRule {
    /// Each of the container's fields overrides the pod's.
    pub(super) fn of(pod: &SecurityContext, container: &SecurityContext) -> Self {
        let user = container.run_as_user.as_ref().or(pod.run_as_user.as_ref());
        let must_be_non_root = container.run_as_non_root.or(pod.run_as_non_root) == Some(true);
        match (user, must_be_non_root) {
            (None, false) => Self::FromImage,
            (None, true) => Self::NonRootFromImage,
            // A pod sent as a protobuf Struct has only floating-point numbers.
            (Some(id), true) if id.as_f64() == Some(0.0) => Self::Contradictory,
            (Some(_), _) => Self::FromPod,
        }
    }

    /// The same on Windows, where `runAsUserName` takes the place of `runAsUser`.
    pub(super) fn on_windows(pod: &SecurityContext, container: &SecurityContext) -> Self {
        let [of_pod, own] =
            [pod, container].map(|it| it.windows_options.run_as_user_name.as_deref());
        let must_be_non_root = container.run_as_non_root.or(pod.run_as_non_root) == Some(true);
        match (own.or(of_pod), must_be_non_root) {
            (None, false) => Self::FromImage,
            (None, true) => Self::NonRootFromImage,
            (Some(name), true) if is_administrator(name) => Self::Contradictory,
            (Some(_), _) => Self::FromPod,
        }
    }

    /// Fails if a Windows kubelet would refuse to start `process`, under a rule from [`Self::on_windows`].
    pub(super) fn check_on_windows(self, process: &Process) -> Result<(), Failure> {
        let whose = match self {
            Self::Contradictory => "runAsUserName",
            Self::NonRootFromImage if process.is_administrator => "the image's user",
            _ => return Ok(()),
        };
        Err(Reason::RunsAsRoot.because(format!(
            "the kubelet will not start it: runAsNonRoot is set, and {whose} is ContainerAdministrator; set windowsOptions.runAsUserName to ContainerUser"
        )))
    }

    pub fn replaces_image_user(self) -> bool {
        matches!(self, Self::FromPod | Self::Contradictory)
    }

    /// Fails if the kubelet would refuse to start an image for `platform` that has this user.
    pub fn check(self, user: ImageUser, platform: Option<&Platform>) -> Result<(), Failure> {
        // Windows has no user ids, and so a rule of its own.
        if platform.is_some_and(Platform::is_windows) {
            return Ok(());
        }
        let image = || platform.map_or_else(|| "the image".into(), |it| format!("the {it} image"));
        let cause = match (self, user) {
            (Self::Contradictory, _) => "runAsUser is 0".to_owned(),
            (Self::NonRootFromImage, ImageUser::Root) => format!("{} runs as root", image()),
            (Self::NonRootFromImage, ImageUser::Named) => {
                format!("the user of {} is a name, which may stand for root", image())
            }
            _ => return Ok(()),
        };
        Err(Reason::RunsAsRoot.because(format!(
            "the kubelet will not start it: runAsNonRoot is set, and {cause}; set runAsUser to an id other than 0"
        )))
    }
}
