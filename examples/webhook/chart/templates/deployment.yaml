{{- $name := include "imgmeta.internal.fullname" . }}
{{- $port := int (.Values.containerPort | default 10250) }}
{{- $image := include "imgmeta.internal.image" (dict "image" .Values.image "key" "image" "chart" .Chart "dockerfile" "examples/webhook/Dockerfile") -}}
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
      labels: {{- include "imgmeta.internal.selector" . | nindent 8 }}
      {{- with include "imgmeta.internal.podAnnotations" . | fromYaml }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # The sidecar mounts a token of its own, so the webhook's container cannot read Secrets.
      automountServiceAccountToken: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "imgmeta.internal.placement" . | nindent 6 }}
      initContainers:
        {{- include "imgmeta.sidecar" . | nindent 8 }}
      containers:
        - name: webhook
          image: {{ quote $image }}
          args:
            - serve
            - --listen=:{{ $port }}
            - --tls-cert-file=/etc/webhook/tls.crt
            - --tls-key-file=/etc/webhook/tls.key
            - --imgmeta={{ include "imgmeta.address" . }}
            - --wrapper-image={{ $image }}
            - --shutdown-delay=5s
          ports:
            - {name: https, containerPort: {{ $port }}}
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: https}
            periodSeconds: 2
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: https}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.imgmeta.securityContext | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/webhook, readOnly: true}
            {{- include "imgmeta.socketMount" . | nindent 12 }}
      volumes:
        - name: tls
          secret:
            secretName: {{ .Values.tls.secret | default (printf "%s-tls" $name) | quote }}
        {{- include "imgmeta.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
{{ include "imgmeta.internal.availability" . }}
{{ include "imgmeta.resources" (dict "root" . "serviceAccount" $name) }}
