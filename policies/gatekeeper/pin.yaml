# Pins new pods' images. A mutator sends the image alone, so this reads public images only; see
# docs/policy-engines.md for private ones.
apiVersion: externaldata.gatekeeper.sh/v1beta1
kind: Provider
metadata:
  name: imgmeta-pin
spec:
  # Gatekeeper's mutating webhook has one second.
  url: https://imgmeta.imgmeta-system.svc:8443/gatekeeper/pin?timeout=800ms
  timeout: 1
  # Replace with the daemon's CA certificate, in base64.
  caBundle: CA_BUNDLE
---
apiVersion: mutations.gatekeeper.sh/v1
kind: Assign
metadata:
  name: pin-containers
spec:
  applyTo:
    - {groups: [""], versions: [v1], kinds: [Pod], operations: [CREATE]}
  match:
    namespaceSelector:
      matchLabels:
        imgmeta/policies: enabled
  location: "spec.containers[name:*].image"
  parameters:
    assign:
      externalData: {provider: imgmeta-pin, dataSource: ValueAtLocation, failurePolicy: Ignore}
---
apiVersion: mutations.gatekeeper.sh/v1
kind: Assign
metadata:
  name: pin-init-containers
spec:
  applyTo:
    - {groups: [""], versions: [v1], kinds: [Pod], operations: [CREATE]}
  match:
    namespaceSelector:
      matchLabels:
        imgmeta/policies: enabled
  location: "spec.initContainers[name:*].image"
  parameters:
    assign:
      externalData: {provider: imgmeta-pin, dataSource: ValueAtLocation, failurePolicy: Ignore}
