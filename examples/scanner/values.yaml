# For imgmeta's own chart: serve images, and let the scanner read those of every namespace.
serveImages: true
callers:
  - namespace: scanning
    serviceAccount: scanner
    namespaces: ["*"]
    layers: true
