{{/*
Every object that the daemon needs beside its pod. Takes a dict of root, and serviceAccount: the name of
the pod's ServiceAccount.
*/}}
{{- define "imgmeta.resources" -}}
{{- $root := .root }}
{{- $values := $root.Values.imgmeta }}
{{- $name := include "imgmeta.internal.name" $root }}
{{- include "imgmeta.internal.rbac" . }}
{{- include "imgmeta.internal.tokens" . }}

{{- with (include "imgmeta.internal.settings" $root | fromJson).data }}
---
apiVersion: v1
kind: ConfigMap
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $name) }}
data: {{ toJson . }}
{{- end }}

{{- if not $values.valkey.keySecret }}
{{- $secret := printf "%s-cache-key" $name }}
---
apiVersion: v1
kind: Secret
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $secret) }}
data:
  key: {{ lookup "v1" "Secret" $root.Release.Namespace $secret | dig "data" "key" (randAlphaNum 64 | b64enc) }}
{{- end }}

{{- include "imgmeta.internal.monitoring" $root }}
{{ end -}}
