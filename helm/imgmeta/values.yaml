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
  # A Secret whose ca.crt signs client certificates, to accept those too.
  clientCASecret: ""

# Who may call. Nobody may until listed here or bound to the chart's roles.
#   - namespace: scanning
#     serviceAccount: scanner
#     namespaces: [shop]   # the namespaces it may ask about; ["*"] means all
#     invalidate: false
callers: []

# Lists of NetworkPolicy peers. An empty list admits nobody.
networkPolicy:
  enabled: true
  grpcFrom:
    - namespaceSelector: {}
  metricsFrom:
    - namespaceSelector: {}
  # Egress rules. Empty restricts nothing, as registries may be anywhere.
  egress: []

serviceAccountAnnotations: {}
podAnnotations: {}
podLabels: {}
imagePullSecrets: []

# Empty creates a class that ranks above ordinary workloads.
priorityClassName: ""
# Run on control-plane nodes only.
controlPlane: false
nodeSelector: {}
tolerations: []
affinity: {}
