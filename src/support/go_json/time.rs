//! Go's `time.Time`, which takes a little more than RFC 3339 does, and a little less.

use jiff::civil::DateTime;
use prost_types::Timestamp;

use super::decoder::{Decode, Decoder, Error};

/// A timestamp, decoded as Go's `time.Time` is.
#[derive(Default)]
pub struct Time(pub Timestamp);

impl Decode<'_> for Time {
    fn decode(&mut self, decoder: &mut Decoder) -> Result<(), Error> {
        // Go does not undo escapes here.
        let text = str::from_utf8(decoder.raw_string()?).ok();
        self.0 = text.and_then(parse).ok_or_else(|| decoder.wrong_form())?;
        Ok(())
    }
}

fn parse(text: &str) -> Option<Timestamp> {
    let (date, rest) = text.split_once('T')?;
    let (clock, zone) = rest.split_at(rest.find(['Z', '+', '-'])?);
    let (clock, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, "0"));
    let [year, month, day] = numbers(date, '-', [4, 2, 2])?;
    let [hour, minute, second] =
        numbers(clock, ':', [2, 2, 2]).or_else(|| numbers(clock, ':', [1, 2, 2]))?;
    let offset = match zone.split_at(1) {
        ("Z", "") => 0,
        (sign @ ("+" | "-"), offset) => {
            let [hours @ ..=24, minutes @ ..=60] = numbers(offset, ':', [2, 2])? else {
                return None;
            };
            (i64::from(hours) * 60 + i64::from(minutes)) * if sign == "+" { 60 } else { -60 }
        }
        _ => return None,
    };
    if !is_digits(fraction) {
        return None;
    }
    let nanos = format!("{fraction:0<9.9}").parse().ok()?;
    let [month, day, hour, minute, second] = [month, day, hour, minute, second].map(|n| n as i8);
    let time = DateTime::new(year, month, day, hour, minute, second, 0).ok()?;
    let since_epoch = time.duration_since(DateTime::constant(1970, 1, 1, 0, 0, 0, 0));
    Some(Timestamp { seconds: since_epoch.as_secs() - offset, nanos })
}

/// Numbers of exactly these widths.
fn numbers<const N: usize>(text: &str, separator: char, widths: [usize; N]) -> Option<[i16; N]> {
    let (mut parts, mut numbers) = (text.split(separator), [0; N]);
    for (number, width) in numbers.iter_mut().zip(widths) {
        *number =
            parts.next().filter(|part| part.len() == width && is_digits(part))?.parse().ok()?;
    }
    parts.next().is_none().then_some(numbers)
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_go_reads_them() {
        let read = |text| parse(text).map(|time| (time.seconds, time.nanos));
        assert_eq!(read("1970-01-01T02:00:01.5+01:00"), Some((3601, 500_000_000)));
        assert_eq!(read("1970-01-01T0:00:00,0123456789-24:60"), Some((90_000, 12_345_678)));
        assert_eq!(read("0001-01-01T00:00:00Z"), Some((-62_135_596_800, 0)));
        for text in [
            "",
            "2023-02-29T00:00:00Z",
            "2024-01-02 03:04:05Z",
            "2024-01-02t03:04:05z",
            "2024-01-02T03:04:60Z",
            "2024-01-02T24:00:00Z",
            "2024-01-02T03:04:05",
            "2024-01-02T03:04:05.Z",
            "2024-01-02T03:04:05+25:00",
            "2024-01-02T03:04:05+0100",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
