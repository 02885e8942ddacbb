apiVersion: v2
name: imgmeta-library
description: Templates that add the imgmeta daemon to another chart's pod as a native sidecar
type: library
version: 0.2.0
appVersion: 0.2.0
