{{- $name := include "imgmeta.internal.fullname" . }}
{{- /* AKS would add to the namespaceSelector, and each later upgrade would conflict with that edit. */}}
{{- $annotations := dict "admissions.enforcer/disabled" "true" }}
{{- if ne (empty .Values.tls.secret) (empty .Values.tls.caBundle) }}
{{- fail "set tls.secret and tls.caBundle together" }}
{{- else if not .Values.tls.secret }}
{{- $_ := set $annotations "cert-manager.io/inject-ca-from" (printf "%s/%s" .Release.Namespace $name) }}
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  secretName: {{ $name }}-tls
  commonName: webhook
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {kind: Issuer, name: {{ $name }}}
{{- end }}

{{- range $kind, $step := dict "Mutating" "mutate" "Validating" "validate" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}WebhookConfiguration
{{ include "imgmeta.internal.metadata" (dict "root" $ "name" (printf "%s.%s" $name $.Release.Namespace) "namespace" "-" "annotations" $annotations) }}
webhooks:
  - name: wrap.imgmeta.example
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ $.Values.failurePolicy }}
    # Longer than the client's own deadline, so that a slow registry ends in a message.
    timeoutSeconds: 10
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}, path: /{{ $step }}}
      {{- with $.Values.tls.caBundle }}
      caBundle: {{ b64enc . }}
      {{- end }}
    {{- if eq $step "mutate" }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    {{- else }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
    {{- end }}
    namespaceSelector: {{- toYaml $.Values.namespaceSelector | nindent 6 }}
    matchConditions:
      # Otherwise a dead webhook would block its own replacement. An exemption by label would be
      # open to any pod that copied the label.
      - name: not-kube-system
        expression: request.namespace != "kube-system"
      - name: not-own-pods
        expression: >-
          request.namespace != {{ quote $.Release.Namespace }} ||
          object.spec.?serviceAccountName.orValue("") != {{ quote $name }}
      {{- include "imgmeta.internal.imagesChange" $ | nindent 6 }}
{{- end }}
