//! Parsers of flag values.

use std::time::Duration;

use bytesize::ByteSize;

use crate::{credentials::is_namespace_name, image::split_port};

/// Keeps every sum of durations far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
pub const COUNTS: std::ops::RangeInclusive<i64> = 1..=1_000_000;

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err("expected at most a year".to_owned()),
        Err(error) => Err(format!("{error}; expected a duration such as 500ms, 10s or 1h")),
    }
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    duration(text).and_then(|duration| {
        if duration.is_zero() { Err("expected more than zero".to_owned()) } else { Ok(duration) }
    })
}

pub fn size_of_at_least<const MIB: u64>(text: &str) -> Result<ByteSize, String> {
    let size = text.parse().ok().filter(|size| *size >= ByteSize::mib(MIB));
    size.ok_or_else(|| format!("expected a size of at least {MIB}MiB, such as 256MiB"))
}

/// The host is not looked up, since it may not exist yet.
pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    match split_port(text) {
        (host, Some(port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT, such as imgmeta-replicas.imgmeta-system.svc:50051"),
    }
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    is_namespace_name(text)
        .then(|| text.to_owned())
        .ok_or("expected a namespace: lower-case letters, digits and '-'")
}
