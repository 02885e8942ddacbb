//! Makes the entries of a kubeconfig mean to kube what they mean to kubectl.

use std::{fs, path::Path};

use serde_json::{Map, Value};

const BASE64_FIELDS: [&str; 3] =
    ["certificate-authority-data", "client-certificate-data", "client-key-data"];
const FILE_FIELDS: [&str; 4] =
    ["certificate-authority", "client-certificate", "client-key", "tokenFile"];
/// The only extension that is read: a credential plugin may ask for it.
const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

type Fields = Map<String, Value>;

/// `fields` are those of one context, cluster or user, from a file in `folder`.
pub fn entry(mut fields: Fields, folder: &Path) -> Fields {
    drop_empty(&mut fields);
    for (name, value) in &mut fields {
        match value {
            Value::String(text) if BASE64_FIELDS.contains(&name.as_str()) => {
                text.retain(|c| !c.is_ascii_whitespace());
            }
            Value::String(file) if FILE_FIELDS.contains(&name.as_str()) => resolve(file, folder),
            Value::Array(extensions) if name == "extensions" => {
                extensions
                    .retain(|one| one["name"] == EXEC_EXTENSION && !one["extension"].is_null());
            }
            Value::Object(exec) if name == "exec" => plugin(exec, folder),
            _ => {}
        }
    }
    choose_login(&mut fields);
    fields
}

/// Go cannot tell an empty field from an absent one. Lists are left alone: an empty argument counts.
fn drop_empty(fields: &mut Fields) {
    fields.retain(|_, value| !value.is_null() && value.as_str() != Some(""));
    fields.values_mut().filter_map(Value::as_object_mut).for_each(drop_empty);
}

fn resolve(file: &mut String, folder: &Path) {
    *file = folder.join(&*file).display().to_string();
}

fn plugin(exec: &mut Fields, folder: &Path) {
    // A bare name is sought on PATH.
    if let Some(Value::String(command)) = exec.get_mut("command")
        && command.contains('/')
    {
        resolve(command, folder);
    }
    let variables = exec.get_mut("env").and_then(Value::as_array_mut).into_iter().flatten();
    for variable in variables.filter(|one| one.is_object() && one["value"].is_null()) {
        variable["value"] = "".into();
    }
}

/// Leaves only what kubectl would use of a user's several logins.
fn choose_login(user: &mut Fields) {
    if user.contains_key("client-certificate") || user.contains_key("client-certificate-data") {
        user.remove("exec");
    } else {
        user.remove("client-key");
        user.remove("client-key-data");
    }
    let file = user.get("tokenFile").and_then(Value::as_str);
    let Some(token) = file.and_then(|file| fs::read_to_string(file).ok()) else { return };
    // A token file comes before a token. kube rereads the file, but would send its line break too.
    if token.trim() != token || token.contains(char::is_control) {
        user.remove("tokenFile");
        user.insert("token".to_owned(), token.trim().into());
    } else if !token.is_empty() {
        user.remove("token");
    }
}
