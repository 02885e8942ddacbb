{{- $secret := include "imgmeta.service.tlsSecret" . }}
{{- $host := include "imgmeta.service.host" . }}
{{- $names := list $host (trimSuffix ".svc" $host) (printf "%s.cluster.local" $host) }}
{{- $generatedCA := "" }}

{{- if and .Values.tls.secret .Values.tls.issuer }}
{{- fail "set only one of tls.secret and tls.issuer" }}

{{- else if .Values.tls.issuer }}
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  secretName: {{ $secret }}
  dnsNames: {{ toJson $names }}
  issuerRef: {{ toJson .Values.tls.issuer }}

{{- else if not .Values.tls.secret }}
{{- /* Callers trust the next certificate long before it is served, so changing to it loses no call. */}}
{{- $nextSecret := printf "%s-next" $secret }}
{{- $next := lookup "v1" "Secret" .Release.Namespace $nextSecret | dig "data" dict }}
{{- $current := lookup "v1" "Secret" .Release.Namespace $secret | dig "data" dict | default $next }}
{{- if not $current }}
  {{- $current = include "imgmeta.service.newCertificate" (dict "names" $names "days" 3650) | fromJson }}
{{- end }}
{{- if or (not $next) (deepEqual $next $current) }}
  {{- /* It may wait ten years for its turn. */}}
  {{- $next = include "imgmeta.service.newCertificate" (dict "names" $names "days" 7300) | fromJson }}
{{- end }}
{{- range list (list $secret $current) (list $nextSecret $next) }}
---
apiVersion: v1
kind: Secret
{{ include "imgmeta.internal.metadata" (dict "root" $ "name" (first .)) }}
type: kubernetes.io/tls
data: {{ toJson (last .) }}
{{- end }}

{{- $configMap := printf "%s.ca" (include "imgmeta.internal.globalName" .) }}
{{- $live := lookup "v1" "ConfigMap" .Release.Namespace $configMap }}
{{- $cas := include "imgmeta.service.caOverlap" (dict "object" $live "published" (dig "data" "ca.crt" "" $live)
  "wanted" (print (get $current "ca.crt" | b64dec) (get $next "ca.crt" | b64dec))) | fromJson }}
{{- $generatedCA = $cas.bundle }}

{{- /* A pod can mount only what is in its own namespace. */}}
{{- $namespaces := list .Release.Namespace }}
{{- range .Values.callers }}{{ $namespaces = append $namespaces .namespace }}{{ end }}
{{- range uniq $namespaces }}
---
apiVersion: v1
kind: ConfigMap
{{ include "imgmeta.internal.metadata" (dict "root" $ "name" $configMap "namespace" . "annotations" $cas.annotations) }}
data:
  ca.crt: {{ quote $generatedCA }}
{{- end }}
{{- end }}

{{- /* Here, because no other file can see what this one has just generated. */}}
{{ include "imgmeta.service.admission" (dict "root" . "generatedCA" $generatedCA) }}
{{- if include "imgmeta.service.hasKubectlPlugin" . }}
{{ include "imgmeta.service.kubectlPlugin" (dict "root" . "generatedCA" $generatedCA) }}
{{- end }}
