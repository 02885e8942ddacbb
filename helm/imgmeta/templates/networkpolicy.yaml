{{- with .Values.networkPolicy }}{{ if .enabled -}}
{{- /* A rule without peers would admit everybody, so it is left out. */}}
{{- $ingress := list }}
{{- range $port, $from := dict "grpc" .grpcFrom "imgmeta-admin" .metricsFrom }}
  {{- if $from }}{{ $ingress = append $ingress (dict "from" $from "ports" (list (dict "port" $port))) }}{{ end }}
{{- end }}
{{- if (include "imgmeta.service.http" $ | fromJson).http.enabled }}
  {{- $rule := dict "ports" (list (dict "port" "https")) }}
  {{- with .httpFrom }}{{ $_ := set $rule "from" . }}{{ end }}
  {{- if or .httpFrom (not (hasKey . "httpFrom")) }}{{ $ingress = append $ingress $rule }}{{ end }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "imgmeta.internal.metadata" (dict "root" $) }}
spec:
  podSelector:
    matchLabels: {{- include "imgmeta.internal.selector" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress: {{- toYaml $ingress | nindent 4 }}
  {{- with .egress }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}{{ end }}
