{{/* Helm and cert-manager each get a name of their own, so that an upgrade can switch between them. */}}
{{- define "imgmeta.service.tlsSecret" -}}
{{- .Values.tls.secret | default (printf "%s-%s" (include "imgmeta.internal.fullname" .) (empty .Values.tls.issuer | ternary "tls" "issued-tls")) -}}
{{- end -}}

{{- define "imgmeta.service.host" -}}
{{ include "imgmeta.internal.fullname" . }}.{{ .Release.Namespace }}.svc
{{- end -}}
