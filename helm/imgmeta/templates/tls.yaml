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
{{- $data := lookup "v1" "Secret" .Release.Namespace $secret | dig "data" dict }}
{{- if not $data }}
  {{- /* The CA's key is thrown away, so it can never sign anything else. */}}
  {{- $ca := genCAWithKey "imgmeta CA" 3650 (genPrivateKey "ecdsa") }}
  {{- $cert := genSignedCertWithKey "imgmeta" nil $names 3650 $ca (genPrivateKey "ecdsa") }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
{{- $generatedCA = get $data "ca.crt" | b64dec }}
apiVersion: v1
kind: Secret
{{ include "imgmeta.internal.metadata" (dict "root" . "name" $secret) }}
type: kubernetes.io/tls
data: {{ toJson $data }}

{{- /* A pod can mount only what is in its own namespace. */}}
{{- $namespaces := list .Release.Namespace }}
{{- range .Values.callers }}{{ $namespaces = append $namespaces .namespace }}{{ end }}
{{- range uniq $namespaces }}
---
apiVersion: v1
kind: ConfigMap
{{ include "imgmeta.internal.metadata" (dict "root" $ "name" (printf "%s.ca" (include "imgmeta.internal.globalName" $)) "namespace" .) }}
data:
  ca.crt: {{ quote $generatedCA }}
{{- end }}
{{- end }}

{{- /* Here, because no other file can see what this one has just generated. */}}
{{ include "imgmeta.service.admission" (dict "root" . "generatedCA" $generatedCA) }}
