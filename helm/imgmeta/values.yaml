# The daemon's image, access, registries, clouds, Valkey, monitoring and resources:
# see the library chart's values.yaml.
imgmeta: {}

replicas: 2
port: 50051

# With neither value set, a CA and a certificate are generated at install and kept by upgrades.
tls:
  # A Secret with tls.crt and tls.key.
  secret: ""
  # A cert-manager issuerRef, such as {kind: ClusterIssuer, name: internal}.
  issuer: {}

auth:
  # The audience of callers' ServiceAccount tokens.
  audience: imgmeta
  # Others to accept, such as kyverno-svc.kyverno.io.
  extraAudiences: []
  # A Secret whose ca.crt signs client certificates, to accept those too.
  clientCASecret: ""

# Who may call. Nobody may until listed here or bound to the chart's roles.
#   - namespace: scanning
#     serviceAccount: scanner
#     namespaces: [shop]   # the namespaces it may ask about; ["*"] means all
#     invalidate: false
#     layers: false        # whether it may read whole images there; needs serveImages
callers: []

# `kubectl imgmeta` finds this release by a ConfigMap in kube-public, and asks it as its own user.
kubectlPlugin:
  enabled: true
  # Who may, besides the cluster's administrators. They may port-forward to every pod of the release's namespace.
  #   - group: shop-developers   # or user: NAME
  #     namespaces: [shop]       # ["*"] means all
  users: []
  # The PEM roots that vouch for tls.secret or tls.issuer. Empty takes admission.caBundle, or the Secret's ca.crt.
  caBundle: ""

# Who may read the metrics that name registries and workloads, with a token for auth.audience.
# The chart's own PodMonitor needs no entry.
#   - namespace: monitoring
#     serviceAccount: prometheus
scrapers: []

# The API as JSON, for policy engines. Each of the four features below turns this listener on too.
http:
  enabled: false
  # The Service's port.
  port: 8443
  # The pod's. A private GKE cluster lets the API server reach this one. On EKS Fargate, which uses it, choose another.
  containerPort: 10250

# Serve workloads' images, read-only, to the callers that have `layers`.
serveImages: false

# The built-in webhook.
admission:
  enabled: false
  # Any of pin, platforms, pullable and signed. The last needs imgmeta.trust.
  admit: [pin]
  # For an unknown image while its registry is down: allow, with a warning, or deny.
  # Empty means allow, but deny for an image that must be signed.
  onOutage: ""
  # Empty means the namespaces labelled imgmeta/admit=enabled. Either way, the label's values warn and audit
  # pick those modes. kube-system and the release's own namespace never take part.
  namespaceSelector: {}
  # Which pods are changed and judged. Empty means all. A tenant chooses its own pods' labels.
  objectSelector: {}
  # How long the API server waits for each webhook, from 1 to 30.
  timeoutSeconds: 10
  # The PEM roots that vouch for tls.secret.
  caBundle: ""
  # The API server proves itself by this secret in the webhook's path. Empty generates one, once.
  token: ""
  # While `token` changes, the old one. Only Argo CD and `helm template` need it; Helm looks it up.
  previousToken: ""
  # Or by a credential from its own AdmissionConfiguration, as this user.
  user: ""
  # While no replica answers, Ignore admits pods unchanged. Fail refuses them.
  # Empty means Fail with `signed`, and otherwise Ignore.
  failurePolicy: ""
  # For both webhook configurations.
  annotations: {}

gatekeeper:
  # A Secret whose ca.crt signs Gatekeeper's certificate. Turns the external data provider on.
  caSecret: ""
  # The namespaces that it may ask about.
  namespaces: ["*"]

push:
  # A Secret whose `token` registries send with their events. Turns push events on.
  tokenSecret: ""

# Lists of NetworkPolicy peers. An empty list admits nobody.
networkPolicy:
  enabled: true
  grpcFrom:
    - namespaceSelector: {}
  metricsFrom:
    - namespaceSelector: {}
  # Unset, the HTTP port admits any source, since no selector can name the API server or an outside registry.
  # httpFrom: []
  # Egress rules. Empty restricts nothing, as registries may be anywhere.
  egress: []

serviceAccountAnnotations: {}
podAnnotations: {}
podLabels: {}
imagePullSecrets: []
# Such as {fsGroup: 65532}, which lets the daemon write to a claim given as imgmeta.diskCache.volume.
podSecurityContext: {}

# Puts the pods on the node's network, for a control plane that cannot reach the pod network.
# http.containerPort is then 10263 unless you choose another, and networkPolicy has no effect.
hostNetwork: false

# Empty creates a class that ranks above ordinary workloads.
priorityClassName: ""
# Run on control-plane nodes only.
controlPlane: false
nodeSelector: {}
tolerations: []
affinity: {}
