{{- define "imgmeta.internal.monitoring" -}}
{{- $values := .Values.imgmeta.monitoring }}
{{- $name := include "imgmeta.internal.name" . }}
{{- $files := .Subcharts.imgmeta.Files }}

{{- if $values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "imgmeta.internal.metadata" (dict "root" . "name" $name "labels" $values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  podMetricsEndpoints:
    - port: imgmeta-admin
{{- end }}

{{- if $values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "imgmeta.internal.metadata" (dict "root" . "name" $name "labels" $values.alerts.labels) }}
spec: {{- $files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}

{{- if $values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "imgmeta.internal.metadata" (dict "root" . "name" (printf "%s-dashboard" $name) "labels" $values.dashboard.labels) }}
data:
  imgmeta.json: {{ $files.Get "files/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
{{- end -}}
