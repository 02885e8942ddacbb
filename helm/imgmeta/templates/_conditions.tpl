{{/* CEL for the webhooks' match conditions. While the daemon is down, labels and finalizers can still change. */}}

{{- define "imgmeta.service.imagesDiffer" -}}
object.spec.containers.map(c, c.?image.orValue("")) != oldObject.spec.containers.map(c, c.image) ||
object.spec.?initContainers.orValue([]).map(c, c.?image.orValue("")) != oldObject.spec.?initContainers.orValue([]).map(c, c.image) ||
object.spec.?volumes.orValue([]).map(v, v.?image.?reference.orValue("")) != oldObject.spec.?volumes.orValue([]).map(v, v.?image.?reference.orValue(""))
{{- end -}}

{{/* The annotations that only the daemon may write, as in src/image/fact.rs. */}}
{{- define "imgmeta.service.facts" -}}
["imgmeta/digests", "imgmeta/users", "imgmeta/platforms", "imgmeta/built", "imgmeta/labels", "imgmeta/caveats", "imgmeta/signatures", "imgmeta/failures", "imgmeta/replacement", "imgmeta/admitted", "imgmeta/seal"]
{{- end -}}

{{- define "imgmeta.service.factsDiffer" -}}
{{ include "imgmeta.service.facts" . }}.exists(key, object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
{{- end -}}

{{/* Whether a request would store facts that the daemon did not write, or keep them past a change of image. */}}
{{- define "imgmeta.service.bringsFacts" -}}
request.?subResource.orValue("") == "ephemeralcontainers"
? object.spec.?ephemeralContainers.orValue([]).exists(c,
    c.?env.orValue([]).exists(e, e.?name.orValue("").startsWith("imgmeta.")) &&
    !oldObject.spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.?name.orValue("")))
: request.operation == "CREATE" || (request.?subResource.orValue("") == "" && (
{{ include "imgmeta.service.imagesDiffer" . }}))
? object.metadata.?annotations.orValue({}).exists(key, key in {{ include "imgmeta.service.facts" . }})
: {{ include "imgmeta.service.factsDiffer" . }}
{{- end -}}

{{/*
Whether a person or a deployment tool has written a new pod spec into a workload. Takes the objectSelector,
which must be held against the template's labels and not the workload's own.
*/}}
{{- define "imgmeta.service.newTemplate" -}}
!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false)) &&
[[object, oldObject].map(it, it == null ? dyn({}) : it.spec.?jobTemplate.?spec.orValue(it.spec).?template.orValue({}))].all(templates,
  templates[0].?spec != templates[1].?spec
  {{- $selector := . | default dict }}
  {{- $requirements := $selector.matchExpressions | default list }}
  {{- range $key, $value := $selector.matchLabels }}
    {{- $requirements = append $requirements (dict "key" $key "operator" "In" "values" (list $value)) }}
  {{- end }}
  {{- range $requirements }} &&
  {{ if has .operator (list "NotIn" "DoesNotExist") }}!{{ end -}}
  templates[0].?metadata.?labels[?{{ toJson .key }}].optMap(value, {{ if .values }}value in {{ toJson .values }}{{ else }}true{{ end }}).orValue(false)
  {{- end }})
{{- end -}}
