imgmeta:
  settings:
    # Options of http.send. This reaches a sidecar. For the service, use its https URL and add
    # tls_ca_cert_file, tls_client_cert_file and tls_client_key_file.
    connection:
      url: http://127.0.0.1:8080
      timeout: 5s
    refuseRoot: true
    requiredLabels: [org.opencontainers.image.source]
    # 0 allows any age.
    maxAgeDays: 90
