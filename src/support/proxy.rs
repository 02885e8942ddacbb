//! The proxy variables, as Go reads them.
