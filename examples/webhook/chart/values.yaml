# The sidecar: see the library chart's values.yaml.
imgmeta: {}

# Every wrapped pod pulls this image too, for its wrapper.
image:
  # Required: where your nodes can pull the webhook from.
  repository: ""
  tag: ""
  digest: ""

# While the webhook or a registry cannot answer, Fail blocks pods and Ignore admits them unchanged.
failurePolicy: Fail
# The namespaces whose pods are mutated. kube-system and the webhook's own pods never are.
namespaceSelector:
  matchLabels:
    imgmeta.example/inject: enabled

# With neither value set, cert-manager issues the certificate.
tls:
  # A Secret with tls.crt and tls.key, for the Service's name.
  secret: ""
  # The PEM roots that vouch for it.
  caBundle: ""

# A private GKE cluster lets the API server reach this port. On EKS Fargate, which uses it, choose another.
containerPort: 10250

replicas: 2
resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 64Mi
imagePullSecrets: []

# Empty creates a class that ranks above ordinary workloads.
priorityClassName: ""
# Run on control-plane nodes only.
controlPlane: false
nodeSelector: {}
tolerations: []
affinity: {}
