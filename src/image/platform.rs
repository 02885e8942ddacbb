//! Platforms, and which images a node of one platform runs, by containerd's rules.

use std::{
    fmt,
    str::FromStr,
    sync::{Arc, LazyLock},
};

/// `os/architecture[/variant]`, as written but in lower case, and for Windows perhaps a build.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Platform(Held);

/// A common platform is never held as `Other`, so equal platforms are equal here.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Held {
    Common(&'static PlatformParts),
    Other(Arc<PlatformParts>),
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct PlatformParts {
    cpu: Cpu,
    build: Option<Build>,
    os_length: usize,
    name: Box<str>,
}

/// Every cached index lists some of these, and none needs its own copy.
static COMMON: LazyLock<[PlatformParts; 11]> = LazyLock::new(|| {
    [
        "linux/amd64",
        "linux/arm64",
        "linux/arm64/v8",
        "linux/arm/v7",
        "linux/arm/v6",
        "linux/arm/v5",
        "linux/386",
        "linux/ppc64le",
        "linux/riscv64",
        "linux/s390x",
        "windows/amd64",
    ]
    .map(|name| PlatformParts::new(name.into(), None))
});

/// The text is not of the form `os/architecture[/variant]`.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "a platform is os/architecture[/variant], such as linux/amd64, linux/arm/v7 or windows(10.0.20348)/amd64"
)]
pub struct InvalidPlatform;

/// An architecture with aliases and defaults resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Cpu {
    I386,
    Amd64(u8),
    Arm(u8),
    Arm64(u8, u8),
    /// Matches only the same name.
    Other,
}

/// The major, minor and build numbers of Windows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Build(u8, u8, u16);

impl Platform {
    /// As an index or config states it. `None` if no node would take it for its own.
    pub fn new(os: &str, architecture: &str, variant: &str) -> Option<Self> {
        // Go lowers these two letters to ASCII ones.
        let lower =
            |text: &str| text.replace('\u{130}', "i").replace('\u{212a}', "k").to_ascii_lowercase();
        let [os, architecture, variant] =
            [if os.is_empty() { "linux" } else { os }, architecture, variant].map(lower);
        let is_word = |part: &str| {
            (1..=32).contains(&part.len())
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
        };
        let name = match &*architecture {
            _ if !is_word(&os) || !is_word(&architecture) => return None,
            _ if variant.is_empty() => format!("{os}/{architecture}"),
            // containerd overwrites the variant of these aliases, whatever it was.
            "i386" | "armhf" | "armel" => format!("{os}/{architecture}"),
            _ if is_word(&variant) => format!("{os}/{architecture}/{variant}"),
            _ => return None,
        };
        Some(Self(match COMMON.iter().find(|common| *common.name == name) {
            Some(common) => Held::Common(common),
            None => Held::Other(Arc::new(PlatformParts::new(name.into(), None))),
        }))
    }

    /// Only Windows has a use for it. One that does not parse suits no node of a known build.
    pub fn with_os_version(self, version: &str) -> Self {
        if version.is_empty() || !self.is_windows() {
            return self;
        }
        self.with_build(Build::parse(version).unwrap_or_default())
    }

    /// Without the build.
    pub fn as_str(&self) -> &str {
        &self.spec().name
    }

    pub fn os(&self) -> &str {
        match &self.as_str()[..self.spec().os_length] {
            "macos" => "darwin",
            os => os,
        }
    }

    pub fn is_windows(&self) -> bool {
        self.os() == "windows"
    }

    /// As the `node.kubernetes.io/windows-build` label spells it.
    pub fn windows_build(&self) -> Option<String> {
        self.spec().build.map(|Build(major, minor, build)| format!("{major}.{minor}.{build}"))
    }

    /// The architecture as the `kubernetes.io/arch` label spells it.
    pub fn architecture(&self) -> &str {
        match self.spec().cpu {
            Cpu::I386 => "386",
            Cpu::Amd64(_) => "amd64",
            Cpu::Arm(_) => "arm",
            Cpu::Arm64(..) => "arm64",
            Cpu::Other => self.as_str().split('/').nth(1).unwrap_or_default(),
        }
    }

    /// The version of a 32-bit Arm.
    pub fn arm_level(&self) -> Option<u8> {
        if let Cpu::Arm(level) = self.spec().cpu { Some(level) } else { None }
    }

    /// Whether nodes of both have the same `kubernetes.io/os` and `kubernetes.io/arch` labels.
    pub fn has_same_labels(&self, other: &Self) -> bool {
        self.os() == other.os() && self.architecture() == other.architecture()
    }

    /// What a node's labels say of it: no variant, and no build.
    pub fn as_labelled(&self) -> Option<Self> {
        Self::new(self.os(), self.architecture(), "")
    }

    /// Build attestations are filed under `unknown/unknown`.
    pub fn is_runnable(&self) -> bool {
        self.os() != "unknown" && self.architecture() != "unknown"
    }

    /// How far `image` is from what this node prefers; lower is better. `None` if it cannot run here.
    pub fn distance(&self, image: &Self) -> Option<u32> {
        const OTHER_FAMILY: u32 = 1000;
        let (own, other) = (self.spec(), image.spec());
        let steps = |from: u8, to: u8| from.checked_sub(to).map(u32::from);
        match (own.cpu, other.cpu) {
            _ if self.os() != image.os() => None,
            _ if own.build.zip(other.build).is_some_and(|(host, image)| !host.runs(image)) => None,
            (Cpu::Other, _) => {
                (own.name[own.os_length..] == other.name[other.os_length..]).then_some(0)
            }
            (node, image) if node == image => Some(0),
            (Cpu::Amd64(node), Cpu::Amd64(image @ 1..))
            | (Cpu::Arm(node), Cpu::Arm(image @ 5..)) => steps(node, image),
            (Cpu::Amd64(_), Cpu::I386) => Some(OTHER_FAMILY),
            (Cpu::Arm64(major, node), Cpu::Arm64(image_major, image)) if major == image_major => {
                steps(node, image)
            }
            // Armv9.N includes Armv8.(N+5).
            (Cpu::Arm64(9, node), Cpu::Arm64(8, image)) => {
                Some(OTHER_FAMILY / 2 + steps(node.saturating_add(5), image)?)
            }
            (Cpu::Arm64(..), Cpu::Arm(image @ 5..)) => Some(OTHER_FAMILY + steps(8, image)?),
            _ => None,
        }
    }

    /// Whether `image` suits this node only as an older architecture, which not every runtime pulls.
    pub fn falls_back_to(&self, image: &Self) -> bool {
        match (self.spec().cpu, image.spec().cpu) {
            (Cpu::Amd64(_), Cpu::Amd64(_)) | (Cpu::Arm64(..), Cpu::Arm64(..)) => false,
            (node, image) => node != image,
        }
    }

    /// If this is Windows of no known build, the same at each build that `offered` has an image for.
    pub fn at_builds_of(&self, offered: &[Self]) -> Vec<Self> {
        if self.spec().build.is_some() || !self.is_windows() {
            return Vec::new();
        }
        let suitable = offered.iter().filter(|image| self.distance(image).is_some());
        suitable.filter_map(|image| Some(self.with_build(image.spec().build?))).collect()
    }

    /// Whether this is Windows of no known build, and `offered` suits only some that are in use.
    pub fn depends_on_build(&self, offered: &[Self]) -> bool {
        let is_served = |build: u16| {
            let node = self.with_build(Build(10, 0, build));
            offered.iter().any(|image| node.distance(image).is_some())
        };
        let is_open = !self.at_builds_of(offered).is_empty();
        is_open && ![Build::SERVER_2019, Build::FIRST_STABLE].into_iter().all(is_served)
    }

    /// The bytes that it holds outside itself.
    pub fn weight(&self) -> usize {
        match &self.0 {
            Held::Common(_) => 0,
            Held::Other(spec) => 16 + size_of::<PlatformParts>() + spec.name.len(),
        }
    }

    fn with_build(&self, build: Build) -> Self {
        Self(Held::Other(Arc::new(PlatformParts::new(self.as_str().into(), Some(build)))))
    }

    fn spec(&self) -> &PlatformParts {
        match &self.0 {
            Held::Common(spec) => spec,
            Held::Other(spec) => spec,
        }
    }
}

impl PlatformParts {
    fn new(name: Box<str>, build: Option<Build>) -> Self {
        let mut parts = name.split('/');
        let [os, architecture, variant] = [(); 3].map(|()| parts.next().unwrap_or(""));
        // containerd compares variants as text, so only its own spellings count.
        let cpu = match (architecture, variant.as_bytes()) {
            ("386" | "i386", b"") => Cpu::I386,
            ("amd64" | "x86_64" | "x86-64", b"") => Cpu::Amd64(1),
            ("amd64" | "x86_64" | "x86-64", [b'v', level @ b'1'..=b'9']) => {
                Cpu::Amd64(level - b'0')
            }
            ("arm64" | "aarch64", b"" | b"8" | b"v8") => Cpu::Arm64(8, 0),
            ("arm64" | "aarch64", b"9" | b"9.0" | b"v9") => Cpu::Arm64(9, 0),
            ("arm64" | "aarch64", [b'v', major @ (b'8' | b'9'), b'.', minor @ b'0'..=b'9']) => {
                Cpu::Arm64(major - b'0', minor - b'0')
            }
            ("armhf" | "arm", b"") => Cpu::Arm(7),
            ("armel", b"") => Cpu::Arm(6),
            ("arm", [level @ b'5'..=b'8'] | [b'v', level @ b'5'..=b'8']) => Cpu::Arm(level - b'0'),
            _ => Cpu::Other,
        };
        Self { cpu, build, os_length: os.len(), name }
    }
}

impl Build {
    /// The oldest that Kubernetes supports.
    const SERVER_2019: u16 = 17763;
    /// From Windows Server 2022 on, a host runs the images of earlier builds back to that one.
    const FIRST_STABLE: u16 = 20348;

    fn parse(version: &str) -> Option<Self> {
        let mut parts = version.split('.').take_while(|part| !part.starts_with('+'));
        Some(Self(
            parts.next()?.parse().ok()?,
            parts.next()?.parse().ok()?,
            parts.next()?.parse().ok()?,
        ))
    }

    fn runs(self, image: Self) -> bool {
        (self.0, self.1) == (image.0, image.1)
            && (self.2.min(Self::FIRST_STABLE)..=self.2).contains(&image.2)
    }
}

impl FromStr for Platform {
    type Err = InvalidPlatform;

    fn from_str(text: &str) -> Result<Self, InvalidPlatform> {
        if let Some(common) = COMMON.iter().find(|common| &*common.name == text) {
            return Ok(Self(Held::Common(common)));
        }
        let parts: Vec<_> = text.splitn(4, '/').collect();
        let (os, architecture, variant) = match parts[..] {
            _ if parts.contains(&"") => return Err(InvalidPlatform),
            [os, architecture] => (os, architecture, ""),
            [os, architecture, variant] => (os, architecture, variant),
            _ => return Err(InvalidPlatform),
        };
        let platform = match os.strip_suffix(')').and_then(|os| os.split_once('(')) {
            None => Self::new(os, architecture, variant),
            Some((os, version)) => Self::new(os, architecture, variant)
                .filter(Self::is_windows)
                .and_then(|windows| Some(windows.with_build(Build::parse(version)?))),
        };
        platform.ok_or(InvalidPlatform)
    }
}

/// With the build, in containerd's notation.
impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (os, rest) = self.as_str().split_at(self.spec().os_length);
        match self.windows_build() {
            Some(build) => write!(f, "{os}({build}){rest}"),
            None => f.write_str(self.as_str()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::cases;

    fn choose<'a>(node: &str, offered: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
        let node: Platform = node.parse().unwrap();
        let runnable = offered
            .into_iter()
            .filter_map(|text| Some((node.distance(&text.parse().unwrap())?, text)));
        runnable.min_by_key(|(distance, _)| *distance).map(|(_, text)| text)
    }

    #[test]
    fn nodes_choose_as_containerd_does() {
        for case in cases("platforms") {
            let offered = case["offered"].as_array().unwrap().iter().map(|p| p.as_str().unwrap());
            assert_eq!(
                choose(case["want"].as_str().unwrap(), offered),
                case["chosen"].as_str(),
                "{case}"
            );
        }
    }

    #[test]
    fn arm64_variants_count_down() {
        let offered = ["linux/arm/v7", "linux/arm64", "linux/arm64/v8.2", "linux/arm64/v9.1"];
        assert_eq!(choose("linux/arm64/v9", offered), Some("linux/arm64/v8.2"));
        assert_eq!(choose("linux/arm64/v8.1", offered), Some("linux/arm64"));
    }

    #[test]
    fn windows_runs_its_own_build_and_from_2022_on_earlier_ones() {
        let (ltsc2019, ltsc2022) = ("windows(10.0.17763.99)/amd64", "windows(10.0.20348)/amd64");
        for (node, chosen) in [
            ("windows/amd64", Some(ltsc2019)),
            ("windows(10.0.17763)/amd64", Some(ltsc2019)),
            ("windows(10.0.19041)/amd64", None),
            ("windows(10.0.20348)/amd64", Some(ltsc2022)),
            ("windows(10.0.26100)/amd64", Some(ltsc2022)),
        ] {
            assert_eq!(choose(node, [ltsc2019, ltsc2022]), chosen, "{node}");
        }
        assert_eq!(ltsc2022.parse::<Platform>().unwrap().to_string(), ltsc2022);
        assert!("linux(10.0.1)/amd64".parse::<Platform>().is_err());
    }
}
