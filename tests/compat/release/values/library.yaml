# Every value of helm/library but those that exclude another.
imgmeta:
  image:
    repository: kept-repository
    tag: kept-tag
    digest: sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
    pullPolicy: Always
  access: watch
  namespaces: [kept-namespace, kept-asked]
  watchSecrets: true
  platforms: [linux/kept-platform]
  registries:
    allow: [kept-allowed.example]
    plainHTTP: [kept-plain.example]
    ca: kept-registry-ca
    hosts: {kept-host.example: {hosts.toml: "# kept-hosts-file"}}
    pullSecret: kept-pull-secret
    mirrorCredentials: image
  node:
    plugins: {binDir: /kept-plugins, configFile: /kept-plugin-config}
  serviceAccountTokens:
    enabled: true
    accounts: [{namespace: kept-namespace, names: [kept-account]}, {namespace: "*"}]
    audiences: [kept-token-audience]
  proxy: {https: "http://kept-https-proxy.example", http: "http://kept-http-proxy.example", noProxy: [kept-direct.example]}
  aws: {registries: [kept-aws.example], namespaces: [kept-aws-namespace], roleArn: kept-role, audience: kept-aws-audience}
  azure:
    registries: [kept-azure.example]
    namespaces: [kept-azure-namespace]
    clientId: kept-client-id
    tenantId: kept-tenant-id
    authorityHost: https://kept-authority.example
  google: {registries: [kept-google.example], namespaces: [kept-google-namespace], identityProvider: projects/kept-provider}
  valkey: {url: "rediss://kept-valkey.example", passwordSecret: kept-valkey-password, keySecret: kept-valkey-key, ca: kept-valkey-ca}
  diskCache: {enabled: true, size: 64MiB, volume: {hostPath: {path: /kept-cache}}}
  memoryLimit: 200MiB
  bindAddress: "[::]"
  adminPort: 9465
  monitoring:
    podMonitor: {enabled: true, labels: {note: kept-monitor}}
    alerts: {enabled: true, labels: {note: kept-alerts}}
    dashboard: {enabled: true, labels: {note: kept-dashboard}}
    workloads: {enabled: true, maxSeries: 100}
  resources: {limits: {kept-resource.example/unit: 1}}
  securityContext: {seLinuxOptions: {type: kept-selinux}}
  extraArgs: [--allow-address=kept-argument.example]
  extraEnv: [{name: NOTE, value: kept-variable}]
  extraVolumes: [{name: extra, configMap: {name: kept-volume}}]
  extraVolumeMounts: [{name: extra, mountPath: /kept-mount}]
