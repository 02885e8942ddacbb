apiVersion: v2
name: imgmeta-library
description: Templates that add the imgmeta daemon to another chart's pod as a native sidecar
type: library
version: 0.1.0
appVersion: 0.1.0
