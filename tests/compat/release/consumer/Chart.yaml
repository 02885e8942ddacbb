apiVersion: v2
name: consumer
description: Uses the library's five stable templates as the release documented them
version: 0.1.0
dependencies:
  - name: imgmeta-library
    alias: imgmeta
    version: ">=0.1.0"
    repository: file://../../../../helm/library
