//! What an image says of itself and of its container, whether or not the pod could run it.

use crate::{
    cluster::Binding,
    image::{CaveatReason, ImageUser, ImageView, Lineage, Pick, Platform, pod::runs_anywhere},
    support::excerpt,
};

/// An image chooses these, and a page repeats them for each of its bindings.
const MAX_PLATFORMS: usize = 64;
const MAX_USER_BYTES: usize = 256;

/// An image that was read, cut down to what a binding shows.
pub struct Description {
    /// Those on offer.
    pub platforms: Vec<Platform>,
    /// The one that `created` and `lineage` are of.
    pub platform: Option<Platform>,
    pub created: Option<prost_types::Timestamp>,
    pub lineage: Lineage,
    pub user: ContainerUser,
    /// None of its machine code runs, so a node of any platform will do.
    pub runs_anywhere: bool,
}

/// Who a container's process is, on every platform that its pod may land on.
#[derive(Clone, Default)]
pub struct ContainerUser {
    /// Each ID or name once, joined by commas. Empty where it is unknown.
    pub text: String,
    /// Whether it is root on any of them. `None` unless that is known.
    pub is_root: Option<bool>,
}

impl Description {
    pub fn of(view: &ImageView, binding: &Binding) -> Self {
        Self {
            platforms: view.platforms.iter().take(MAX_PLATFORMS).cloned().collect(),
            platform: view.chosen.platform().cloned(),
            created: view.chosen.image.summary().created,
            lineage: Lineage::of(view),
            user: ContainerUser::of(view, binding),
            runs_anywhere: runs_anywhere(view, binding.slot().overrides),
        }
    }

    /// An older architecture's image does not count, since not every runtime pulls it.
    pub fn runs_on(&self, node: &Platform) -> bool {
        let suits = |own: &Platform| node.distance(own).is_some() && !node.falls_back_to(own);
        self.runs_anywhere || self.platforms.iter().any(suits)
    }
}

impl ContainerUser {
    /// What the pod settles, whatever its image. A volume has no process.
    pub fn of_pod(binding: &Binding) -> Option<Self> {
        if binding.slot().is_volume {
            return Some(Self { text: String::new(), is_root: Some(false) });
        }
        let id = binding.run_as_user()?;
        Some(Self { text: id.to_string(), is_root: Some(id == 0) })
    }

    fn of(view: &ImageView, binding: &Binding) -> Self {
        let of_pod = Self::of_pod(binding);
        let is_unread = view.caveats.iter().any(|one| one.reason == CaveatReason::PlatformUnread);
        let mut users = Vec::new();
        for pick in [&view.chosen].into_iter().chain(view.others()) {
            // Windows has no IDs, and its administrator is named in a layer.
            let is_windows = pick.platform().is_some_and(Platform::is_windows);
            users.push(match &of_pod {
                _ if is_windows && !binding.slot().is_volume => Self::default(),
                Some(user) => user.clone(),
                None => Self::of_image(pick),
            });
        }
        if is_unread && of_pod.is_none() {
            users.push(Self::default());
        }
        Self::any_of(&users)
    }

    fn of_image(pick: &Pick) -> Self {
        match pick.image.process.runs_as {
            ImageUser::Root => Self { text: "0".to_owned(), is_root: Some(true) },
            ImageUser::NonRoot(id) => Self { text: id.to_string(), is_root: Some(false) },
            // Only the image's /etc/passwd knows the ID of any other name.
            ImageUser::Named | ImageUser::OutOfRange => {
                let user = pick.image.summary().user;
                let name = user.split(':').next().unwrap_or_default();
                let text = if name.len() > MAX_USER_BYTES { excerpt(name) } else { name.into() };
                Self { text, is_root: if name == "root" { Some(true) } else { None } }
            }
        }
    }

    fn any_of(users: &[Self]) -> Self {
        let mut texts = Vec::from_iter(users.iter().map(|user| user.text.as_str()));
        texts.retain(|text| !text.is_empty());
        texts.sort_unstable();
        texts.dedup();
        let has = |is_root| users.iter().any(|user| user.is_root == is_root);
        let is_root = match (has(Some(true)), has(None)) {
            (true, _) => Some(true),
            (false, true) => None,
            (false, false) => Some(false),
        };
        Self { text: texts.join(","), is_root }
    }
}
