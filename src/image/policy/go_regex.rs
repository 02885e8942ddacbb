//! Rewrites a Go regular expression for the `regex` crate, in its mode without Unicode.
//!
//! The dialects look alike but disagree on everyday text. `[\w-.]`, `\_`, `\Q.\E`, a lone `{` and
//! a repeated group name are errors only to the crate, and `[a&&b]`, `[+--]` and `\<` mean
//! something else to it. So every literal is written out as a hexadecimal escape.

use regex::Regex;

use crate::support::excerpt;

const POSIX_CLASSES: [&str; 14] = [
    "alnum", "alpha", "ascii", "blank", "cntrl", "digit", "graph", "lower", "print", "punct",
    "space", "upper", "word", "xdigit",
];

/// A Go regular expression, rewritten for Rust's engine.
pub struct Translation<'a> {
    /// Matches ASCII text, which all tags are, as the original does. Its groups have no names.
    pub pattern: String,
    /// The names of groups 1, 2 and so on.
    pub group_names: Vec<Option<&'a str>>,
}

/// The error says what is wrong. Unbalanced groups and misplaced repeats are left to the crate.
pub fn translate(pattern: &str) -> Result<Translation<'_>, String> {
    let mut reader = PatternReader { rest: pattern, group_names: Vec::new() };
    let mut pattern = String::new();
    while let Some(c) = reader.next() {
        pattern += &match c {
            '(' => reader.group_opening()?,
            '[' => reader.bracketed_class()?,
            '{' => reader.counted_repeat().unwrap_or_else(|| literal('{')),
            '\\' => reader.escape()?,
            ')' | '|' | '^' | '$' | '.' | '*' | '+' | '?' => c.into(),
            _ => literal(c),
        };
    }
    Ok(Translation { pattern, group_names: reader.group_names })
}

/// Whatever lies beyond ASCII becomes a byte that no tag holds.
fn literal(c: char) -> String {
    format!(r"\x{:02x}", u32::from(c).min(0xff))
}

struct PatternReader<'a> {
    rest: &'a str,
    group_names: Vec<Option<&'a str>>,
}

impl<'a> PatternReader<'a> {
    fn next(&mut self) -> Option<char> {
        self.next_if(|_| true)
    }

    fn next_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        let c = self.rest.chars().next().filter(|&c| wanted(c))?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    fn skip(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).inspect(|rest| self.rest = rest).is_some()
    }

    /// The text before `end`, consuming both.
    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (text, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(text)
    }

    fn group_opening(&mut self) -> Result<String, String> {
        if ["?=", "?!", "?<=", "?<!"].iter().any(|opening| self.rest.starts_with(opening)) {
            return Err("look-ahead and look-behind are not supported".into());
        }
        let name = if self.skip("?P<") || self.skip("?<") {
            let in_name = |b: u8| b.is_ascii_alphanumeric() || b == b'_';
            let name = self.until(">").filter(|name| !name.is_empty() && name.bytes().all(in_name));
            Some(name.ok_or("a group's name must be letters, digits or _ between < and >")?)
        } else if self.skip("?") {
            return self.flags();
        } else {
            None
        };
        self.group_names.push(name);
        Ok("(".into())
    }

    fn flags(&mut self) -> Result<String, String> {
        let flags: String = std::iter::from_fn(|| self.next_if(|c| "imsU-".contains(c))).collect();
        let end = self.next_if(|c| c == ':' || c == ')');
        Ok(format!("(?{flags}{}", end.ok_or("the only flags are i, m, s and U")?))
    }

    /// Braces are plain text unless they hold `N`, `N,` or `N,M`.
    fn counted_repeat(&mut self) -> Option<String> {
        let is_count = |text: &str| {
            let digits = !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
            digits && (text == "0" || !text.starts_with('0'))
        };
        let (counts, rest) = self.rest.split_once('}')?;
        let (least, most) = counts.split_once(',').unwrap_or((counts, ""));
        (is_count(least) && (most.is_empty() || is_count(most))).then(|| {
            self.rest = rest;
            format!("{{{counts}}}")
        })
    }

    fn escape(&mut self) -> Result<String, String> {
        if self.skip("Q") {
            let quoted = self.until(r"\E").unwrap_or_else(|| std::mem::take(&mut self.rest));
            return Ok(quoted.chars().map(literal).collect());
        }
        if let Some(anchor) = self.next_if(|c| "AzbB".contains(c)) {
            return Ok(format!(r"\{anchor}"));
        }
        match self.escaped_class()? {
            Some(class) => Ok(class),
            None => self.escaped_char().map(literal),
        }
    }

    fn escaped_class(&mut self) -> Result<Option<String>, String> {
        match self.next_if(|c| "dDsSwWpP".contains(c)) {
            Some(c @ ('p' | 'P')) => self.unicode_class(c == 'P').map(Some),
            other => Ok(other.map(|c| format!(r"\{c}"))),
        }
    }

    /// Lists the class's ASCII members, because the whole class would not fit the size limit.
    fn unicode_class(&mut self, negated: bool) -> Result<String, String> {
        let name = if self.skip("{") {
            self.until("}").map(String::from)
        } else {
            self.next().map(String::from)
        };
        let name = name.ok_or(r"\p needs the name of a class")?;
        let (name, negated) = name.strip_prefix('^').map_or((&*name, negated), |n| (n, !negated));
        let class = Regex::new(&format!(r"\p{{{name}}}"))
            .map_err(|_| format!("unknown Unicode class \"{}\"", excerpt(name)))?;
        let members = ('\0'..='\x7f').filter(|c| class.is_match(&c.to_string()));
        let members: String = members.chain(['\u{ff}']).map(literal).collect();
        Ok(format!("[{}{members}]", if negated { "^" } else { "" }))
    }

    fn escaped_char(&mut self) -> Result<char, String> {
        let c = self.next().ok_or("it ends in a backslash")?;
        let is_octal = |c: char| c.is_digit(8);
        let meant = match c {
            'a' => Some('\x07'),
            'f' => Some('\x0c'),
            'n' => Some('\n'),
            'r' => Some('\r'),
            't' => Some('\t'),
            'v' => Some('\x0b'),
            'x' if self.skip("{") => self.until("}").and_then(|digits| code_point(digits, 16)),
            'x' => {
                self.next().zip(self.next()).and_then(|(a, b)| code_point(&format!("{a}{b}"), 16))
            }
            // One digit other than zero would be a back-reference.
            '0'..='7' if c == '0' || self.rest.starts_with(is_octal) => {
                let digits = [Some(c), self.next_if(is_octal), self.next_if(is_octal)];
                code_point(&digits.into_iter().flatten().collect::<String>(), 8)
            }
            _ => (c.is_ascii() && !c.is_ascii_alphanumeric()).then_some(c),
        };
        meant.ok_or_else(|| format!(r"invalid escape \{}", excerpt(&c.to_string())))
    }

    fn bracketed_class(&mut self) -> Result<String, String> {
        let opening = if self.skip("^") { "[^" } else { "[" };
        // A bracket in first place is a member, not the end.
        let mut members = self.class_member()?;
        while !self.skip("]") {
            members += &self.class_member()?;
        }
        Ok(format!("{opening}{members}]"))
    }

    fn class_member(&mut self) -> Result<String, String> {
        if let Some((name, rest)) = self.rest.strip_prefix("[:").and_then(|r| r.split_once(":]")) {
            if !POSIX_CLASSES.contains(&name.strip_prefix('^').unwrap_or(name)) {
                return Err(format!("unknown class [:{}:]", excerpt(name)));
            }
            self.rest = rest;
            return Ok(format!("[:{name}:]"));
        }
        let start = self.rest;
        if self.skip(r"\")
            && let Some(class) = self.escaped_class()?
        {
            return Ok(class);
        }
        self.rest = start;
        let low = self.class_char()?;
        let is_range = !self.rest.starts_with("-]") && self.skip("-");
        let high = if is_range { self.class_char()? } else { low };
        if high < low {
            return Err(format!("the range {} runs backwards", excerpt(&format!("{low}-{high}"))));
        }
        Ok(format!("{}-{}", literal(low), literal(high)))
    }

    fn class_char(&mut self) -> Result<char, String> {
        match self.next().ok_or("a [ is never closed")? {
            '\\' => self.escaped_char(),
            c => Ok(c),
        }
    }
}

fn code_point(digits: &str, radix: u32) -> Option<char> {
    let code = u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    char::from_u32(code)
}
