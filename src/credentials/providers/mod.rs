//! Kubelet plugins, cloud identities and Docker credential helpers.
