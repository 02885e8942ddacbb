# Every value of helm/imgmeta but those that exclude another. A word that begins with "kept-" must reach the manifests.
enabled: true
global: {}
replicas: 3
port: 50052
tls: {secret: kept-tls}
auth: {audience: kept-audience, clientCASecret: kept-client-ca}
callers:
  - {namespace: kept-callers, serviceAccount: kept-caller, namespaces: [kept-asked], invalidate: true}
  - {namespace: kept-callers, serviceAccount: kept-caller-of-all, namespaces: ["*"]}
networkPolicy:
  enabled: true
  grpcFrom: [{podSelector: {matchLabels: {app: kept-grpc-peer}}}]
  metricsFrom: [{podSelector: {matchLabels: {app: kept-metrics-peer}}}]
  egress: [{to: [{podSelector: {matchLabels: {app: kept-egress-peer}}}]}]
serviceAccountAnnotations: {note: kept-account-annotation}
podAnnotations: {note: kept-pod-annotation}
podLabels: {note: kept-pod-label}
imagePullSecrets: [{name: kept-image-pull-secret}]
priorityClassName: kept-priority
controlPlane: true
nodeSelector: {pool: kept-pool}
tolerations: [{key: kept-taint, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: kept-affinity, operator: Exists}]}]
