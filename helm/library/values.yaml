# A chart that depends on this one sets these under `imgmeta`.

image:
  # Required: where your nodes can pull the daemon from. docs/helm.md says how to build it.
  repository: ""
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

# Learn the cluster's platforms from its Nodes. That takes a ClusterRole, even with `namespaces`.
watchNodes: true
# Platforms that no Node shows, such as those of a pool that is scaled to zero.
platforms: []
# containerd or cri-o, for where no Node says which. A version may follow, as in containerd://2.3.
runtime: ""
# Read OpenShift's mirror sets and image config. That is on anyway where Helm sees OpenShift's API.
openshift: false

registries:
  # The only registries that images may name. Empty allows all.
  allow: []
  # HOST[:PORT] reached without TLS.
  plainHTTP: []
  # PEM roots trusted beside the image's own.
  ca: ""
  # containerd's certs.d layout, as HOST: {FILE: CONTENT}.
  hosts: {}
  # The text of CRI-O's registries.conf.
  conf: ""
  # A Secret of type kubernetes.io/dockerconfigjson, tried after each pod's own pull secrets.
  pullSecret: ""
  # Which login a mirror is sent. Empty means image with node.certsDir, and otherwise host.
  #   host:  the one for the mirror's own host
  #   image: the one for the image's registry, as on a node
  mirrorCredentials: ""

# Paths on the node, mounted read-only. The baseline and restricted Pod Security profiles forbid that.
node:
  # containerd's config_path, such as /etc/containerd/certs.d. In place of registries.hosts.
  certsDir: ""
  # The folder of CRI-O's registries.conf, registries.conf.d and policy.json, such as /etc/containers. In place of registries.conf.
  containersDir: ""
  # Run the daemon as user 0, with no capabilities. k3s, RKE2 and Talos let only root read their certsDir.
  readAsRoot: false
  # The kubelet's --image-credential-provider-bin-dir, and its --image-credential-provider-config as a file or a folder.
  plugins:
    binDir: ""
    configFile: ""
    configDir: ""

# Pull as each workload's own ServiceAccount. The right to request an account's tokens is the right to act as it.
serviceAccountTokens:
  enabled: false
  # Whose tokens it may request.
  #   - namespace: shop   # "*" means every namespace served
  #     names: [web]      # left out, every account there
  accounts: []
  # Required: those of your plugins and clouds. The API server refuses the daemon a token for any other
  # audience, its own included. ["*"] sets no limit.
  audiences: []

proxy:
  https: ""
  http: ""
  noProxy: []

# A cloud is off until `registries` names the hosts that may be sent its token.
# The daemon's own identity serves only the `namespaces` listed; ["*"] means all. With `access: none`, list none.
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
  # A Secret whose `key` seals the entries. With or without `url`, it also seals the disk cache and
  # what replicas tell each other. Empty generates one, once.
  keySecret: ""
  # PEM roots for the server's certificate.
  ca: ""

# Who must have signed which images. docs/signatures.md has the policy's form.
trust:
  # The policy itself, such as {rules: [{images: [registry.example.com/*], signers: [{key: release.pub}]}]}.
  policy: {}
  # The public keys and trusted root that it names, as NAME: CONTENT.
  files: {}
  # Or a ConfigMap of your own, with policy.yaml and those files. The pods follow it without a restart.
  configMap: ""

# Keeps answers on disk, so that a restarted daemon pulls nothing again.
diskCache:
  enabled: true
  # At least 32MiB.
  size: 1GiB
  # A volume's source, such as {hostPath: {path: /var/cache/imgmeta}}, which serves one daemon at a time.
  # Empty means an emptyDir, which outlasts the container but not the pod.
  volume: {}

# Serve the API as JSON too, to the sidecar's own pod. The service has `http.enabled` instead.
json:
  # On a Unix socket beside the one for gRPC.
  enabled: false
  # Also on this port of 127.0.0.1, which every container of the pod can reach. 0 is none.
  port: 0

# Where probes and metrics are served. Use "[::]" in an IPv6 cluster.
bindAddress: 0.0.0.0
adminPort: 9464

monitoring:
  # A Secret whose `token` opens the series that name registries and workloads. The PodMonitor sends it,
  # and generates one, once, if this is empty.
  tokenSecret: ""
  # These three need the Prometheus operator or Grafana's dashboard sidecar. `labels` is what they select on.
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
  # Series for each container, which the alerts on drift and on images that will not pull need.
  workloads:
    enabled: false
    maxSeries: 20000

# The daemon keeps within the container's memory limit. This sets a lower one, such as 200MiB.
memoryLimit: ""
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
