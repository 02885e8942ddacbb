{{/* "true" unless the kubectl plugin is turned off. */}}
{{- define "imgmeta.service.hasKubectlPlugin" -}}
{{- if ne (.Values.kubectlPlugin | default dict | dig "enabled" true | toString) "false" }}true{{ end }}
{{- end -}}

{{/*
What `kubectl imgmeta` needs to find the daemon, reach it and log in. Takes a dict of root and generatedCA.
*/}}
{{- define "imgmeta.service.kubectlPlugin" -}}
{{- $root := .root }}
{{- $values := $root.Values.kubectlPlugin | default dict }}
{{- $users := $values.users | default list }}
{{- $name := include "imgmeta.internal.globalName" $root }}
{{- $role := printf "%s:kubectl" $name }}

{{- /* RBAC cannot limit a port-forward to some pods or ports. */}}
{{- if and $users $root.Values.hostNetwork }}
  {{- fail "kubectlPlugin.users would let them reach every port on the nodes' loopback, since hostNetwork is set" }}
{{- else if and $users (has $root.Release.Namespace (list "default" "kube-system")) }}
  {{- fail (printf "kubectlPlugin.users would let them reach every pod in %s: give the release a namespace of its own" $root.Release.Namespace) }}
{{- end }}

{{- $ca := .generatedCA | default $values.caBundle | default (include "imgmeta.service.http" $root | fromJson).admission.caBundle }}
{{- if not $ca }}
  {{- $ca = lookup "v1" "Secret" $root.Release.Namespace (include "imgmeta.service.tlsSecret" $root) | dig "data" "ca.crt" "" | b64dec }}
{{- end }}
{{- $selector := list }}
{{- range $key, $value := include "imgmeta.internal.selector" $root | fromYaml }}
  {{- $selector = append $selector (printf "%s=%s" $key $value) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $name "namespace" "kube-public" "labels" (dict "imgmeta/kubectl-plugin" "true")) }}
data:
  namespace: {{ quote $root.Release.Namespace }}
  selector: {{ join "," $selector | quote }}
  port: {{ int $root.Values.port | quote }}
  serverName: {{ include "imgmeta.service.host" $root | quote }}
  namespaces: {{ $root.Values.imgmeta.namespaces | default list | join "," | quote }}
  access: {{ quote $root.Values.imgmeta.access }}
  ca.crt: {{ quote $ca }}

{{- /* By namespace, with "-" for the whole cluster. A WebSocket's upgrade is a get. */}}
{{- $rules := dict
  "-" (list (dict "apiGroups" (list "certificates.k8s.io") "resources" (list "certificatesigningrequests") "verbs" (list "create")))
  "kube-public" (list (dict "apiGroups" (list "") "resources" (list "configmaps") "verbs" (list "list")))
  $root.Release.Namespace (list
    (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))
    (dict "apiGroups" (list "") "resources" (list "pods/portforward") "verbs" (list "get" "create"))) }}
{{- range $namespace, $own := $rules }}
{{- $kind := ternary "ClusterRole" "Role" (eq $namespace "-") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $role "namespace" $namespace) }}
rules: {{ toJson $own }}
{{- if $users }}
{{ include "imgmeta.internal.binding" (dict "root" $root "name" $role "namespace" $namespace "kind" $kind "accounts" $users) }}
{{- end }}
{{- end }}
{{- end -}}
