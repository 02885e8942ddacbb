{{- $name := include "imgmeta.internal.fullname" . }}
{{- with .Values.imgmeta.json }}{{ if or .enabled .port }}{{ fail "imgmeta.json is for a sidecar; the service serves JSON with http.enabled" }}{{ end }}{{ end }}
{{- $dir := "/etc/imgmeta-tls" }}
{{- $args := list
  (printf "--listen=%s:%d" .Values.imgmeta.bindAddress (int .Values.port))
  (printf "--tls-cert-file=%s/tls.crt" $dir)
  (printf "--tls-key-file=%s/tls.key" $dir)
  (printf "--token-audience=%s" .Values.auth.audience)
  (printf "--replicas=%s.%s.svc:%d" (include "imgmeta.service.replicas" .) .Release.Namespace (int .Values.port))
  "--shutdown-delay=5s" }}
{{- range .Values.auth.extraAudiences }}{{ $args = append $args (printf "--token-audience=%s" .) }}{{ end }}
{{- if include "imgmeta.service.hasKubectlPlugin" . }}
  {{- $args = append $args (printf "--kubectl-audience=%s" (include "imgmeta.service.host" .)) }}
{{- end }}
{{- $ports := list (dict "name" "grpc" "containerPort" .Values.port) }}

{{- /* What callers prove themselves against, as flag: [Secret, key, file]. */}}
{{- $proofs := dict }}
{{- with .Values.auth.clientCASecret }}{{ $_ := set $proofs "client-ca-file" (list . "ca.crt" "client-ca.crt") }}{{ end }}
{{- with include "imgmeta.service.http" . | fromJson }}
  {{- if .http.enabled }}
    {{- if $.Values.serveImages }}{{ $args = append $args "--serve-images" }}{{ end }}
    {{- $args = append $args (printf "--http-listen=%s:%d" $.Values.imgmeta.bindAddress (int .http.containerPort)) }}
    {{- $ports = append $ports (dict "name" "https" "containerPort" (int .http.containerPort)) }}
  {{- end }}
  {{- with .admission }}{{ if .enabled }}
    {{- $args = append $args (printf "--admit=%s" (join "," .admit)) }}
    {{- with .onOutage }}{{ $args = append $args (printf "--admit-on-outage=%s" .) }}{{ end }}
    {{- if not .user }}{{ $_ := set $proofs "admit-token-file" (list (printf "%s-admission" $name) "token" "admit-token") }}{{ end }}
  {{- end }}{{ end }}
  {{- with .gatekeeper.caSecret }}{{ $_ := set $proofs "gatekeeper-ca-file" (list . "ca.crt" "gatekeeper-ca.crt") }}{{ end }}
  {{- with .push.tokenSecret }}{{ $_ := set $proofs "push-token-file" (list . "token" "push-token") }}{{ end }}
{{- end }}
{{- range $flag, $proof := $proofs }}{{ $args = append $args (printf "--%s=%s/%s" $flag $dir (last $proof)) }}{{ end }}
{{- $mounts := list (dict "name" "tls" "mountPath" $dir "readOnly" true) -}}
apiVersion: apps/v1
kind: Deployment
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  replicas: {{ .Values.replicas }}
  strategy: {{- include "imgmeta.internal.strategy" . | nindent 4 }}
  selector:
    matchLabels: {{- include "imgmeta.internal.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "imgmeta.internal.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with merge (.Values.podAnnotations | default dict | deepCopy) (include "imgmeta.internal.podAnnotations" . | fromYaml) }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      # Service links would add IMGMETA_* variables, the prefix of the daemon's settings.
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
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
              {{- range $proofs }}
              - secret:
                  name: {{ first . | quote }}
                  items:
                    - {key: {{ index . 1 }}, path: {{ last . }}}
              {{- end }}
        {{- include "imgmeta.volumes" . | nindent 8 }}
{{ include "imgmeta.internal.availability" . }}
