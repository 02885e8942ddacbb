//! Kubernetes objects as the API server reads them: any field may be absent or null.

/// Declares structs that ignore unknown fields, and take the default for a missing one.
macro_rules! lenient {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident { $($field_vis:vis $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name {
            $(#[serde(deserialize_with = "crate::support::json::nullable")] $field_vis $field: $type,)*
        }
    )*};
}
pub(crate) use lenient;
