{{- /* How the replicas find and reach each other, to pass on push events and invalidations. */}}
{{- $name := include "imgmeta.service.replicas" . }}
{{- $selector := include "imgmeta.internal.selector" . | fromYaml -}}
apiVersion: v1
kind: Service
{{ include "imgmeta.internal.metadata" (dict "root" . "name" $name) }}
spec:
  clusterIP: None
  # A replica that is starting or draining holds answers too.
  publishNotReadyAddresses: true
  selector: {{ toJson $selector }}
  ports:
    - name: tls
      port: {{ .Values.port }}
      targetPort: grpc

{{- with .Values.networkPolicy }}{{ if .enabled }}
{{- $peers := list (dict "podSelector" (dict "matchLabels" $selector)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "imgmeta.internal.metadata" (dict "root" $ "name" $name) }}
spec:
  podSelector:
    matchLabels: {{ toJson $selector }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - from: {{ toJson $peers }}
      ports: [{port: grpc}]
  {{- if .egress }}
  egress:
    - to: {{ toJson $peers }}
      ports: [{port: {{ $.Values.port }}}]
  {{- end }}
{{- end }}{{ end }}
