//! Ways in which a node may do other than an answer says.

use std::borrow::Cow;

use crate::proto;

/// The names are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaveatReason {
    NodeMayHoldOlder,
    NeverPulled,
    PlatformsDiffer,
    PlatformUnread,
    AmbiguousImage,
    MirrorUnread,
    LayersEncrypted,
    NodeConfigUnknown,
    RuntimesDiffer,
}

/// A way in which what a node runs may differ from the answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Caveat {
    pub reason: CaveatReason,
    pub message: Cow<'static, str>,
}

impl CaveatReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NodeMayHoldOlder => "NODE_MAY_HOLD_OLDER",
            Self::NeverPulled => "NEVER_PULLED",
            Self::PlatformsDiffer => "PLATFORMS_DIFFER",
            Self::PlatformUnread => "PLATFORM_UNREAD",
            Self::AmbiguousImage => "AMBIGUOUS_IMAGE",
            Self::MirrorUnread => "MIRROR_UNREAD",
            Self::LayersEncrypted => "LAYERS_ENCRYPTED",
            Self::NodeConfigUnknown => "NODE_CONFIG_UNKNOWN",
            Self::RuntimesDiffer => "RUNTIMES_DIFFER",
        }
    }

    pub fn because(self, message: impl Into<Cow<'static, str>>) -> Caveat {
        Caveat { reason: self, message: message.into() }
    }
}

impl From<Caveat> for proto::Caveat {
    fn from(caveat: Caveat) -> Self {
        Self { reason: caveat.reason.as_str().to_owned(), message: caveat.message.into_owned() }
    }
}
