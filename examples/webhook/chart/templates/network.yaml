apiVersion: v1
kind: Service
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  selector: {{- include "imgmeta.internal.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels: {{- include "imgmeta.internal.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # No selector can name the API server.
    - ports: [{port: https}]
    - ports: [{port: {{ .Values.imgmeta.adminPort }}}]
      from: [{namespaceSelector: {}}]
