{{/*
The two webhook configurations. Takes a dict of root, annotations, caBundle (PEM, or empty) and
token (what follows a path: "/TOKEN", or empty where the API server has a credential of its own).
*/}}
{{- define "imgmeta.service.webhooks" -}}
{{- $root := .root }}
{{- $values := include "imgmeta.service.http" $root | fromJson }}
{{- $admission := $values.admission }}
{{- $selectors := include "imgmeta.service.namespaceSelectors" $root | fromJson }}
{{- $common := dict "root" $root "caBundle" .caBundle "port" $values.http.port "timeout" $admission.timeoutSeconds "failurePolicy" "Ignore" }}

{{- $podRules := list
  (dict "apiGroups" (list "") "resources" (list "pods") "operations" (list "CREATE" "UPDATE"))
  (dict "apiGroups" (list "") "resources" (list "pods/ephemeralcontainers") "operations" (list "UPDATE")) }}
{{- $newImages := printf `request.operation != "UPDATE" || request.?subResource.orValue("") != "" || %s` (include "imgmeta.service.imagesDiffer" .) }}
{{- $pods := merge (dict "rules" $podRules "objects" $admission.objectSelector "namespaces" $selectors.enabled "condition" $newImages) $common }}

{{- /* A failed call shows a pod's author the webhook's path. So a path with a token is never on Fail. */}}
{{- $mutate := dict "name" "mutate" "path" (print "/mutate" .token) "reinvocationPolicy" "IfNeeded"
  "condition" (print $newImages " || object.spec.?affinity != oldObject.spec.?affinity") }}
{{- $validate := dict "name" "validate" "path" (print "/validate" .token)
  "condition" (print $newImages " || " (include "imgmeta.service.factsDiffer" .)) }}
{{- if and (eq $admission.failurePolicy "Fail") .token }}
  {{- $validate = merge (dict "path" "/sealed" "failurePolicy" "Fail") $validate }}
{{- else if eq $admission.failurePolicy "Fail" }}
  {{- range list $mutate $validate }}{{ $_ := set . "failurePolicy" "Fail" }}{{ end }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" (include "imgmeta.service.mutatingName" $root) "namespace" "-" "annotations" .annotations) }}
webhooks:
  # Takes off the imgmeta/ facts that a request brings along. No ordinary pod does, so none waits for this.
  # It has no objectSelector, since a tenant chooses its own labels.
  {{- $rules := concat $podRules (list
    (dict "apiGroups" (list "") "resources" (list "pods/status") "operations" (list "UPDATE"))
    (dict "apiGroups" (list "") "resources" (list "pods/binding" "bindings") "operations" (list "CREATE"))) }}
  {{- include "imgmeta.service.webhook" (merge (dict "name" "reset" "path" "/reset" "failurePolicy" "Fail" "reinvocationPolicy" "Never"
    "rules" $rules "namespaces" $selectors.enabled "condition" (include "imgmeta.service.bringsFacts" .)) $common) | nindent 2 }}
  # Pods only. Pinning a template would set its controller against the webhook.
  {{- include "imgmeta.service.webhook" (merge $mutate $pods) | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "imgmeta.internal.metadata" (dict "root" $root "name" (include "imgmeta.internal.globalName" $root) "namespace" "-" "annotations" .annotations) }}
webhooks:
  {{- include "imgmeta.service.webhook" (merge $validate $pods) | nindent 2 }}

  {{- $writes := list "CREATE" "UPDATE" }}
  {{- $templates := merge (dict "timeout" (min 5 (int $admission.timeoutSeconds))
    "condition" (include "imgmeta.service.newTemplate" $admission.objectSelector) "rules" (list
      (dict "apiGroups" (list "apps") "resources" (list "deployments" "statefulsets" "daemonsets" "replicasets") "operations" $writes)
      (dict "apiGroups" (list "batch") "resources" (list "jobs" "cronjobs") "operations" $writes)
      (dict "apiGroups" (list "") "resources" (list "replicationcontrollers") "operations" $writes))) $common }}
  {{- range $mode := list "warn" "audit" }}
  {{- $path := print "/" $mode $.token }}
  {{- include "imgmeta.service.webhook" (set (merge (dict "name" $mode "path" $path) $pods) "namespaces" (get $selectors $mode)) | nindent 2 }}
  {{- include "imgmeta.service.webhook" (merge (dict "name" (print $mode "-templates") "path" $path
    "namespaces" (get $selectors (eq $mode "warn" | ternary "enabledOrWarn" $mode))) $templates) | nindent 2 }}
  {{- end }}
  # Gets only `imgmeta doctor`'s dry run. On Fail, the API server says why it cannot reach the daemon.
  {{- include "imgmeta.service.webhook" (merge (dict "name" "doctor" "path" "/reset" "failurePolicy" "Fail" "condition" "request.dryRun"
    "rules" (list (dict "apiGroups" (list "") "resources" (list "configmaps") "operations" (list "CREATE")))
    "namespaces" (dict "matchLabels" (dict "kubernetes.io/metadata.name" $root.Release.Namespace))
    "objects" (dict "matchLabels" (dict "imgmeta/doctor" (include "imgmeta.internal.fullname" $root)))) $common) | nindent 2 }}
{{- end -}}

{{/* The API server calls mutating webhooks in order of name, and this one should see what the others have done. */}}
{{- define "imgmeta.service.mutatingName" -}}
zz-{{ include "imgmeta.internal.globalName" . }}
{{- end -}}

{{/* One item of `webhooks`. */}}
{{- define "imgmeta.service.webhook" -}}
- name: {{ .name }}.{{ include "imgmeta.service.host" .root }}
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: {{ .failurePolicy }}
  timeoutSeconds: {{ int .timeout }}
  {{- with .reinvocationPolicy }}
  reinvocationPolicy: {{ . }}
  {{- end }}
  clientConfig:
    service:
      name: {{ include "imgmeta.internal.fullname" .root | quote }}
      namespace: {{ quote .root.Release.Namespace }}
      port: {{ int .port }}
      path: {{ .path }}
    {{- with .caBundle }}
    caBundle: {{ b64enc . }}
    {{- end }}
  rules:
    {{- range .rules }}
    - {{ merge (dict "apiVersions" (list "v1") "scope" "Namespaced") . | toJson }}
    {{- end }}
  namespaceSelector: {{ toJson .namespaces }}
  objectSelector: {{ .objects | default dict | toJson }}
  matchConditions:
    - name: is-due
      expression: |-
        {{- .condition | trim | nindent 8 }}
{{- end -}}

{{/* The namespaceSelector of each mode, as JSON. The label imgmeta/admit picks the mode within admission.namespaceSelector. */}}
{{- define "imgmeta.service.namespaceSelectors" -}}
{{- $chosen := (include "imgmeta.service.http" . | fromJson).admission.namespaceSelector | default dict }}
{{- $labels := $chosen.matchLabels | default dict }}
{{- $expressions := $chosen.matchExpressions | default list }}
{{- $isOptIn := or (not (or $labels $expressions)) (eq (get $labels "imgmeta/admit") "enabled") }}
{{- $modes := dict "warn" (list "In" "warn") "audit" (list "In" "audit")
  "enabled" (list "NotIn" "warn" "audit") "enabledOrWarn" (list "NotIn" "audit") }}
{{- if $isOptIn }}
  {{- $labels = omit $labels "imgmeta/admit" }}
  {{- $modes = merge (dict "enabled" (list "In" "enabled") "enabledOrWarn" (list "In" "enabled" "warn")) $modes }}
{{- end }}
{{- /* Otherwise the webhook could block its own replacement. */}}
{{- $exempt := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" (list "kube-system" .Release.Namespace | uniq) }}
{{- $selectors := dict }}
{{- range $mode, $rule := $modes }}
  {{- $inMode := dict "key" "imgmeta/admit" "operator" (first $rule) "values" (rest $rule) }}
  {{- $selector := dict "matchExpressions" (concat $expressions (list $inMode $exempt)) }}
  {{- with $labels }}{{ $_ := set $selector "matchLabels" . }}{{ end }}
  {{- $_ := set $selectors $mode $selector }}
{{- end }}
{{- toJson $selectors }}
{{- end -}}
