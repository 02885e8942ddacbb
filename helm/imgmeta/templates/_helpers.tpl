{{/* Helm and cert-manager each get a name of their own, so that an upgrade can switch between them. */}}
{{- define "imgmeta.service.tlsSecret" -}}
{{- .Values.tls.secret | default (printf "%s-%s" (include "imgmeta.internal.fullname" .) (empty .Values.tls.issuer | ternary "tls" "issued-tls")) -}}
{{- end -}}

{{/* The headless Service, whose name must fit in 63 characters. */}}
{{- define "imgmeta.service.replicas" -}}
{{ include "imgmeta.internal.fullname" . | trunc 54 | trimSuffix "-" }}-replicas
{{- end -}}

{{- define "imgmeta.service.host" -}}
{{ include "imgmeta.internal.fullname" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{/*
The values of the HTTP listener and its features, as JSON. The defaults of values.yaml are repeated,
since Helm drops the defaults of a key that a file leaves empty.
*/}}
{{- define "imgmeta.service.http" -}}
{{- $values := merge (pick .Values "http" "admission" "gatekeeper" "push" | deepCopy) (dict
  "http" (dict "port" 8443 "containerPort" 10250)
  "admission" (dict "admit" (list "pin") "timeoutSeconds" 10)
  "gatekeeper" (dict "namespaces" (list "*"))
  "push" dict) }}
{{- $isSigned := has "signed" $values.admission.admit }}
{{- $trust := .Values.imgmeta.trust | default dict }}
{{- if and $values.admission.enabled $isSigned (not (or $trust.policy $trust.configMap)) }}
  {{- fail "admission.admit: signed needs imgmeta.trust.policy or imgmeta.trust.configMap" }}
{{- end }}
{{- $_ := set $values.admission "failurePolicy" ($values.admission.failurePolicy | default ($isSigned | ternary "Fail" "Ignore")) }}
{{- /* On the node's network, that port is the kubelet's. */}}
{{- if and .Values.hostNetwork (eq (int $values.http.containerPort) 10250) }}{{ $_ := set $values.http "containerPort" 10263 }}{{ end }}
{{- $wanted := or $values.http.enabled .Values.serveImages $values.admission.enabled $values.gatekeeper.caSecret $values.push.tokenSecret }}
{{- if and $wanted (eq (int $values.http.port) (int .Values.port)) }}
  {{- fail "http.port must differ from port" }}
{{- else if and $wanted (has (int $values.http.containerPort) (list (int .Values.port) (int .Values.imgmeta.adminPort))) }}
  {{- fail "http.containerPort must differ from port and imgmeta.adminPort" }}
{{- end }}
{{- $_ := set $values.http "enabled" (not (empty $wanted)) }}
{{- toJson $values }}
{{- end -}}
