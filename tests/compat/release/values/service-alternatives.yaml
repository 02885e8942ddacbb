# The values that service.yaml and library.yaml had to leave out.
tls:
  issuer: {name: kept-issuer, kind: ClusterIssuer, group: kept-group.example}
networkPolicy: {enabled: false}
admission: {enabled: true, onOutage: allow, failurePolicy: Ignore, token: "0123456789abcdef0123456789abcdef"}
imgmeta:
  registries: {mirrorCredentials: host}
  node:
    certsDir: /kept-certs
    plugins: {binDir: /kept-plugins, configDir: /kept-plugin-configs}
  diskCache: {enabled: false}
  access: read
  image: {pullPolicy: Never}
  google: {registries: [kept-google.example], keySecret: kept-google-key}
