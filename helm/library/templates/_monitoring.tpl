{{/* The name of the Secret whose token opens every metric, or nothing if there is none. */}}
{{- define "imgmeta.internal.metricsSecret" -}}
{{- with .Values.imgmeta.monitoring }}{{ if or .tokenSecret .podMonitor.enabled }}
  {{- .tokenSecret | default (printf "%s-metrics" (include "imgmeta.internal.name" $)) }}
{{- end }}{{ end }}
{{- end -}}

{{- define "imgmeta.internal.monitoring" -}}
{{- $values := .Values.imgmeta.monitoring }}
{{- $name := include "imgmeta.internal.name" . }}
{{- $files := .Subcharts.imgmeta.Files }}

{{- if $values.podMonitor.enabled }}
{{- /* A PodMonitor can send only a token that is in a Secret. */}}
{{- $secret := include "imgmeta.internal.metricsSecret" . }}
{{- if not $values.tokenSecret }}
---
apiVersion: v1
kind: Secret
{{ include "imgmeta.internal.metadata" (dict "root" . "name" $secret) }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $secret | dig "data" "token" (randAlphaNum 48 | b64enc) }}
{{- end }}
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
      authorization:
        credentials: {name: {{ quote $secret }}, key: token}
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
