{{/* The right to request ServiceAccount tokens, and its limits. Takes what imgmeta.resources does. */}}
{{- define "imgmeta.internal.tokens" -}}
{{- $root := .root }}
{{- $served := $root.Values.imgmeta.namespaces }}
{{- $values := $root.Values.imgmeta.serviceAccountTokens }}
{{- $daemon := dict "name" .serviceAccount "namespace" $root.Release.Namespace }}
{{- if $values.enabled }}

{{- $rules := dict }}
{{- range $values.accounts }}
  {{- $namespaces := list .namespace }}
  {{- if eq .namespace "*" }}
    {{- $namespaces = $served | default (list "-") | uniq }}
  {{- else if and $served (not (has .namespace $served)) }}
    {{- fail (printf "imgmeta.serviceAccountTokens.accounts names %s, which is not among imgmeta.namespaces" .namespace) }}
  {{- end }}
  {{- $rule := dict "apiGroups" (list "") "resources" (list "serviceaccounts/token") "verbs" (list "create") }}
  {{- with .names }}{{ $_ := set $rule "resourceNames" . }}{{ end }}
  {{- range $namespaces }}{{ $_ := set $rules . (append (get $rules . | default list) $rule) }}{{ end }}
{{- else }}
  {{- fail "imgmeta.serviceAccountTokens.accounts must say whose tokens the daemon may request, such as [{namespace: shop}]" }}
{{- end }}

{{- $name := printf "%s:tokens" (include "imgmeta.internal.globalName" $root) }}
{{- range $namespace, $list := $rules }}
{{- $kind := ternary "ClusterRole" "Role" (eq $namespace "-") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $name "namespace" $namespace) }}
rules: {{- toYaml $list | nindent 2 }}
{{ include "imgmeta.internal.binding" (dict "root" $root "name" $name "namespace" $namespace "kind" $kind "accounts" (list $daemon)) }}
{{- end }}

{{- /* RBAC cannot name an audience. */}}
{{- if not $values.audiences }}
  {{- fail "imgmeta.serviceAccountTokens.audiences must name those of your plugins and clouds, such as [sts.amazonaws.com], or the daemon could act as these accounts in the cluster too" }}
{{- else if not (has "*" $values.audiences) }}
{{- $policy := printf "%s.tokens" (include "imgmeta.internal.globalName" $root) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $policy "namespace" "-") }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts/token], operations: [CREATE]}
  matchConditions:
    - name: the-daemon
      expression: request.userInfo.username == "system:serviceaccount:{{ $daemon.namespace }}:{{ $daemon.name }}"
  validations:
    - expression: {{ printf "size(object.spec.audiences) > 0 && object.spec.audiences.all(a, a in %s)" (toJson $values.audiences) | quote }}
      message: the audience is not among imgmeta.serviceAccountTokens.audiences
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" $policy "namespace" "-") }}
spec:
  policyName: {{ quote $policy }}
  validationActions: [Deny]
{{- end }}
{{- end }}
{{- end -}}
