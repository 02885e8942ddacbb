//! Reads containerd's `certs.d` layout.
