//! What a container makes of its image.

use super::{Overrides, SecurityContext, UserRule, lenient};
use crate::image::{Process, Words};

lenient! {
    pub struct Container {
        pub name: String,
        pub image: String,
        pub image_pull_policy: String,
        command: Vec<String>,
        args: Vec<String>,
        working_dir: String,
        security_context: SecurityContext,
    }
}

impl Container {
    pub fn has_command(&self) -> bool {
        !self.command.is_empty()
    }

    /// What it will run, fit to be written into `command`.
    pub fn effective_command(&self, words: &Words, starts_with_line: bool) -> Vec<String> {
        if self.has_command() {
            return [&self.command[..], &self.args].concat();
        }
        words.clone().command(&self.args, starts_with_line)
    }

    pub fn overrides(&self) -> Overrides {
        Overrides {
            command: self.has_command(),
            args: !self.args.is_empty(),
            working_dir: !self.working_dir.is_empty(),
        }
    }

    /// The settings, other than the command, in which it would differ between two images.
    pub fn differences(
        &self,
        [one, other]: [&Process; 2],
        user: UserRule,
    ) -> impl Iterator<Item = &'static str> {
        let settings = [
            (one.user != other.user && !user.replaces_image_user(), "user"),
            (one.env != other.env, "environment"),
            (
                one.working_dir != other.working_dir && self.working_dir.is_empty(),
                "working directory",
            ),
        ];
        settings.into_iter().filter_map(|(differs, name)| differs.then_some(name))
    }

    pub(super) fn user_rule(&self, pod: &SecurityContext) -> UserRule {
        UserRule::of(pod, &self.security_context)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn commands_combine_by_kubernetes_rules() {
        let run = |container: Value, entrypoint: &str| {
            let container: Container = serde_json::from_value(container).unwrap();
            let words = Words { entrypoint: vec![entrypoint.into()], cmd: vec!["$(CMD)".into()] };
            container.effective_command(&words, false)
        };
        assert_eq!(run(json!({"command": null}), "/$e"), ["/$$e", "$$(CMD)"]);
        assert_eq!(run(json!({"args": ["$(A)"]}), "/e"), ["/e", "$(A)"]);
        assert_eq!(run(json!({"command": ["$(C)"], "args": []}), "/e"), ["$(C)"]);
        assert_eq!(run(json!({"command": ["c"], "args": ["a"]}), "/e"), ["c", "a"]);
        assert_eq!(run(json!({}), ""), ["$$(CMD)"]);
    }
}
