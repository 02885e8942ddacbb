//! Shared tokens, for callers that can hold neither a certificate nor a ServiceAccount's token.

use std::{path::PathBuf, sync::Arc};

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use parking_lot::RwLock;

use super::{Caller, Trust};
use crate::{
    admission::{Change, Sealed, Sealer},
    image::Failure,
    support::{Secret, reload, without_bom},
};

const MIN_LENGTH: usize = 16;
const MAX_PRESENTED: usize = 8;

/// Any line of a file, so that a token can be rotated without a gap.
pub struct TokenFile {
    accepted: Arc<RwLock<Vec<Secret>>>,
    /// Who the holder of one is taken for.
    holder: Caller,
}

impl TokenFile {
    /// A file that is removed later accepts nobody.
    pub fn follow(path: PathBuf) -> Result<Self, String> {
        reload::follow([path], |[content]| parse(content), || Some(Vec::new())).map(Self::new)
    }

    /// One token that is in no file.
    pub fn of(token: Secret) -> Self {
        Self::new(Arc::new(RwLock::new(vec![token])))
    }

    fn new(accepted: Arc<RwLock<Vec<Secret>>>) -> Self {
        Self { accepted, holder: Caller::token_holder() }
    }

    /// Makes their holders local callers. It is for the API server, which admits every namespace's pods.
    pub fn trusted(self, trust: &Trust) -> Self {
        Self { holder: Caller::local(trust), ..self }
    }

    /// The caller that presents `token`, if that is one of them. While a token changes, a caller
    /// cannot know which one a replica has read, so it may present both as `NEW/OLD`.
    pub fn holder(&self, token: &str) -> Option<Caller> {
        let presented = || token.split('/').take(MAX_PRESENTED).chain([token]);
        self.holder_if(|known| {
            presented().any(|token| verify_slices_are_equal(known, token.as_bytes()).is_ok())
        })
    }

    /// The caller that signed `message`, if `signature` is its HMAC-SHA256 under one of them.
    pub fn signer(&self, message: &[u8], signature: &[u8]) -> Option<Caller> {
        self.holder_if(|known| {
            hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, known), message, signature).is_ok()
        })
    }

    /// Seals under each of them.
    pub fn sealer(&self) -> Sealer {
        let key = |token: &Secret| hmac::Key::new(hmac::HMAC_SHA256, token.expose());
        Sealer::new(self.accepted.read().iter().map(key).collect())
    }

    /// The caller that has just had this very pod sealed. `None` if there is nothing to judge.
    pub fn sealed_for(&self, change: &Change) -> Result<Option<Caller>, Failure> {
        match self.sealer().check(change)? {
            Sealed::Pod => Ok(Some(self.holder.clone())),
            other => other.refusal(true).map_or(Ok(None), Err),
        }
    }

    fn holder_if(&self, is_proved: impl Fn(&[u8]) -> bool) -> Option<Caller> {
        let is_holder = self.accepted.read().iter().any(|token| is_proved(token.expose()));
        if is_holder { Some(self.holder.clone()) } else { None }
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
    use crate::cluster::Permission;

    #[test]
    fn a_file_as_editors_save_it_gives_its_tokens_or_names_the_line() {
        let tokens =
            parse(b"\xef\xbb\xbf0123456789abcdef \r\n\r\n# old\r\nfedcba9876543210").unwrap();
        let tokens = TokenFile::new(Arc::new(RwLock::new(tokens)));
        let accepts = |token: &str| tokens.holder(token).is_some();
        assert!(accepts("0123456789abcdef") && accepts("fedcba9876543210"));
        assert!(accepts("unknown/0123456789abcdef") && accepts("0123456789abcdef/unknown"));
        assert!(!["", "/", "# old", "0123456789abcde"].iter().any(|other| accepts(other)));

        let error = parse(b"0123456789abcdef\nhunter2\n").unwrap_err();
        assert!(error.starts_with("line 2") && !error.contains("hunter2"), "{error}");
        assert!(parse(b"\n").is_err());
    }

    #[tokio::test]
    async fn the_holder_of_a_token_that_is_not_trusted_may_read_no_image() {
        let tokens = TokenFile::new(Arc::new(RwLock::new(parse(b"0123456789abcdef").unwrap())));
        let holder = tokens.holder("0123456789abcdef").unwrap();
        assert!(holder.authorize(Permission::GET_IMAGES, Some("team")).await.is_err());
        assert!(holder.authorize_anywhere(Permission::GET_IMAGES).await.is_err());
    }
}
