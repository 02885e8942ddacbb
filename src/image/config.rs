//! One platform's image: its manifest and config, encoded once for every reply.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use super::{
    Descriptor, Digest, DocumentKind, InvalidContent, InvalidImage, Manifest, ManifestHeader,
    Platform, Process, check_density, image_spec::ConfigFile, packed::Packed,
};
use crate::proto;
use crate::support::go_json::{self, Decoded, Empty, Map, Text};

/// A larger config is shared between replies rather than unpacked for each.
const MAX_PACKED_BYTES: usize = 16 << 10;

/// One platform's manifest and config, decoded and ready to send.
#[derive(Clone, Debug)]
pub struct Image {
    pub platform: Option<Platform>,
    /// The manifest's, with the config's flaw and ambiguity too.
    pub header: ManifestHeader,
    pub process: Process,
    /// A `proto::ImageConfig` without its raw fields.
    encoded: Encoded,
    raw_manifest: Packed,
    /// Empty once slimmed.
    raw_config: Bytes,
}

#[derive(Clone, Debug)]
enum Encoded {
    Packed(Packed),
    Plain(Bytes),
}

/// The fields of `proto::ImageConfig` that the daemon itself acts on.
#[derive(Message)]
pub struct Summary {
    #[prost(string, tag = "2")]
    pub manifest_digest: String,
    #[prost(string, tag = "3")]
    pub config_digest: String,
    #[prost(string, repeated, tag = "4")]
    pub entrypoint: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub cmd: Vec<String>,
    #[prost(string, tag = "7")]
    pub user: String,
    #[prost(message, optional, tag = "13")]
    pub created: Option<prost_types::Timestamp>,
}

impl Image {
    pub fn parse(manifest: &Manifest, raw_config: &[u8]) -> Result<Self, InvalidContent> {
        let Decoded { value: file, is_ambiguous } = decode(raw_config)?;
        let layers = manifest.layers.iter();
        let layer_count = layers.clone().filter(|layer| layer.is_layer()).count();
        let diff_ids = &file.rootfs.diff_ids;
        let mut header = manifest.header;
        header.is_ambiguous |= is_ambiguous;
        if diff_ids.len() != layer_count || diff_ids.iter().any(|id| id.parse::<Digest>().is_err())
        {
            header.defect.get_or_insert(InvalidImage::DiffIds);
        }
        let platform = Platform::new(&file.os, &file.architecture, &file.variant)
            .map(|platform| platform.with_os_version(&file.os_version));
        let layers =
            layers.map(|layer| proto::Descriptor { annotations: BTreeMap::new(), ..layer.into() });
        let from_manifest = proto::ImageConfig {
            manifest_digest: manifest.digest.to_string(),
            config_digest: manifest.config.digest.to_string(),
            annotations: manifest.annotations.clone(),
            layers: layers.collect(),
            ..Default::default()
        };
        let encoded = encode(&file, platform.as_ref(), from_manifest);
        let process = Process {
            has_encrypted_layer: manifest.layers.iter().any(Descriptor::is_encrypted_layer),
            ..Process::of(&file.config, layer_count > 0)
        };
        drop(file);
        Ok(Self::new(platform, header, process, encoded, [&manifest.raw, raw_config]))
    }

    /// An image that the operator describes, with no manifest.
    pub fn stated(platform: Platform, raw_config: &[u8]) -> Result<Self, InvalidContent> {
        let file = decode(raw_config)?.value;
        let encoded = encode(&file, Some(&platform), proto::ImageConfig::default());
        let (header, process) =
            (ManifestHeader::sound(DocumentKind::Manifest), Process::of(&file.config, true));
        Ok(Self::new(Some(platform), header, process, encoded, [&[], raw_config]))
    }

    /// Stands for an artifact in a volume. It has a digest and nothing else.
    pub fn of_artifact(manifest: &Manifest) -> Self {
        let manifest_digest = manifest.digest.to_string();
        let encoded = proto::ImageConfig { manifest_digest, ..Default::default() }.encode_to_vec();
        Self::new(None, manifest.header, Process::default(), encoded, [&[], &[]])
    }

    fn new(
        platform: Option<Platform>,
        header: ManifestHeader,
        process: Process,
        encoded: Vec<u8>,
        [raw_manifest, raw_config]: [&[u8]; 2],
    ) -> Self {
        let (raw_manifest, encoded) = if encoded.len() <= MAX_PACKED_BYTES {
            (Packed::new(raw_manifest, &encoded), Encoded::Packed(Packed::new(&encoded, &[])))
        } else {
            (Packed::new(raw_manifest, &[]), Encoded::Plain(encoded.into_boxed_slice().into()))
        };
        let raw_config = Bytes::copy_from_slice(raw_config);
        Self { platform, header, process, encoded, raw_manifest, raw_config }
    }

    /// The wire form. `platform` is what an index listed it under, often with a variant that the
    /// config lacks. With `raw_config`, both raw fields are filled.
    pub fn encode(&self, platform: Option<&Platform>, raw_config: Option<&Bytes>) -> Bytes {
        let encoded = match &self.encoded {
            Encoded::Packed(packed) => packed.unpack(&[]),
            Encoded::Plain(plain) => plain.clone(),
        };
        let own = self.platform.as_ref().map(Platform::as_str);
        let platform = platform.map(Platform::as_str).filter(|listed| Some(*listed) != own);
        if platform.is_none() && raw_config.is_none() {
            return encoded;
        }
        // Protobuf merges concatenated messages, the later field winning.
        let extra = proto::ImageConfig {
            platform: platform.unwrap_or_default().to_owned(),
            raw_manifest: raw_config.map(|_| self.raw_manifest()).unwrap_or_default(),
            raw_config: raw_config.cloned().unwrap_or_default(),
            ..Default::default()
        };
        let mut merged = Vec::with_capacity(encoded.len() + extra.encoded_len());
        merged.extend_from_slice(&encoded);
        append(&mut merged, &extra);
        merged.into()
    }

    pub fn summary(&self) -> Summary {
        // Only this file makes these bytes, so they always decode.
        Summary::decode(self.encode(None, None)).unwrap_or_default()
    }

    pub fn raw_manifest(&self) -> Bytes {
        match &self.encoded {
            Encoded::Packed(packed) => self.raw_manifest.unpack(&packed.unpack(&[])),
            Encoded::Plain(_) => self.raw_manifest.unpack(&[]),
        }
    }

    /// Empty for an image from the cache.
    pub fn raw_config(&self) -> Bytes {
        self.raw_config.clone()
    }

    pub(super) fn is_whole(&self) -> bool {
        !self.raw_config.is_empty()
    }

    pub(super) fn slimmed(&self) -> Self {
        Self { raw_config: Bytes::new(), ..self.clone() }
    }

    pub fn weight(&self) -> usize {
        let encoded = match &self.encoded {
            Encoded::Packed(packed) => packed.weight(),
            Encoded::Plain(plain) => plain.len(),
        };
        // The reference counts, and the allocator's rounding.
        const OVERHEAD: usize = 96;
        size_of::<Self>()
            + OVERHEAD
            + self.platform.as_ref().map_or(0, Platform::weight)
            + encoded
            + self.raw_manifest.weight()
            + self.raw_config.len()
    }
}

fn decode(raw: &[u8]) -> Result<Decoded<ConfigFile<'_>>, InvalidContent> {
    check_density(raw)?;
    go_json::decode(raw).map_err(InvalidContent::Config)
}

fn encode(file: &ConfigFile, platform: Option<&Platform>, rest: proto::ImageConfig) -> Vec<u8> {
    let runtime = &file.config;
    let words = |words: &[Text]| words.iter().map(Text::to_string).collect();
    let keys = |set: &Map<Empty>| set.iter().map(|(key, _)| key.to_string()).collect();
    let created = file.created.as_ref().map(|time| time.0);
    let config = proto::ImageConfig {
        platform: platform.map(Platform::as_str).unwrap_or_default().to_owned(),
        entrypoint: words(&runtime.entrypoint),
        cmd: words(&runtime.cmd),
        env: words(&runtime.env),
        user: runtime.user.to_string(),
        working_dir: runtime.working_dir.to_string(),
        exposed_ports: keys(&runtime.exposed_ports),
        volumes: keys(&runtime.volumes),
        stop_signal: runtime.stop_signal.to_string(),
        created: created.filter(|time| REPORTABLE_SECONDS.contains(&time.seconds)),
        os_version: file.os_version.to_string(),
        args_escaped: runtime.args_escaped,
        ..rest
    };
    // Three tags and lengths frame each.
    let labels = runtime.labels.iter().map(|(key, value)| 8 + key.len() + value.len());
    let mut encoded = Vec::with_capacity(config.encoded_len() + labels.sum::<usize>());
    append(&mut encoded, &config);
    // A few at a time, since a map of strings is several times their size.
    for some in runtime.labels.chunks(256) {
        let labels = some.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        append(&mut encoded, &proto::ImageConfig { labels, ..Default::default() });
    }
    encoded
}

fn append(encoded: &mut Vec<u8>, config: &proto::ImageConfig) {
    // It fails only for a buffer that cannot grow.
    _ = config.encode(encoded);
}

/// After year 1, which Go writes for "no time", and within what a protobuf Timestamp may hold.
const REPORTABLE_SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_799..=253_402_300_799;

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &str) -> proto::ImageConfig {
        let image = Image::stated("linux/amd64".parse().unwrap(), json.as_bytes()).unwrap();
        proto::ImageConfig::decode(image.encode(None, None)).unwrap()
    }

    #[test]
    fn nulls_and_any_field_case_are_read() {
        let config = read(
            r#"{"variant":null,"rootfs":null,"Config":{"user":"1000",
            "ENTRYPOINT":["/app"],"Cmd":null,"Labels":{"a":null},"Volumes":{"/data":null}}}"#,
        );
        assert_eq!(config.user, "1000");
        assert_eq!((config.entrypoint, config.cmd), (vec!["/app".to_owned()], vec![]));
        assert_eq!((config.labels["a"].as_str(), config.volumes), ("", vec!["/data".to_owned()]));
    }

    #[test]
    fn the_creation_time_is_reported_as_stored() {
        let seconds = |json| read(json).created.map(|time| time.seconds);
        assert_eq!(seconds(r#"{"created":"1970-01-01T00:00:00Z"}"#), Some(0));
        assert_eq!(seconds(r#"{"created":"0001-01-01T00:00:00Z"}"#), None);
        assert_eq!(seconds("{}"), None);
    }

    #[test]
    fn every_one_of_45000_labels_is_encoded() {
        let labels: BTreeMap<_, _> =
            (0..45_000).map(|n| (format!("k{n}"), n.to_string())).collect();
        let config = read(&serde_json::json!({"config": {"Labels": labels}}).to_string());
        assert_eq!(config.labels, labels);
    }
}
