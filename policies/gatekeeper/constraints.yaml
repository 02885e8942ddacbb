apiVersion: constraints.gatekeeper.sh/v1beta1
kind: ImageMetadata
metadata:
  name: no-root-user
spec:
  match:
    namespaceSelector:
      matchLabels:
        imgmeta/policies: enabled
    kinds:
      - {apiGroups: [""], kinds: [Pod]}
      - {apiGroups: [apps], kinds: [Deployment, StatefulSet, DaemonSet]}
      - {apiGroups: [batch], kinds: [Job, CronJob]}
  parameters:
    refuseRoot: true
---
apiVersion: constraints.gatekeeper.sh/v1beta1
kind: ImageMetadata
metadata:
  name: required-label
spec:
  match:
    namespaceSelector:
      matchLabels:
        imgmeta/policies: enabled
    kinds:
      - {apiGroups: [""], kinds: [Pod]}
      - {apiGroups: [apps], kinds: [Deployment, StatefulSet, DaemonSet]}
      - {apiGroups: [batch], kinds: [Job, CronJob]}
  parameters:
    requiredLabels: [org.opencontainers.image.source]
---
apiVersion: constraints.gatekeeper.sh/v1beta1
kind: ImageMetadata
metadata:
  name: recent-image
spec:
  match:
    namespaceSelector:
      matchLabels:
        imgmeta/policies: enabled
    kinds:
      # Every kind that makes pods, since the rule passes over a controller's own pods.
      - {apiGroups: [""], kinds: [Pod, ReplicationController]}
      - {apiGroups: [apps], kinds: [Deployment, StatefulSet, DaemonSet, ReplicaSet]}
      - {apiGroups: [batch], kinds: [Job, CronJob]}
  parameters:
    maxAgeDays: 90
