{{- $callers := .Values.callers | default list }}
{{- with include "imgmeta.service.http" . | fromJson }}
  {{- if .gatekeeper.caSecret }}{{ $callers = append $callers (dict "user" "imgmeta:gatekeeper" "namespaces" .gatekeeper.namespaces) }}{{ end }}
  {{- if and .admission.enabled .admission.user }}{{ $callers = append $callers (dict "user" .admission.user "namespaces" (list "*")) }}{{ end }}
{{- end }}
{{- if include "imgmeta.service.hasKubectlPlugin" . }}
  {{- $callers = concat $callers ((.Values.kubectlPlugin | default dict).users | default list) }}
{{- end }}
{{- $roles := dict
  "caller" (dict "images" (list "get") "bindings" (list "list" "watch"))
  "invalidator" (dict "images" (list "invalidate"))
  "layer-reader" (dict "layers" (list "get")) }}
{{- range $role, $rules := $roles }}
{{- $name := printf "%s:%s" (include "imgmeta.internal.globalName" $) $role }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "imgmeta.internal.metadata" (dict "root" $ "name" $name "namespace" "-") }}
rules:
  {{- range $resource, $verbs := $rules }}
  - apiGroups: [imgmeta]
    resources: [{{ $resource }}]
    verbs: {{ toJson $verbs }}
  {{- end }}

{{- $accounts := dict }}
{{- range $caller := $callers }}
  {{- if and $caller.layers (not $.Values.serveImages) }}{{ fail "a caller has layers: true, which needs serveImages: true" }}{{ end }}
  {{- if get (dict "caller" true "invalidator" $caller.invalidate "layer-reader" $caller.layers) $role }}
    {{- range $caller.namespaces }}
      {{- $namespace := replace "*" "-" . }}
      {{- $account := dict "name" $caller.serviceAccount "namespace" $caller.namespace "user" $caller.user "group" $caller.group }}
      {{- $_ := set $accounts $namespace (append (get $accounts $namespace | default list) $account) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $namespace, $list := $accounts }}
{{ include "imgmeta.internal.binding" (dict "root" $ "name" $name "namespace" $namespace "kind" "ClusterRole" "accounts" $list) }}
{{- end }}
{{- end }}
