apiVersion: v1
kind: Service
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  selector: {{- include "imgmeta.internal.selector" . | nindent 4 }}
  ports:
    # A mesh would take a port named "grpc" for cleartext HTTP/2.
    - name: tls
      port: {{ .Values.port }}
      targetPort: grpc
    {{- with (include "imgmeta.service.http" . | fromJson).http }}{{ if .enabled }}
    - name: https
      port: {{ int .port }}
      targetPort: https
    {{- end }}{{ end }}
