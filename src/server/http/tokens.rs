//! Shared tokens, for callers that can hold neither a certificate nor a ServiceAccount's token.

use std::{path::PathBuf, sync::Arc};

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use parking_lot::RwLock;

use crate::support::{Secret, reload, without_bom};

const MIN_LENGTH: usize = 16;

/// Any line of a file, so that a token can be rotated without a gap.
pub struct Tokens(Arc<RwLock<Vec<Secret>>>);

impl Tokens {
    /// A file that is removed later accepts nobody.
    pub fn follow(path: PathBuf) -> Result<Self, String> {
        reload::follow([path], |[content]| parse(content), || Some(Vec::new())).map(Self)
    }

    pub fn accept(&self, presented: &str) -> bool {
        let is_it = |token: &Secret| verify_slices_are_equal(token.expose(), presented.as_bytes());
        self.0.read().iter().any(|token| is_it(token).is_ok())
    }

    /// Whether `signature` is the HMAC-SHA256 of `message` under one of them.
    pub fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let key = |token: &Secret| hmac::Key::new(hmac::HMAC_SHA256, token.expose());
        self.0.read().iter().any(|token| hmac::verify(&key(token), message, signature).is_ok())
    }
}

fn parse(content: &[u8]) -> Result<Vec<Secret>, String> {
    let lines = without_bom(content).split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(lines) {
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        if line.len() < MIN_LENGTH || !line.iter().all(u8::is_ascii_graphic) {
            return Err(format!(
                "line {number}: a token is {MIN_LENGTH} or more ASCII characters without spaces, \
                 such as `openssl rand -hex 32` prints"
            ));
        }
        tokens.push(Secret::new(line));
    }
    if tokens.is_empty() { Err("it holds no token".to_owned()) } else { Ok(tokens) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_editors_save_it_gives_its_tokens_or_names_the_line() {
        let tokens =
            parse(b"\xef\xbb\xbf0123456789abcdef \r\n\r\n# old\r\nfedcba9876543210").unwrap();
        let tokens = Tokens(Arc::new(RwLock::new(tokens)));
        assert!(tokens.accept("0123456789abcdef") && tokens.accept("fedcba9876543210"));
        assert!(!["", "# old", "0123456789abcde"].iter().any(|other| tokens.accept(other)));

        let error = parse(b"0123456789abcdef\nhunter2\n").unwrap_err();
        assert!(error.starts_with("line 2") && !error.contains("hunter2"), "{error}");
        assert!(parse(b"\n").is_err());
    }
}
