//! What the administrator has asked of admission.

use std::str::FromStr;

use crate::image::Reason;

/// What `--admit` and the flags beside it ask for.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub pin: bool,
    pub platforms: bool,
    pub pullable: bool,
    /// Whether each image must meet the trust policy, and be named by the digest that did.
    pub signed: bool,
    /// Whether to admit an image whose signatures an outage keeps from being checked.
    pub admits_unverified_on_outage: bool,
    /// Whether to refuse a pod with an image that could not be judged.
    pub deny_on_outage: bool,
    /// Operators that would take a pinned image for a changed one, and replace the pod for ever.
    pub unpinned_owners: Vec<GroupKind>,
}

/// A kind of custom resource, written `KIND.GROUP`.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupKind {
    pub group: String,
    pub kind: String,
}

impl Rules {
    /// Whether to refuse an image that must be signed, and is not known to be.
    pub(super) fn refuse_unverified(&self, reason: Reason) -> bool {
        self.signed && !(reason.is_transient() && self.admits_unverified_on_outage)
    }

    /// Only a transient failure is an outage. A pod's author can bring about any other at will.
    pub(super) fn refuse(&self, reason: Reason) -> bool {
        use Reason::*;
        match reason {
            _ if reason.is_transient() => self.deny_on_outage,
            TooLarge => true,
            // The daemon's own settings are in the way, so nothing is known of the image.
            NamespaceNotAllowed | RegistryNotAllowed | SecretUnreadable | NoCluster | TlsFailed => {
                self.pullable || self.deny_on_outage
            }
            // Without `pullable`, the node may hold the image, or credentials of its own.
            _ => self.pullable,
        }
    }
}

impl FromStr for GroupKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
        };
        match text.split_once('.') {
            Some((kind, group)) if is_name(kind) && is_name(group) => {
                Ok(Self { group: group.to_ascii_lowercase(), kind: kind.to_owned() })
            }
            _ => Err("write KIND.GROUP, such as Cluster.postgresql.cnpg.io"),
        }
    }
}
