//! What a container makes of its image.

use std::fmt;

use serde::{Deserialize, Deserializer, de::Visitor};

use super::{
    Overrides, SecurityContext, UserRule, lenient,
    overrides::{FirstWord, InvalidContainer},
    program::is_wasm_module,
};
use crate::image::{Process, Words, process::is_bad_working_dir};

lenient! {
    pub struct Container {
        pub name: String,
        pub image: String,
        pub image_pull_policy: String,
        command: Vec<String>,
        args: Vec<String>,
        working_dir: String,
        env: Vec<Variable>,
        security_context: SecurityContext,
    }

    struct Variable {
        value: VariableValue,
    }
}

/// All that is kept of a variable's value, which may be a password.
#[derive(Clone, Copy, Default)]
struct VariableValue {
    has_nul: bool,
}

impl<'de> Deserialize<'de> for VariableValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

/// A manifest's unquoted number or boolean is the API server's to refuse.
impl Visitor<'_> for VariableValue {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self { has_nul: text.contains('\0') })
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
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

    pub(super) fn overrides(&self, pod: &SecurityContext) -> Overrides {
        Overrides {
            command: FirstWord::of(&self.command),
            has_wasm_command: self.command.first().is_some_and(|word| is_wasm_module(word)),
            args: FirstWord::of(&self.args),
            working_dir: !self.working_dir.is_empty(),
            has_group_alone: pod.has_group_alone(),
            windows_user: UserRule::on_windows(pod, &self.security_context),
            defect: self.defect(),
        }
    }

    fn defect(&self) -> Option<InvalidContainer> {
        if self.command.iter().chain(&self.args).any(|word| word.contains('\0')) {
            Some(InvalidContainer::Nul)
        } else if self.env.iter().any(|variable| variable.value.has_nul) {
            Some(InvalidContainer::Env)
        } else if is_bad_working_dir(&self.working_dir) {
            Some(InvalidContainer::WorkingDir)
        } else {
            None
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

    pub(super) fn run_as_user(&self, pod: &SecurityContext) -> Option<u32> {
        self.security_context.run_as_user(pod)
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
