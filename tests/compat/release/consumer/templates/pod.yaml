apiVersion: v1
kind: Pod
metadata:
  name: consumer
spec:
  serviceAccountName: consumer
  initContainers:
    {{- include "imgmeta.sidecar" . | nindent 4 }}
  containers:
    - name: webhook
      image: webhook
      args: ["--imgmeta={{ include "imgmeta.address" . }}"]
      volumeMounts:
        {{- include "imgmeta.socketMount" . | nindent 8 }}
  volumes:
    {{- include "imgmeta.volumes" . | nindent 4 }}
{{ include "imgmeta.resources" (dict "root" . "serviceAccount" "consumer") }}
