# A chart that depends on this one sets these under `imgmeta`.

image:
  repository: imgmeta
  # Empty means this chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent

# What the daemon may do in the cluster. Sets both its flags and its RBAC.
#   none:  nothing, so no pull secrets
#   read:  get Secrets and ServiceAccounts by name
#   watch: also watch workloads, to fetch their images ahead of callers
access: watch
# The namespaces served, each with a Role. Empty means all, with a ClusterRole.
namespaces: []
# Watch pull secrets. Kubernetes cannot limit that right by type, so it allows listing all Secrets.
watchSecrets: false

# The platforms of the cluster's nodes, by preference. Empty means linux/amd64 and linux/arm64.
platforms: []

registries:
  # The only registries that images may name. Empty allows all.
  allow: []
  # HOST[:PORT] reached without TLS.
  plainHTTP: []
  # PEM roots trusted beside the image's own.
  ca: ""
  # containerd's certs.d layout, as HOST: {FILE: CONTENT}.
  hosts: {}
  # A Secret of type kubernetes.io/dockerconfigjson, tried after each pod's own pull secrets.
  pullSecret: ""

proxy:
  https: ""
  http: ""
  noProxy: []

# A cloud is off until `registries` names the hosts that may be sent its token.
# `namespaces` limits whose look-ups may use it; empty means all.
aws:
  registries: []
  namespaces: []
  # Writes out IRSA's variables and token, for clusters without the identity webhook.
  roleArn: ""
  audience: sts.amazonaws.com
azure:
  registries: []
  namespaces: []
  # Together, these write out workload identity's variables and token.
  clientId: ""
  tenantId: ""
  authorityHost: ""
google:
  registries: []
  namespaces: []
  # For federation: projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/PROVIDER.
  identityProvider: ""
  # Or a Secret whose key.json is a service account key. With neither, the metadata server is asked.
  keySecret: ""

valkey:
  # An existing Valkey or Redis, such as redis://valkey.cache.svc:6379.
  url: ""
  # A Secret whose `password` is the server's.
  passwordSecret: ""
  # A Secret whose `key` seals the entries. Empty generates one, once.
  keySecret: ""
  # PEM roots for the server's certificate.
  ca: ""

# Where probes and metrics are served. Use "[::]" in an IPv6 cluster.
bindAddress: 0.0.0.0
adminPort: 9464

# Each needs the Prometheus operator or Grafana's dashboard sidecar. `labels` is what they select on.
monitoring:
  podMonitor:
    enabled: false
    labels: {}
  alerts:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

resources:
  requests:
    cpu: 50m
    memory: 256Mi
  limits:
    memory: 256Mi

# The image runs as user 65532. No ID is set here, so that OpenShift can assign its own.
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
