# Runs Trivy once for each digest in the cluster, and logs each report as JSON.
# Its ServiceAccount has no role here, and no token for the API server: it cannot read any Secret.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: scanner
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scanner
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: scanner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: scanner}
    spec:
      serviceAccountName: scanner
      # A Service named imgmeta would add IMGMETA_* variables.
      enableServiceLinks: false
      containers:
        - name: scanner
          image: imgmeta-scanner:0.2.0
          args:
            - scan
            - --all-namespaces
            - --watch
            - --addr=imgmeta.imgmeta-system.svc:50051
            - --http-addr=imgmeta.imgmeta-system.svc:8443
            - --token-file=/run/imgmeta/token
            - --server-ca-file=/run/imgmeta/ca.crt
            - --
            - trivy
            - image
            - --image-src=remote
            - --cache-dir=/tmp/trivy
            - --quiet
            - --format=json
            - "{}"
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: imgmeta, mountPath: /run/imgmeta, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: imgmeta
          projected:
            sources:
              - serviceAccountToken: {audience: imgmeta, path: token}
              - configMap:
                  name: imgmeta.imgmeta-system.ca
                  items: [{key: ca.crt, path: ca.crt}]
        - name: tmp
          emptyDir: {}
