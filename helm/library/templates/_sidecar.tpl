{{/* An item for the pod's initContainers. It starts before the other containers and stops after them. */}}
{{- define "imgmeta.sidecar" -}}
{{- $args := list -}}
{{- with .Values.imgmeta.json -}}
  {{- if and .port (not .enabled) }}{{ fail "imgmeta.json.port needs imgmeta.json.enabled" }}{{ end -}}
  {{- if eq (int .port) (int $.Values.imgmeta.adminPort) }}{{ fail "imgmeta.json.port must differ from imgmeta.adminPort" }}{{ end -}}
  {{- if .enabled }}{{ $args = append $args (printf "--http-listen=unix:%s" (include "imgmeta.jsonSocket" $)) }}{{ end -}}
  {{- if .port }}{{ $args = append $args (printf "--http-listen=127.0.0.1:%d" (int .port)) }}{{ end -}}
{{- end -}}
{{ include "imgmeta.internal.container" (dict "root" . "args" $args "mounts" list "ports" list) }}
  restartPolicy: Always
{{- end -}}

{{/* Items for the pod's volumes. */}}
{{- define "imgmeta.volumes" -}}
{{- $socket := dict "name" "imgmeta-socket" "emptyDir" (dict "medium" "Memory" "sizeLimit" "1Mi") -}}
{{- prepend (include "imgmeta.internal.settings" . | fromJson).volumes $socket | toYaml -}}
{{- end -}}

{{/* An item for the volumeMounts of each container that calls the daemon. */}}
{{- define "imgmeta.socketMount" -}}
- name: imgmeta-socket
  mountPath: /run/imgmeta
{{- end -}}

{{/* Where those containers find it. */}}
{{- define "imgmeta.address" -}}
unix:/run/imgmeta/imgmeta.sock
{{- end -}}

{{/* The path of the socket that serves JSON, with imgmeta.json.enabled. */}}
{{- define "imgmeta.jsonSocket" -}}
/run/imgmeta/json.sock
{{- end -}}

{{/*
Takes a dict of root, and of the args, mounts and ports to add. The service has the socket too, so that
`kubectl exec POD -- imgmeta bindings` works in both.
*/}}
{{- define "imgmeta.internal.container" -}}
{{- $values := .root.Values.imgmeta -}}
{{- $settings := include "imgmeta.internal.settings" .root | fromJson -}}
{{- $socket := include "imgmeta.address" .root -}}
- name: imgmeta
  image: {{ include "imgmeta.internal.image" (dict "image" $values.image "key" "imgmeta.image" "chart" .root.Subcharts.imgmeta.Chart "dockerfile" "docker/Dockerfile") | quote }}
  imagePullPolicy: {{ $values.image.pullPolicy }}
  args: {{- concat (list "serve" (printf "--listen=%s" $socket)) .args $settings.args | toYaml | nindent 4 }}
  env: {{- concat (list (dict "name" "IMGMETA_ADDR" "value" $socket)) ($settings.env | default list) | toYaml | nindent 4 }}
  ports:
    {{- append .ports (dict "name" "imgmeta-admin" "containerPort" $values.adminPort) | toYaml | nindent 4 }}
  startupProbe:
    httpGet: {path: /readyz, port: imgmeta-admin}
    periodSeconds: 1
    failureThreshold: 60
  readinessProbe:
    httpGet: {path: /readyz/listed, port: imgmeta-admin}
    periodSeconds: 5
    timeoutSeconds: 3
  livenessProbe:
    httpGet: {path: /healthz, port: imgmeta-admin}
    timeoutSeconds: 5
  resources: {{- toYaml $values.resources | nindent 4 }}
  {{- $security := deepCopy ($values.securityContext | default dict) }}
  {{- if $values.node.readAsRoot }}
    {{- $_ := set $security "runAsUser" 0 }}
    {{- $_ := set $security "runAsNonRoot" false }}
  {{- end }}
  securityContext: {{- toYaml $security | nindent 4 }}
  volumeMounts: {{- concat (include "imgmeta.socketMount" .root | fromYamlArray) .mounts $settings.mounts | toYaml | nindent 4 }}
{{- end -}}
