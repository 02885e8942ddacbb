apiVersion: v2
name: imgmeta-webhook
description: An example mutating webhook with imgmeta as its sidecar
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
dependencies:
  - name: imgmeta-library
    alias: imgmeta
    version: 0.2.0
    repository: file://../../../helm/library
