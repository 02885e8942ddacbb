{{/*
Templates named "imgmeta.internal.*" serve the charts in this repository and may change.
Each template takes the parent chart's root context unless it says otherwise.
*/}}

{{- define "imgmeta.internal.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- $name | replace "." "-" | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* The name of what the library itself creates. */}}
{{- define "imgmeta.internal.name" -}}
{{- include "imgmeta.internal.fullname" . -}}{{- if ne .Chart.Name "imgmeta" -}}-imgmeta{{- end -}}
{{- end -}}

{{/* For objects outside the release's namespace, where two releases of one name could meet. */}}
{{- define "imgmeta.internal.globalName" -}}
{{ include "imgmeta.internal.name" . }}.{{ .Release.Namespace }}
{{- end -}}

{{- define "imgmeta.internal.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes a dict of root, and optionally name, namespace ("-" for none), labels and annotations. */}}
{{- define "imgmeta.internal.metadata" -}}
metadata:
  name: {{ .name | default (include "imgmeta.internal.fullname" .root) | quote }}
  {{- if ne (toString .namespace) "-" }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- $labels := include "imgmeta.internal.selector" .root | fromYaml }}
    {{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service }}
    {{- merge $labels (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{/*
Takes a dict of image (its values), key (where those are set), chart and dockerfile. A default name would
install without error, and leave pods that never start behind a webhook that is passed over.
*/}}
{{- define "imgmeta.internal.image" -}}
{{- if not .image.repository }}
  {{- $example := printf "REPOSITORY:%s" (.image.tag | default .chart.AppVersion) }}
  {{- fail (printf "no image is named. In imgmeta's source folder, run `docker build -f %s -t %s .` and `docker push %s`, then add `--set %s.repository=REPOSITORY`" .dockerfile $example $example .key) }}
{{- end -}}
{{ .image.repository }}:{{ .image.tag | default .chart.AppVersion }}{{ with .image.digest }}@{{ . }}{{ end }}
{{- end -}}
