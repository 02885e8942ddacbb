//! One platform's image: its manifest and config, encoded once for every reply.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use prost::Message;
use serde::de::IgnoredAny;

use super::{
    InvalidContent, Manifest, Platform,
    manifest::{StringMap, check_density, platform_in},
    packed::Packed,
    proto,
};
use crate::support::json::{JsonError, Object};

#[derive(Debug)]
pub struct Image {
    pub platform: Option<Platform>,
    /// A `proto::ImageConfig` without its raw fields.
    encoded: Box<[u8]>,
    raw_manifest: Packed,
    raw_config: Packed,
}

/// Lends an image's encoding to a reply on the image's own reference count, which a hit has already loaded.
struct Encoded(Arc<Image>);

impl AsRef<[u8]> for Encoded {
    fn as_ref(&self) -> &[u8] {
        &self.0.encoded
    }
}

/// The fields of `proto::ImageConfig` that the daemon itself acts on.
#[derive(Message)]
pub struct Summary {
    #[prost(string, repeated, tag = "4")]
    pub entrypoint: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub cmd: Vec<String>,
    #[prost(message, optional, tag = "13")]
    pub created: Option<prost_types::Timestamp>,
}

impl Image {
    pub fn parse(manifest: &Manifest, raw_config: &[u8]) -> Result<Self, InvalidContent> {
        check_density(raw_config)?;
        let layers = manifest.layers.iter();
        let layers =
            layers.map(|layer| proto::Descriptor { annotations: BTreeMap::new(), ..layer.into() });
        let config = proto::ImageConfig {
            manifest_digest: manifest.digest.to_string(),
            config_digest: manifest.config.digest.to_string(),
            annotations: manifest.annotations.clone(),
            layers: layers.collect(),
            ..read_config(raw_config).map_err(InvalidContent::Config)?
        };
        Ok(Self::new(&config, &manifest.raw, raw_config))
    }

    pub fn new(config: &proto::ImageConfig, raw_manifest: &[u8], raw_config: &[u8]) -> Self {
        let encoded = config.encode_to_vec().into_boxed_slice();
        Self {
            platform: config.platform.parse().ok(),
            raw_manifest: Packed::new(raw_manifest, &encoded),
            raw_config: Packed::new(raw_config, &encoded),
            encoded,
        }
    }

    /// The wire form. `platform` is what an index listed it under, often with a variant that the
    /// config lacks.
    pub fn encode(self: &Arc<Self>, platform: Option<&Platform>, include_raw: bool) -> Bytes {
        let platform = platform.filter(|listed| Some(*listed) != self.platform.as_ref());
        if platform.is_none() && !include_raw {
            return Bytes::from_owner(Encoded(self.clone()));
        }
        // Protobuf merges concatenated messages, the later field winning.
        let extra = proto::ImageConfig {
            platform: platform.map(Platform::to_string).unwrap_or_default(),
            raw_manifest: if include_raw { self.raw_manifest() } else { Bytes::new() },
            raw_config: if include_raw { self.raw_config() } else { Bytes::new() },
            ..Default::default()
        };
        [&self.encoded[..], &extra.encode_to_vec()].concat().into()
    }

    pub fn summary(&self) -> Summary {
        // Only `new` makes these bytes, so they always decode.
        Summary::decode(&*self.encoded).unwrap_or_default()
    }

    pub fn raw_manifest(&self) -> Bytes {
        self.raw_manifest.unpack(&self.encoded)
    }

    pub fn raw_config(&self) -> Bytes {
        self.raw_config.unpack(&self.encoded)
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + 128
            + self.encoded.len()
            + self.raw_manifest.weight()
            + self.raw_config.weight()
    }
}

/// The fields of an `ImageConfig` that come from the config blob.
pub fn read_config(raw: &[u8]) -> Result<proto::ImageConfig, JsonError> {
    // Go replaces invalid UTF-8 rather than refusing the image.
    let text = String::from_utf8_lossy(raw);
    let file = Object::parse(text.as_bytes())?;
    let runtime: Object = file.get("config")?;
    let words = |name| -> Result<Vec<String>, JsonError> {
        let words: Vec<Option<String>> = runtime.get(name)?;
        Ok(words.into_iter().map(Option::unwrap_or_default).collect())
    };
    let keys = |name| {
        runtime.get::<BTreeMap<String, IgnoredAny>>(name).map(|set| set.into_keys().collect())
    };
    let created = file
        .get::<String>("created")
        .ok()
        .and_then(|time| time.parse::<prost_types::Timestamp>().ok());
    Ok(proto::ImageConfig {
        platform: platform_in(&file)?.as_ref().map(Platform::to_string).unwrap_or_default(),
        entrypoint: words("Entrypoint")?,
        cmd: words("Cmd")?,
        env: words("Env")?,
        user: runtime.get("User")?,
        working_dir: runtime.get("WorkingDir")?,
        labels: runtime.get::<StringMap>("Labels")?.0,
        exposed_ports: keys("ExposedPorts")?,
        volumes: keys("Volumes")?,
        stop_signal: runtime.get("StopSignal")?,
        created: created.filter(|time| REPORTABLE_SECONDS.contains(&time.seconds)),
        ..Default::default()
    })
}

/// After year 1, which Go writes for "no time", and within what a protobuf Timestamp may hold.
const REPORTABLE_SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_799..=253_402_300_799;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nulls_and_any_field_case_are_read() {
        let config = read_config(
            br#"{"OS":"linux","architecture":"arm","variant":null,"rootfs":null,"Config":{"user":"1000",
            "ENTRYPOINT":["/app"],"Cmd":null,"Labels":{"a":null},"Volumes":{"/data":null}}}"#,
        )
        .unwrap();
        assert_eq!((config.platform.as_str(), config.user.as_str()), ("linux/arm", "1000"));
        assert_eq!((config.entrypoint, config.cmd), (vec!["/app".to_owned()], vec![]));
        assert_eq!((config.labels["a"].as_str(), config.volumes), ("", vec!["/data".to_owned()]));
    }

    #[test]
    fn the_creation_time_is_reported_as_stored() {
        let seconds =
            |json: &str| read_config(json.as_bytes()).unwrap().created.map(|time| time.seconds);
        assert_eq!(seconds(r#"{"created":"1970-01-01T00:00:00Z"}"#), Some(0));
        assert_eq!(seconds(r#"{"created":"1970-01-01T02:00:01.5+01:00"}"#), Some(3601));
        assert_eq!(seconds(r#"{"created":"0001-01-01T00:00:00Z"}"#), None);
        assert_eq!(seconds("{}"), None);
    }
}
