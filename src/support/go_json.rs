//! JSON, as Go decodes it.
