//! A cursor over JSON text. What it skips is checked, and never built.

use std::borrow::Cow;

/// Go's own limit.
const MAX_DEPTH: usize = 10_000;

/// Says where the fault is and never quotes a value, which may be a password.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid JSON at line {line}, column {column}")]
    Syntax { line: usize, column: usize },
    #[error("expected a JSON object")]
    NotAnObject,
    #[error("the field \"{0}\" has the wrong type or form")]
    Field(&'static str),
    #[error("the field \"{0}\" has too many elements")]
    TooLong(&'static str),
    #[error("the JSON is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
}

/// A type that is decoded as its counterpart in Go is.
pub trait Decode<'a>: Default {
    /// Reads the next value over what `self` holds.
    fn decode(&mut self, decoder: &mut Decoder<'a>) -> Result<(), Error>;
}

/// A position in JSON text.
pub struct Decoder<'a> {
    json: &'a [u8],
    at: usize,
    depth: usize,
    field: Option<&'static str>,
    pub is_ambiguous: bool,
}

/// Whether Go takes `key` for the ASCII `name`. Two other letters fold to ASCII ones.
pub fn is_name(key: &str, name: &str) -> bool {
    let fold = |c: char| match c {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        _ => c.to_ascii_lowercase(),
    };
    key.chars().map(fold).eq(name.chars().map(fold))
}

impl<'a> Decoder<'a> {
    pub(super) fn new(json: &'a [u8]) -> Self {
        Self { json, at: 0, depth: 0, field: None, is_ambiguous: false }
    }

    pub(super) fn end(&mut self) -> Result<(), Error> {
        self.peek().map_or(Ok(()), |_| Err(self.syntax()))
    }

    pub fn member(&mut self, name: &'static str, value: &mut impl Decode<'a>) -> Result<(), Error> {
        let outer = self.field.replace(name);
        value.decode(self)?;
        self.field = outer;
        Ok(())
    }

    /// Takes the next value if it is null.
    pub fn null(&mut self) -> bool {
        self.take(b"null")
    }

    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, Cow<'a, str>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.sequence(b"{", b"}", |decoder| {
            let key = unquote(decoder.key()?);
            member(decoder, key)
        })
    }

    pub(super) fn array(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.sequence(b"[", b"]", element)
    }

    pub(super) fn string(&mut self) -> Result<Cow<'a, str>, Error> {
        self.raw_string().map(unquote)
    }

    /// What lies between the quotes.
    pub(super) fn raw_string(&mut self) -> Result<&'a [u8], Error> {
        if self.peek() == Some(b'"') { self.quoted() } else { Err(self.mismatch()) }
    }

    /// The text of the next value.
    pub(super) fn raw_value(&mut self) -> Result<&'a [u8], Error> {
        self.peek();
        let start = self.at;
        self.skip()?;
        Ok(&self.json[start..self.at])
    }

    /// Keeps a stack of its own, since ten thousand calls would overflow a thread's.
    pub fn skip(&mut self) -> Result<(), Error> {
        let mut closers: Vec<&[u8]> = Vec::new();
        loop {
            let mut is_first = false;
            match self.peek() {
                Some(b'{' | b'[') if self.depth + closers.len() == MAX_DEPTH => {
                    return Err(Error::TooDeep);
                }
                Some(opener @ (b'{' | b'[')) => {
                    closers.push(if opener == b'{' { b"}" } else { b"]" });
                    (self.at, is_first) = (self.at + 1, true);
                }
                Some(b'"') => _ = self.quoted()?,
                _ if self.take(b"true") || self.take(b"false") || self.null() => {}
                _ => self.number()?,
            }
            while closers.last().is_some_and(|closer| self.take(closer)) {
                closers.pop();
                is_first = false;
            }
            let Some(&closer) = closers.last() else { return Ok(()) };
            if !is_first {
                self.expect(b",")?;
            }
            if closer == b"}" {
                self.key()?;
            }
        }
    }

    pub(super) fn wrong_form(&self) -> Error {
        self.field.map_or(Error::NotAnObject, Error::Field)
    }

    pub(super) fn too_long(&self) -> Error {
        Error::TooLong(self.field.unwrap_or_default())
    }

    pub(super) fn peek(&mut self) -> Option<u8> {
        while self.next_if(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n')) {}
        self.json.get(self.at).copied()
    }

    fn sequence(
        &mut self,
        opener: &[u8],
        closer: &[u8],
        mut item: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.take(opener) {
            return Err(self.mismatch());
        }
        if self.take(closer) {
            return Ok(());
        }
        self.depth += 1;
        item(self)?;
        while self.take(b",") {
            item(self)?;
        }
        self.depth -= 1;
        self.expect(closer)
    }

    fn key(&mut self) -> Result<&'a [u8], Error> {
        let key = self.quoted()?;
        self.expect(b":").map(|()| key)
    }

    fn quoted(&mut self) -> Result<&'a [u8], Error> {
        self.expect(b"\"")?;
        let start = self.at;
        loop {
            let rest = &self.json[self.at..];
            let stop = rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '));
            self.at += stop.unwrap_or(rest.len());
            self.at += match &self.json[self.at..] {
                [b'"', ..] => break,
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                escape if code_unit(escape).is_some() => 6,
                _ => return Err(self.syntax()),
            };
        }
        self.at += 1;
        Ok(&self.json[start..self.at - 1])
    }

    fn number(&mut self) -> Result<(), Error> {
        self.next_if(|byte| byte == b'-');
        if !self.next_if(|byte| byte == b'0') {
            self.digits()?;
        }
        if self.next_if(|byte| byte == b'.') {
            self.digits()?;
        }
        if self.next_if(|byte| matches!(byte, b'e' | b'E')) {
            self.next_if(|byte| matches!(byte, b'+' | b'-'));
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), Error> {
        let start = self.at;
        while self.next_if(|byte| byte.is_ascii_digit()) {}
        if self.at > start { Ok(()) } else { Err(self.syntax()) }
    }

    fn next_if(&mut self, is_wanted: impl Fn(u8) -> bool) -> bool {
        let is_next = self.json.get(self.at).is_some_and(|byte| is_wanted(*byte));
        self.at += usize::from(is_next);
        is_next
    }

    fn take(&mut self, token: &[u8]) -> bool {
        self.peek();
        let is_next = self.json[self.at..].starts_with(token);
        self.at += if is_next { token.len() } else { 0 };
        is_next
    }

    fn expect(&mut self, token: &[u8]) -> Result<(), Error> {
        if self.take(token) { Ok(()) } else { Err(self.syntax()) }
    }

    /// The next value is of another type, if it is a value at all.
    fn mismatch(&mut self) -> Error {
        self.skip().err().unwrap_or_else(|| self.wrong_form())
    }

    fn syntax(&self) -> Error {
        let lines = self.json[..self.at].split(|byte| *byte == b'\n');
        let (line, last) = lines.enumerate().last().unwrap_or_default();
        Error::Syntax { line: line + 1, column: last.len() + 1 }
    }
}

/// The `\uXXXX` that `text` starts with.
fn code_unit(text: &[u8]) -> Option<u16> {
    let mut unit = [0; 2];
    hex::decode_to_slice(text.strip_prefix(b"\\u")?.get(..4)?, &mut unit).ok()?;
    Some(u16::from_be_bytes(unit))
}

fn unquote(mut raw: &[u8]) -> Cow<'_, str> {
    if let (false, Ok(plain)) = (raw.contains(&b'\\'), str::from_utf8(raw)) {
        return plain.into();
    }
    let mut text = String::with_capacity(raw.len());
    loop {
        let plain;
        (plain, raw) = raw.split_at(raw.iter().position(|b| *b == b'\\').unwrap_or(raw.len()));
        for chunk in plain.utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
        }
        let (c, length) = match raw.get(1) {
            None => return text.into(),
            Some(b'u') => {
                let units = raw.chunks(6).map_while(code_unit);
                let c = char::decode_utf16(units).next().and_then(Result::ok);
                c.map_or((char::REPLACEMENT_CHARACTER, 6), |c| (c, 6 * c.len_utf16()))
            }
            Some(b'b') => ('\u{8}', 2),
            Some(b'f') => ('\u{c}', 2),
            Some(b'n') => ('\n', 2),
            Some(b'r') => ('\r', 2),
            Some(b't') => ('\t', 2),
            Some(other) => (char::from(*other), 2),
        };
        text.push(c);
        raw = &raw[length..];
    }
}
