{{- $name := printf "%s:scraper" (include "imgmeta.internal.globalName" .) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "imgmeta.internal.metadata" (dict "root" . "name" $name "namespace" "-") }}
rules:
  - apiGroups: [imgmeta]
    resources: [metrics]
    verbs: [get]

{{- $accounts := list }}
{{- range .Values.scrapers }}{{ $accounts = append $accounts (dict "name" .serviceAccount "namespace" .namespace) }}{{ end }}
{{- if $accounts }}
{{ include "imgmeta.internal.binding" (dict "root" . "name" $name "namespace" "-" "kind" "ClusterRole" "accounts" $accounts) }}
{{- end }}
