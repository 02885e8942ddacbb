//! Certificates, as Go's clients accept them.
