apiVersion: v2
name: imgmeta
description: Tells webhooks, scanners and update automation what is in a container image
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
dependencies:
  # charts/ holds a link to it, so a clone installs without `helm dependency build`.
  - name: imgmeta-library
    alias: imgmeta
    version: 0.2.0
    repository: file://../library
