//! The names under which admission tells a policy what it read.

/// One thing that admission writes on a pod. docs/enforcing.md gives each one's form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    Digests,
    Users,
    Platforms,
    Built,
    Labels,
    Caveats,
    Signatures,
    Failures,
    Replacement,
    Admitted,
    Seal,
}

impl Fact {
    pub const ALL: [Self; 11] = [
        Self::Digests,
        Self::Users,
        Self::Platforms,
        Self::Built,
        Self::Labels,
        Self::Caveats,
        Self::Signatures,
        Self::Failures,
        Self::Replacement,
        Self::Admitted,
        Self::Seal,
    ];

    pub fn annotation(self) -> &'static str {
        match self {
            Self::Digests => "imgmeta/digests",
            Self::Users => "imgmeta/users",
            Self::Platforms => "imgmeta/platforms",
            Self::Built => "imgmeta/built",
            Self::Labels => "imgmeta/labels",
            Self::Caveats => "imgmeta/caveats",
            Self::Signatures => "imgmeta/signatures",
            Self::Failures => "imgmeta/failures",
            Self::Replacement => "imgmeta/replacement",
            Self::Admitted => "imgmeta/admitted",
            Self::Seal => "imgmeta/seal",
        }
    }

    /// Its name in an ephemeral container's environment, since adding one changes no annotation.
    pub fn variable(self) -> String {
        self.annotation().replace('/', ".")
    }

    pub fn of_annotation(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|fact| fact.annotation() == key)
    }

    pub fn of_variable(name: &str) -> Option<Self> {
        let name = name.strip_prefix("imgmeta.")?;
        Self::ALL.into_iter().find(|fact| fact.annotation().strip_prefix("imgmeta/") == Some(name))
    }

    /// Whether its value has an entry for each image: `NAME=VALUE,NAME=VALUE`.
    pub fn is_per_image(self) -> bool {
        !matches!(self, Self::Replacement | Self::Admitted | Self::Seal)
    }
}
