//! What was read of a pod's images, as text that a CEL expression can take apart.

use std::{collections::BTreeSet, time::SystemTime};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    image::{
        Fact, ImageView, Pick, Platform,
        pod::{Launch, PodImage, Role},
        standard_labels,
    },
    resolver::pod::{Lookup, PodResolution},
    signatures::Verification,
};

/// So that an image's text holds no separator, and nothing that the kubelet would expand.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');
/// With these, an image's author cannot fill the 256 KiB that a pod's annotations may hold.
const MAX_WORDS: usize = 32;
const MAX_WORD_CHARS: usize = 64;

/// Facts and their values, in order. One may come twice, as a variable can in a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts(Vec<(Fact, String)>);

impl FromIterator<(Fact, String)> for Facts {
    fn from_iter<I: IntoIterator<Item = (Fact, String)>>(facts: I) -> Self {
        let mut facts = Vec::from_iter(facts);
        facts.sort();
        Self(facts)
    }
}

impl Facts {
    /// An image that could not be read, or would not start, has an entry only in [`Fact::Failures`].
    pub fn of(resolution: &PodResolution, is_replacement: bool) -> Self {
        let mut facts = Self::default();
        let nodes = resolution.common_platforms();
        for (image, lookup) in resolution.images() {
            let Some(lookup) = lookup.filter(|lookup| lookup.stands_for(image)) else { continue };
            let words = match lookup.launch(image, &nodes) {
                Ok(launch) => describe(image, lookup, &launch).into_iter().flatten().collect(),
                Err(failure) => vec![(Fact::Failures, vec![failure.reason.as_str().to_owned()])],
            };
            for (fact, words) in words.into_iter().filter(|(_, it)| !it.is_empty()) {
                facts.add_entry(fact, &entry_name(image), &words.join(" "));
            }
        }
        if is_replacement {
            facts.set(Fact::Replacement, "true".to_owned());
        }
        facts
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Fact, &str)> {
        self.0.iter().map(|(fact, value)| (*fact, value.as_str()))
    }

    pub fn get(&self, wanted: Fact) -> Option<&str> {
        self.iter().find(|(fact, _)| *fact == wanted).map(|(_, value)| value)
    }

    pub fn set(&mut self, fact: Fact, value: String) {
        self.0.retain(|(other, _)| *other != fact);
        self.0.push((fact, value));
        self.0.sort();
    }

    /// Each fact, name and value of those that have an entry for each image.
    pub fn entries(&self) -> impl Iterator<Item = (Fact, &str, &str)> {
        self.iter().filter(|(fact, _)| fact.is_per_image()).flat_map(|(fact, list)| {
            let entries = list.split(',').filter_map(|entry| entry.split_once('='));
            entries.map(move |(name, value)| (fact, name, value))
        })
    }

    pub fn add_entry(&mut self, fact: Fact, name: &str, value: &str) {
        match self.0.iter_mut().find(|(other, _)| *other == fact) {
            Some((_, list)) => list.extend([",", name, "=", value]),
            None => self.set(fact, format!("{name}={value}")),
        }
    }

    pub fn set_admitted(&mut self, time: SystemTime) {
        self.set(Fact::Admitted, humantime::format_rfc3339_seconds(time).to_string());
    }

    pub fn admitted(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(self.get(Fact::Admitted)?).ok()
    }
}

/// The API server checks a name only after the webhooks that patch, so it is escaped too.
pub fn entry_name(image: &PodImage) -> String {
    let name = utf8_percent_encode(image.name, ESCAPED);
    if image.role == Role::Volume { format!("volume:{name}") } else { name.to_string() }
}

fn describe(
    image: &PodImage,
    lookup: &Lookup,
    launch: &Launch,
) -> Option<[(Fact, Vec<String>); 7]> {
    let read = lookup.read.as_ref()?;
    let view = read.value.view()?;
    let caveats = view.caveats.iter().chain(&read.provenance.caveat).chain(&launch.caveat);
    let caveats = caveats.map(|caveat| caveat.reason.as_str().to_owned());
    let platforms = view.platforms.iter().map(|platform| word(platform.as_str()));
    Some([
        (Fact::Digests, Vec::from_iter(read.value.digest().map(str::to_owned))),
        (Fact::Users, users(image, view)),
        (Fact::Platforms, distinct(platforms).take(MAX_WORDS).collect()),
        (Fact::Built, Vec::from_iter(built(view))),
        (Fact::Labels, standard_labels(picks(view)).into_iter().map(str::to_owned).collect()),
        (Fact::Caveats, distinct(caveats).collect()),
        (Fact::Signatures, Vec::from_iter(lookup.verification.as_ref().map(status_word))),
    ])
}

fn status_word(verification: &Verification) -> String {
    let status = verification.status().as_str_name();
    status.trim_start_matches("VERIFICATION_STATUS_").to_ascii_lowercase()
}

/// The image of each platform that the pod may land on.
fn picks(view: &ImageView) -> impl Iterator<Item = &Pick> {
    [&view.chosen].into_iter().chain(view.others())
}

/// Whom the container runs as on each of those platforms: an id, or else a name.
fn users(image: &PodImage, view: &ImageView) -> Vec<String> {
    if image.role == Role::Volume {
        return Vec::new();
    }
    let user_of = |pick: &Pick| {
        let stated = pick.image.summary().user;
        if pick.platform().is_some_and(Platform::is_windows) {
            return format!("windows:{}", word(&stated));
        }
        if let Some(id) = image.run_as_user {
            return id.to_string();
        }
        match stated.split(':').next().unwrap_or_default() {
            "" => "0".to_owned(),
            user => match user.parse::<i64>() {
                Ok(id) => id.to_string(),
                // Or a long name could be cut down to what looks like an id.
                Err(_) => format!("name:{}", word(user)),
            },
        }
    };
    distinct(picks(view).map(user_of)).collect()
}

/// When the oldest of those images was built, if they all say.
fn built(view: &ImageView) -> Option<String> {
    let times = picks(view).map(|pick| pick.image.summary().created.map(|time| time.seconds));
    // `None` sorts first.
    let oldest = times.min()??;
    jiff::Timestamp::from_second(oldest).ok().map(|time| time.to_string())
}

fn word(text: &str) -> String {
    let start: String = text.chars().take(MAX_WORD_CHARS).collect();
    utf8_percent_encode(&start, ESCAPED).to_string()
}

fn distinct(words: impl Iterator<Item = String>) -> impl Iterator<Item = String> {
    BTreeSet::from_iter(words).into_iter()
}
