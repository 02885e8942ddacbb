# Every value of helm/imgmeta but those that exclude another. A word that begins with "kept-" must reach the manifests.
enabled: true
global: {}
replicas: 3
port: 50052
tls: {secret: kept-tls}
auth: {audience: kept-audience, extraAudiences: [kept-extra-audience], clientCASecret: kept-client-ca}
callers:
  - {namespace: kept-callers, serviceAccount: kept-caller, namespaces: [kept-asked], invalidate: true}
  - {namespace: kept-callers, serviceAccount: kept-caller-of-all, namespaces: ["*"]}
http: {enabled: true, port: 8444}
admission:
  enabled: true
  admit: [pin, platforms, pullable]
  onOutage: deny
  namespaceSelector:
    matchLabels: {note: kept-admitted}
    matchExpressions: [{key: kept-admitted-key, operator: Exists}]
  caBundle: roots
  user: kept-api-server
  failurePolicy: Fail
gatekeeper: {caSecret: kept-gatekeeper-ca, namespaces: [kept-asked]}
push: {tokenSecret: kept-push-token}
networkPolicy:
  enabled: true
  grpcFrom: [{podSelector: {matchLabels: {app: kept-grpc-peer}}}]
  metricsFrom: [{podSelector: {matchLabels: {app: kept-metrics-peer}}}]
  httpFrom: [{podSelector: {matchLabels: {app: kept-http-peer}}}]
  egress: [{to: [{podSelector: {matchLabels: {app: kept-egress-peer}}}]}]
serviceAccountAnnotations: {note: kept-account-annotation}
podAnnotations: {note: kept-pod-annotation}
podLabels: {note: kept-pod-label}
imagePullSecrets: [{name: kept-image-pull-secret}]
podSecurityContext: {seLinuxOptions: {type: kept-pod-selinux}}
priorityClassName: kept-priority
controlPlane: true
nodeSelector: {pool: kept-pool}
tolerations: [{key: kept-taint, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: kept-affinity, operator: Exists}]}]
