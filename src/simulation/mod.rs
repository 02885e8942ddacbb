//! The model test of the invariant.
