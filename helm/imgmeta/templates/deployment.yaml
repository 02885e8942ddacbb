{{- $name := include "imgmeta.internal.fullname" . }}
{{- $args := list
  (printf "--listen=%s:%d" .Values.imgmeta.bindAddress (int .Values.port))
  "--tls-cert-file=/etc/imgmeta-tls/tls.crt"
  "--tls-key-file=/etc/imgmeta-tls/tls.key"
  (printf "--token-audience=%s" .Values.auth.audience)
  "--shutdown-delay=5s" }}
{{- if .Values.auth.clientCASecret }}
  {{- $args = append $args "--client-ca-file=/etc/imgmeta-tls/client-ca.crt" }}
{{- end }}
{{- $mounts := list (dict "name" "tls" "mountPath" "/etc/imgmeta-tls" "readOnly" true) }}
{{- $ports := list (dict "name" "grpc" "containerPort" .Values.port) -}}
apiVersion: apps/v1
kind: Deployment
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "imgmeta.internal.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "imgmeta.internal.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      # Service links would add IMGMETA_* variables, the prefix of the daemon's settings.
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "imgmeta.internal.placement" . | nindent 6 }}
      containers:
        {{- include "imgmeta.internal.container" (dict "root" . "args" $args "mounts" $mounts "ports" $ports) | nindent 8 }}
      volumes:
        - name: tls
          projected:
            sources:
              - secret:
                  name: {{ include "imgmeta.service.tlsSecret" . | quote }}
                  items:
                    - {key: tls.crt, path: tls.crt}
                    - {key: tls.key, path: tls.key}
              {{- with .Values.auth.clientCASecret }}
              - secret:
                  name: {{ quote . }}
                  items:
                    - {key: ca.crt, path: client-ca.crt}
              {{- end }}
        {{- include "imgmeta.volumes" . | nindent 8 }}
{{ include "imgmeta.internal.availability" . }}
