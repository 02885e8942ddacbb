//! Admission of pods.
