{{- define "imgmeta.internal.rules" -}}
- apiGroups: [""]
  resources: [secrets, serviceaccounts]
  verbs: [get]
{{- if .watchSecrets }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [list, watch]
{{- end }}
{{- if eq .access "watch" }}
- apiGroups: [""]
  resources: [pods, serviceaccounts]
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [deployments, statefulsets, daemonsets, replicasets]
  verbs: [list, watch]
- apiGroups: [batch]
  resources: [jobs, cronjobs]
  verbs: [list, watch]
{{- end }}
{{- end -}}

{{- define "imgmeta.internal.rbac" -}}
{{- $root := .root }}
{{- $values := $root.Values.imgmeta }}
{{- $name := include "imgmeta.internal.globalName" $root }}
{{- $account := dict "name" (required "imgmeta.resources needs a serviceAccount" .serviceAccount) "namespace" $root.Release.Namespace }}
{{- if ne $values.access "none" }}
{{- range $namespace := $values.namespaces | default (list "-") | uniq }}
{{- $kind := ternary "ClusterRole" "Role" (eq $namespace "-") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $name "namespace" $namespace) }}
rules: {{- include "imgmeta.internal.rules" $values | nindent 2 }}
{{ include "imgmeta.internal.binding" (dict "root" $root "name" $name "namespace" $namespace "kind" $kind "accounts" (list $account)) }}
{{- end }}
{{- if $values.watchNodes }}
{{- /* Nodes belong to no namespace, so this is a ClusterRole even with `namespaces`. */}}
{{- $nodes := dict "root" $root "name" (printf "%s.nodes" $name) "namespace" "-" "kind" "ClusterRole" "accounts" (list $account) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "imgmeta.internal.metadata" $nodes }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
{{ include "imgmeta.internal.binding" $nodes }}
{{- end }}
{{- /* Whoever turns watchNodes off may have no right to make a ClusterRole. */}}
{{- if and (include "imgmeta.internal.isOpenShift" $root) (or $values.watchNodes $values.openshift) }}
{{- $mirrors := dict "root" $root "name" (printf "%s.mirrors" $name) "namespace" "-" "kind" "ClusterRole" "accounts" (list $account) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "imgmeta.internal.metadata" $mirrors }}
rules:
  - apiGroups: [config.openshift.io]
    resources: [imagedigestmirrorsets, imagetagmirrorsets]
    verbs: [list]
  - apiGroups: [config.openshift.io]
    resources: [images]
    resourceNames: [cluster]
    verbs: [get]
  - apiGroups: [operator.openshift.io]
    resources: [imagecontentsourcepolicies]
    verbs: [list]
{{ include "imgmeta.internal.binding" $mirrors }}
{{- end }}
{{- end }}
{{- end -}}

{{/*
Takes a dict of root, the role's kind and name, namespace ("-" for the whole cluster) and accounts, each
with a name and a namespace, or with a user or a group.
*/}}
{{- define "imgmeta.internal.binding" -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "ClusterRoleBinding" "RoleBinding" (eq .namespace "-") }}
{{ include "imgmeta.internal.metadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .name | quote }}
subjects:
  {{- range .accounts }}
  {{- if or .user .group }}
  - apiGroup: rbac.authorization.k8s.io
    kind: {{ empty .user | ternary "Group" "User" }}
    name: {{ .user | default .group | quote }}
  {{- else }}
  - kind: ServiceAccount
    name: {{ .name | quote }}
    namespace: {{ .namespace | quote }}
  {{- end }}
  {{- end }}
{{- end -}}
