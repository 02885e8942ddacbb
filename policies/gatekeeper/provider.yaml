apiVersion: externaldata.gatekeeper.sh/v1beta1
kind: Provider
metadata:
  name: imgmeta
spec:
  # Each waits less than its caller: the daemon 1.5 s, Gatekeeper 2 s and the API server 3 s.
  url: https://imgmeta.imgmeta-system.svc:8443/gatekeeper?timeout=1500ms
  timeout: 2
  # Replace with the daemon's CA certificate, in base64.
  caBundle: CA_BUNDLE
