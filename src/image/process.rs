//! The process that an image describes, and the command that a container makes of it.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use prost::Message;

use super::image_spec::Runtime;

/// Enough of an image's settings to compare and judge them without unpacking it.
#[derive(Clone, Debug, Default)]
pub struct Process {
    pub words: Setting,
    pub env: Setting,
    pub user: Setting,
    pub working_dir: Setting,
    pub runs_as: ImageUser,
    /// Whether its user is the one that counts as root on Windows.
    pub is_administrator: bool,
    pub has_layers: bool,
    pub has_encrypted_layer: bool,
    pub is_args_escaped: bool,
    pub has_bad_env: bool,
    pub has_bad_working_dir: bool,
}

/// A hash whose key an image's author cannot know.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Setting(u64);

/// What the kubelet can tell of an image's user without reading its `/etc/passwd`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub enum ImageUser {
    /// The id 0, or no user at all.
    #[default]
    Root,
    /// Any name may stand for the id 0.
    Named,
    NonRoot(u32),
    /// A number that no runtime takes for an id.
    OutOfRange,
}

impl ImageUser {
    fn of(user: &str) -> Self {
        match user.parse::<i64>() {
            Ok(0) => Self::Root,
            Ok(id @ 1..=0x7fff_ffff) => Self::NonRoot(id as u32),
            Ok(_) => Self::OutOfRange,
            Err(_) if user.is_empty() => Self::Root,
            Err(_) => Self::Named,
        }
    }
}

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

impl Process {
    pub(super) fn of(runtime: &Runtime, has_layers: bool) -> Self {
        let Runtime { entrypoint, cmd, env, user, working_dir, args_escaped, .. } = runtime;
        // The kubelet drops the group.
        let user = user.split(':').next().unwrap_or_default();
        let runs_as = ImageUser::of(user);
        let name = if runs_as == ImageUser::Named { user } else { "" };
        Self {
            words: Setting(HASHER.hash_one((&**entrypoint, &**cmd, args_escaped))),
            env: Setting(HASHER.hash_one(&**env)),
            user: Setting(HASHER.hash_one((runs_as, name))),
            working_dir: Setting(HASHER.hash_one(working_dir)),
            runs_as,
            is_administrator: is_administrator(user),
            has_layers,
            has_encrypted_layer: false,
            is_args_escaped: *args_escaped,
            // containerd drops an entry with no `=`.
            has_bad_env: env.iter().any(|variable| {
                variable.starts_with('=') || (variable.contains('=') && variable.contains('\0'))
            }),
            has_bad_working_dir: is_bad_working_dir(working_dir),
        }
    }
}

/// Whether the kubelet takes this Windows user for root.
pub(super) fn is_administrator(user: &str) -> bool {
    user.eq_ignore_ascii_case("ContainerAdministrator")
}

/// Whether Linux could not start a process there. An empty one is left to the next default.
pub(super) fn is_bad_working_dir(path: &str) -> bool {
    !path.is_empty() && (!path.starts_with('/') || path.contains('\0'))
}

/// The fields of `proto::ImageConfig` that make up a command.
#[derive(Clone, Message)]
pub struct Words {
    #[prost(string, repeated, tag = "4")]
    pub entrypoint: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub cmd: Vec<String>,
}

impl Words {
    pub fn of(encoded_config: &[u8]) -> Self {
        // Only `Image` makes these bytes, so they always decode.
        Self::decode(encoded_config).unwrap_or_default()
    }

    /// The image's words followed by a container's `args`, fit to be written into `command`. The
    /// kubelet expands `$(VAR)` there but never in an image's own words, so their `$` is doubled.
    ///
    /// With `starts_with_line`, the image's first word is a whole Windows command line.
    pub fn command(self, args: &[String], starts_with_line: bool) -> Vec<String> {
        let mut words = if self.entrypoint == [""] { Vec::new() } else { self.entrypoint };
        if args.is_empty() {
            words.extend(self.cmd);
        }
        if let Some(line) = words.first().filter(|_| starts_with_line) {
            let split = split_command_line(line);
            words.splice(..1, split);
        }
        for word in words.iter_mut().filter(|word| word.contains('$')) {
            *word = word.replace('$', "$$");
        }
        words.extend_from_slice(args);
        words
    }
}

/// By the rules of Microsoft's C runtime, which containerd's escaping of `command` undoes.
fn split_command_line(line: &str) -> Vec<String> {
    let (mut words, mut word, mut is_quoted) = (Vec::new(), None::<String>, false);
    let mut chars = line.chars().peekable();
    while let Some(c) = chars.next() {
        if matches!(c, ' ' | '\t') && !is_quoted {
            words.extend(word.take());
            continue;
        }
        // In the program's name nothing is an escape.
        let (word, has_escapes) = (word.get_or_insert_default(), !words.is_empty());
        match c {
            '\\' if has_escapes => {
                let count = 1 + std::iter::from_fn(|| chars.next_if_eq(&'\\')).count();
                let is_before_quote = chars.peek() == Some(&'"');
                word.push_str(&"\\".repeat(if is_before_quote { count / 2 } else { count }));
                word.extend(chars.next_if(|_| is_before_quote && count % 2 == 1));
            }
            '"' if has_escapes && is_quoted && chars.next_if_eq(&'"').is_some() => word.push('"'),
            '"' => is_quoted = !is_quoted,
            c => word.push(c),
        }
    }
    words.extend(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_windows_command_line_is_split_by_its_quotes_and_backslashes() {
        for (line, words) in [
            ("cmd /S /C  app.exe\t--serve ", &["cmd", "/S", "/C", "app.exe", "--serve"][..]),
            (r#""C:\Program Files\"a.exe "b c" """#, &[r"C:\Program Files\a.exe", "b c", ""]),
            (r#"p a\\\b d"e f"g h"#, &["p", r"a\\\b", "de fg", "h"]),
            (r#"p a\\\"b a\\\\"b c" d"#, &["p", r#"a\"b"#, r"a\\b c", "d"]),
            (r#"p a"b"" c d"#, &["p", r#"ab" c d"#]),
        ] {
            assert_eq!(split_command_line(line), words, "{line}");
        }
    }
}
