{{/*
What keeps a Deployment answering when a node dies or drains. Both read the parent's top-level values:
priorityClassName, controlPlane, nodeSelector, tolerations and affinity.
*/}}

{{/* Fields of the pod's spec. */}}
{{- define "imgmeta.internal.placement" -}}
{{- $nodeSelector := merge (deepCopy .Values.nodeSelector) (dict "kubernetes.io/os" "linux") }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.controlPlane }}
  {{- $role := "node-role.kubernetes.io/control-plane" }}
  {{- $_ := set $nodeSelector $role "" }}
  {{- $tolerations = append $tolerations (dict "key" $role "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
priorityClassName: {{ .Values.priorityClassName | default (include "imgmeta.internal.globalName" .) | quote }}
nodeSelector: {{- toYaml $nodeSelector | nindent 2 }}
{{- with $tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
topologySpreadConstraints:
  {{- /* Only a hard rule keeps two replicas off one node. Zones are a preference, as nodes may have none.
  Neither a dead or tainted node nor the pods of an older revision count. */}}
  {{- range $key, $otherwise := dict "kubernetes.io/hostname" "DoNotSchedule" "topology.kubernetes.io/zone" "ScheduleAnyway" }}
  - topologyKey: {{ $key }}
    maxSkew: 1
    whenUnsatisfiable: {{ $otherwise }}
    nodeTaintsPolicy: Honor
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels: {{- include "imgmeta.internal.selector" $ | nindent 8 }}
  {{- end }}
{{- end -}}

{{- define "imgmeta.internal.availability" -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "imgmeta.internal.selector" . | nindent 6 }}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
{{ include "imgmeta.internal.metadata" (dict "root" . "name" (include "imgmeta.internal.globalName" .) "namespace" "-") }}
value: 1000000
description: Other pods wait on these to be admitted.
{{- end }}
{{- end -}}
