//! Whether a pod could run an image.

use crate::{
    image::{ConfigQuery, Failure, ImageView, Platform, Reason, platform_list, pod::UserRule},
    support::excerpt,
};

/// Fails if no node that the pod may land on can run the image, or the kubelet refuses its user.
pub fn check_runnable(
    view: &ImageView,
    query: &ConfigQuery,
    user: UserRule,
    runs_anywhere: bool,
) -> Result<(), Failure> {
    if runs_anywhere || !view.runs_on.is_empty() {
        return view.check_user(user);
    }
    let wanted = platform_list(query.platforms.iter());
    let offered = platform_list(view.platforms.iter());
    Err(Reason::PlatformNotFound.because(format!(
        "the pod may land on {wanted} (by its selector, the Nodes and --platforms), but the image offers {offered}"
    )))
}

/// A list of bounded length, for a message or a label.
pub fn platform_names(platforms: &[Platform]) -> String {
    excerpt(&platforms.iter().map(Platform::as_str).collect::<Vec<_>>().join(","))
}
