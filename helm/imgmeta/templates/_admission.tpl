{{/* The built-in webhooks, with their token and CA. Takes a dict of root, and generatedCA: PEM, if the chart made the certificate. */}}
{{- define "imgmeta.service.admission" -}}
{{- $root := .root }}
{{- $values := include "imgmeta.service.http" $root | fromJson }}
{{- $admission := $values.admission }}
{{- $name := include "imgmeta.internal.fullname" $root }}
{{- if $admission.enabled }}

{{- $live := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" (include "imgmeta.service.mutatingName" $root) }}
{{- $liveClient := $live.webhooks | default (list dict) | last | dig "clientConfig" dict }}
{{- /* AKS would add to the namespaceSelector, and each later upgrade would conflict with that edit. */}}
{{- $annotations := merge ($admission.annotations | default dict) (dict "admissions.enforcer/disabled" "true") }}

{{- $inPath := "" }}
{{- if and $admission.user $admission.token }}
  {{- fail "set only one of admission.user and admission.token" }}
{{- else if not $admission.user }}
  {{- $secret := printf "%s-admission" $name }}
  {{- $kept := lookup "v1" "Secret" $root.Release.Namespace $secret | dig "data" "token" "" | b64dec | splitList "\n" | first }}
  {{- $token := $admission.token | default $kept | default (randAlphaNum 48 | lower) }}
  {{- /* While the token changes, the path holds both, and each pod accepts the one that it knows. */}}
  {{- $tokens := list $token $admission.previousToken | compact | uniq }}
  {{- $published := dig "service" "path" "" $liveClient | trimPrefix "/mutate" | splitList "/" | compact }}
  {{- $overlap := include "imgmeta.service.overlap" (dict "wanted" $tokens "published" $published "object" $live "key" "imgmeta/old-token-until") | fromJson }}
  {{- $tokens = concat $tokens $overlap.retired }}
  {{- $annotations = merge $annotations $overlap.annotations }}
  {{- $inPath = printf "/%s" (join "/" $tokens) }}
---
apiVersion: v1
kind: Secret
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $secret) }}
data:
  token: {{ join "\n" $tokens | b64enc }}
{{- end }}

{{- if and $root.Values.tls.secret (not $admission.caBundle) }}
  {{- fail "with tls.secret, set admission.caBundle to the PEM roots that vouch for it" }}
{{- else if and .generatedCA $admission.caBundle }}
  {{- fail "admission.caBundle is for a certificate from tls.secret or tls.issuer" }}
{{- else if and $root.Values.tls.issuer (not $admission.caBundle) }}
  {{- $_ := set $annotations "cert-manager.io/inject-ca-from" (printf "%s/%s" $root.Release.Namespace $name) }}
{{- end }}
{{- $caBundle := $admission.caBundle | default .generatedCA }}
{{- if $caBundle }}
  {{- $cas := include "imgmeta.service.caOverlap" (dict "wanted" $caBundle "published" ($liveClient.caBundle | default "" | b64dec) "object" $live) | fromJson }}
  {{- $caBundle = $cas.bundle }}
  {{- $annotations = merge $annotations $cas.annotations }}
{{- end }}

{{ include "imgmeta.service.webhooks" (dict "root" $root "annotations" $annotations "caBundle" $caBundle "token" $inPath) }}
{{- end }}
{{- end -}}
