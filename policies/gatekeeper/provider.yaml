apiVersion: externaldata.gatekeeper.sh/v1beta1
kind: Provider
metadata:
  name: imgmeta
spec:
  url: https://imgmeta.imgmeta-system.svc:8443/gatekeeper
  timeout: 3
  # Replace with the daemon's CA certificate, in base64.
  caBundle: CA_BUNDLE
