# The values that service.yaml and library.yaml had to leave out.
tls:
  issuer: {name: kept-issuer, kind: ClusterIssuer, group: kept-group.example}
networkPolicy: {enabled: false}
imgmeta:
  access: read
  image: {pullPolicy: Never}
  google: {registries: [kept-google.example], keySecret: kept-google-key}
