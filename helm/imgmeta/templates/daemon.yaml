{{- if eq .Values.imgmeta.access "none" }}
  {{- fail "the service reviews its callers with the API server: set imgmeta.access to read or watch" }}
{{- end }}
{{- $name := include "imgmeta.internal.fullname" . }}
{{- $reviewer := printf "%s:reviewer" (include "imgmeta.internal.globalName" .) -}}
apiVersion: v1
kind: ServiceAccount
{{ include "imgmeta.internal.metadata" (dict "root" . "annotations" .Values.serviceAccountAnnotations) }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "imgmeta.internal.metadata" (dict "root" . "name" $reviewer "namespace" "-") }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- if include "imgmeta.service.hasKubectlPlugin" . }}
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [get]
  {{- end }}
{{ include "imgmeta.internal.binding" (dict "root" . "name" $reviewer "namespace" "-" "kind" "ClusterRole"
  "accounts" (list (dict "name" $name "namespace" .Release.Namespace))) }}
{{ include "imgmeta.resources" (dict "root" . "serviceAccount" $name) }}
